import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from ropeway.conf.build import build
from ropeway.devices.onnx.model import runner, serialized
from ropeway.models.unet import UNet
from tests.support.driving import job, opened
from tests.support.graph_cases import as_step

IMAGES = np.random.RandomState(0).normal(size=(3, 7, 6, 2)).astype(np.float32)


def configured(shape):
    config = job("model=unet").config.model
    return nnx.eval_shape(
        lambda: build(config, "model", input_shape=shape, num_classes=5, rngs=nnx.Rngs(0))
    )


def small():
    """Its weights come from NumPy, which saves compiling an initialiser for each shape."""
    shapes = nnx.eval_shape(lambda: UNet((7, 6, 2), 3, width=2, levels=2, rngs=nnx.Rngs(0)))
    graph, *state = nnx.split(shapes, nnx.Param, ...)
    random = np.random.RandomState(1)
    params, statistics = (
        jax.tree.map(lambda x, low=low: jnp.asarray(random.uniform(low, 1, x.shape), x.dtype), part)
        for part, low in zip(state, (-0.5, 0.5), strict=True)
    )
    return graph, params, statistics


@pytest.mark.parametrize("shape", [(8, 8, 1), (13, 22, 3), (1, 3, 4)])
def test_every_pixel_of_any_size_gets_logits(shape):
    images = jax.ShapeDtypeStruct((2, *shape), np.float32)
    logits = nnx.eval_shape(lambda model, x: model(x), configured(shape), images)
    assert logits.shape == (2, *shape[:2], 5)


def test_the_default_has_three_levels_from_16_channels():
    kernels = 9 * (16 + 16 * 16 + 16 * 32 + 32 * 32 + 32 * 64 + 64 * 64)  # down
    kernels += 64 * 32 + 32 * 16 + 9 * (64 * 32 + 32 * 32 + 32 * 16 + 16 * 16)  # up
    norms, head = 2 * (5 * 16 + 5 * 32 + 2 * 64), 17 * 5
    params = nnx.state(configured((8, 8, 1)), nnx.Param)
    assert set(params) == {"body", "head"}
    assert sum(x.size for x in jax.tree.leaves(params)) == kernels + norms + head


@pytest.mark.parametrize(
    "device", ["openvino", pytest.param("mindspore_cpu device.threads=1", marks=pytest.mark.slow)]
)
def test_other_back_ends_give_the_gradient_that_jax_does(device):
    graph, params, statistics = small()

    def loss(params, images):
        return (nnx.merge(graph, params, statistics, copy=True)(images) ** 2).mean()

    gradient, operands = jax.grad(loss), (params, IMAGES)
    with opened(f"device={device}") as target:
        program = target.load(*as_step(gradient, operands))
        program.compile()
        program.write(operands)
        found = program.run((), np.zeros((1, 1), np.float32))
    expected = jax.jit(gradient)(*operands)
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours[0, 0], theirs, 1e-3, 1e-4)


def test_onnx_takes_any_batch_size():
    model = nnx.merge(*small())
    model.eval()
    run = runner(
        serialized(
            lambda _, x: {"logits": model(x)},
            {},
            jax.ShapeDtypeStruct((1, *IMAGES.shape[1:]), "f4"),
            {},
        )
    )
    expected = jax.jit(lambda x: model(x))(IMAGES)
    for count in 1, 3:
        np.testing.assert_allclose(run(IMAGES[:count])["logits"], expected[:count], 1e-4, 1e-4)
