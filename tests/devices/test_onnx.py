import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest

from ropeway.devices.graph.ir import OPERATORS
from ropeway.devices.onnx import model
from ropeway.devices.onnx.lowerings import LOWERINGS
from ropeway.errors import UserError
from tests.driving import TINY, stage
from tests.own import PLAIN


def test_every_operator_has_a_lowering():
    assert LOWERINGS.keys() == {*OPERATORS}


@pytest.mark.parametrize(
    "overrides",
    [
        "model=lenet5 dataset.image_size=29",
        PLAIN,
        "model=resnet50 model.blocks=[1,1] model.width=2",
    ],
)
def test_onnx_runtime_computes_what_jax_does_for_any_batch_size(overrides):
    with stage(f"{TINY} {overrides}") as built:
        weights = built.assembly.weights()

    def forward(inputs):
        return {"logits": built.assembly.network.apply(weights, inputs)}

    content = model.serialized(forward, np.zeros((1, 8, 8, 1), "f4"), {})
    assert onnx.load_from_string(content).graph.input[0].type.tensor_type.shape.dim[0].dim_param
    inputs = np.random.default_rng(0).random((130, 8, 8, 1), np.float32)
    expected, infer = jax.jit(forward)(inputs)["logits"], model.runner(content)
    for size in 1, 130:
        np.testing.assert_allclose(infer(inputs[:size])["logits"], expected[:size], atol=1e-4)


@pytest.mark.parametrize(
    "function", [lambda x: x / len(x), lambda x: jnp.concatenate([x[1:], x[:1]])]
)
def test_a_model_that_is_bound_to_its_batch_is_refused(function):
    with pytest.raises(UserError, match="free batch size"):
        model.serialized(lambda x: {"y": function(x)}, np.zeros((1, 3), "f4"), {})
