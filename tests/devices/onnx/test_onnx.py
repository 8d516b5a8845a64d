import re

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest

from ropeway.devices.graph.ir import OPERATORS, WHOLE
from ropeway.devices.onnx import model
from ropeway.devices.onnx.lowerings import LOWERINGS
from ropeway.errors import UserError
from tests.support.driving import TINY, stage
from tests.support.own import PLAIN


def test_every_operator_has_a_lowering():
    assert LOWERINGS.keys() - WHOLE.keys() == {*OPERATORS}


@pytest.mark.parametrize(
    ("overrides", "whole"),
    [
        ("model=lenet5 dataset.image_size=29", {"MaxPool", "Relu"}),
        (PLAIN, {"AveragePool", "BatchNormalization"}),
        ("model=resnet50 model.blocks=[1,1] model.width=2", {"MaxPool", "BatchNormalization"}),
        ("model=vit model.layers=1 model.hidden=1024", {"Erf"}),  # with two large matrices
    ],
)
def test_onnx_runtime_computes_what_jax_does_for_any_batch_size(overrides, whole):
    with stage(f"{TINY} {overrides}") as built:
        weights = built.assembly.weights()

    def forward(arrays, inputs):
        return {"logits": built.assembly.network.apply(weights.with_values(arrays), inputs)}

    content = model.serialized(forward, weights.arrays, np.zeros((1, 8, 8, 1), "f4"), {})
    saved = onnx.load_from_string(content)
    assert saved.graph.input[0].type.tensor_type.shape.dim[0].dim_param
    kinds = [node.op_type for node in saved.graph.node]
    assert {*kinds} >= whole
    assert saved.opset_import[0].version == 13
    assert "Transpose" not in kinds or re.search("lenet5|vit", overrides)  # which rearrange
    inputs = np.random.default_rng(0).random((130, 8, 8, 1), np.float32)
    expected, infer = jax.jit(forward)(weights.arrays, inputs)["logits"], model.runner(content)
    for size in 1, 130:
        np.testing.assert_allclose(infer(inputs[:size])["logits"], expected[:size], atol=1e-4)


def test_a_lookup_a_running_sum_and_relu6_are_onnxs_own_operators():
    table = np.linspace(-3, 4, 15, dtype=np.float32).reshape(5, 3)

    def forward(ids):
        return {"y": jax.nn.relu6(jnp.take(table, ids, axis=0).cumsum(1))}

    ids = np.int32([[4, 4, 0], [1, -1, 3]])
    content = model.serialized(lambda _, ids: forward(ids), {}, ids, {})
    kinds = {node.op_type for node in onnx.load_from_string(content).graph.node}
    assert kinds >= {"Gather", "CumSum", "Clip"}
    np.testing.assert_allclose(model.runner(content)(ids)["y"], forward(ids)["y"], atol=1e-6)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[:, np.array([3, 0])],
        lambda x: x[:, ::2, None],
        lambda x: x.reshape(-1, 2, 2)[:, np.array([1, 0])],
        lambda x: jnp.take_along_axis(x, x.argmax(axis=1, keepdims=True), axis=1),
    ],
)
def test_an_index_within_each_example_works_for_any_batch_size(function):
    x = np.random.default_rng(0).random((130, 4), np.float32)
    infer = model.runner(model.serialized(lambda _, x: {"y": function(x)}, {}, x, {}))
    for size in 1, 130:
        np.testing.assert_array_equal(infer(x[:size])["y"], function(x[:size]))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x / len(x),
        lambda x: jnp.concatenate([x[1:], x[:1]]),
        lambda x: x[np.arange(len(x)) // 2],
        lambda x: x[np.arange(len(x))[::-1]],
    ],
)
def test_a_model_that_is_bound_to_its_batch_is_refused(function):
    with pytest.raises(UserError, match="free batch size"):
        model.serialized(lambda _, x: {"y": function(x)}, {}, np.zeros((1, 3), "f4"), {})
