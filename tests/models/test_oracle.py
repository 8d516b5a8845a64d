"""Each model against the same arithmetic written out in NumPy, in float64."""

import jax
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from ropeway.pipelines.training.step import loss_gradient
from tests.support.driving import TINY, stage


def windows(x, size, stride, same, fill=0.0):
    """[n, h, w, c] -> [n, h', w', c, size, size]"""
    if same:
        missing = [max((-(-n // stride) - 1) * stride + size - n, 0) for n in x.shape[1:3]]
        x = np.pad(
            x, [(0, 0), *((m // 2, m - m // 2) for m in missing), (0, 0)], constant_values=fill
        )
    return sliding_window_view(x, (size, size), axis=(1, 2))[:, ::stride, ::stride]


def conv(x, kernel, same):
    return np.einsum("nhwcij,ijco->nhwo", windows(x, len(kernel), 1, same), kernel)


def max_pool(x, size, same):
    return windows(x, size, 2, same, -np.inf).max(axis=(-1, -2))


def relu(x):
    return np.maximum(x, 0)


def dense(x, p, name):
    return x @ p[f"{name}.kernel"] + p[f"{name}.bias"]


def lenet5(p, x, training):
    same = x.shape[1] < 28
    for name in "conv1", "conv2":
        x = max_pool(relu(conv(x, p[f"{name}.kernel"], same)), 2, same)
    x = relu(dense(x.reshape(len(x), -1), p, "dense1"))
    return dense(relu(dense(x, p, "dense2")), p, "head")


def mlp(p, x, training):
    return dense(relu(dense(x.reshape(len(x), -1), p, "dense.0")), p, "head")


def resnet_block(p, x, training):
    if "stem.kernel" in p:
        x = relu(conv(x, p["stem.kernel"], True))
    x = max_pool(x, 3, True)
    y = conv(x, p["conv.kernel"], True)
    mean, var = (
        (y.mean((0, 1, 2)), y.var((0, 1, 2))) if training else (p["norm.mean"], p["norm.var"])
    )
    y = (y - mean) / np.sqrt(var + 1e-4) * p["norm.scale"] + p["norm.bias"]
    return dense(relu(x + y).mean(axis=(1, 2)), p, "head")


CASES = [
    (lenet5, "dataset.shape=[32,32,1]"),
    (lenet5, "dataset.shape=[9,7,3]"),
    (mlp, "model.dropout=0"),
    (resnet_block, "dataset.shape=[9,8,3] model.channels=8"),
    (resnet_block, "dataset.shape=[6,6,8] model.channels=8"),
]


@pytest.mark.parametrize(("oracle", "overrides"), CASES)
def test_logits_and_gradients_match_numpy(oracle, overrides):
    plain = "dataset.mean=0 dataset.std=1 train.batch_size=4"
    with stage(f"{TINY} {plain} model={oracle.__name__} {overrides}") as built:
        step, batches = built.trainer.step, built.batches
    random = np.random.default_rng(0)
    # Moved off the initial zeros and ones, which would hide a bias or a scale that is left out.
    weights = jax.tree.map(
        lambda x: x + np.float32(random.uniform(0, 0.02, x.shape)), step.network.initial_weights(0)
    )
    now, batch = batches.first()
    exact = {name: np.float64(x) for name, x in weights.arrays.items()}
    inputs = np.float64(batch["inputs"])

    logits = jax.jit(step.network.apply)(weights, batch["inputs"])
    np.testing.assert_allclose(logits, oracle(exact, inputs, False), rtol=1e-4, atol=1e-5)

    def loss(params):
        z = oracle(params, inputs, True)
        return np.mean(np.log(np.exp(z).sum(1)) - z[np.arange(len(z)), batch["labels"]])

    terms, _ = jax.jit(step.gradients)(step.initial_state(weights), now, batch)
    for name, gradient in loss_gradient(terms).items():
        direction = random.normal(size=gradient.shape)
        ahead, behind = (loss(exact | {name: exact[name] + h * direction}) for h in (1e-7, -1e-7))
        assert np.sum(gradient * direction) == pytest.approx((ahead - behind) / 2e-7, 1e-3, 1e-4), (
            name
        )


@pytest.mark.parametrize("model", ["lenet5", "mlp", "resnet_block"])
@pytest.mark.parametrize("shape", ["[1]", "[13]", "[5,3]", "[1,1,1]", "[29,31,3]", "[2,3,4,5]"])
def test_every_model_takes_every_shape(model, shape):
    with stage(f"{TINY} model={model} dataset.shape={shape} dataset.classes=3") as built:
        assert built.assembly.summary.layers[-1].output_shape == (3,)


def test_lenet5_has_the_classic_size():
    with stage(f"{TINY} dataset.shape=[32,32,1]") as built:
        assert built.assembly.network.parameter_count == 150 + 2400 + 48120 + 10164 + 850
