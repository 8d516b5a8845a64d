"""Whole operators, one layout and flat buffers: that a step gets them, and computes the same."""

import json
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from ropeway.devices.graph.ir import WHOLE
from ropeway.devices.graph.recognition import keep_whole
from ropeway.devices.graph.translate import Translation
from ropeway.errors import UserError
from tests.support import own_tasks as own
from tests.support.driving import TINY, train
from tests.support.graph_cases import as_step
from tests.support.graph_steps import translated
from tests.support.own import PLAIN

SLOW = pytest.mark.slow
PARITY = "pipeline=parity pipeline.operators=none pipeline.steps=2 pipeline.gradient_tolerance=1e-4"


def operators(graph):
    return Counter(node.op for node in graph.nodes)


def test_a_users_stock_layers_stay_whole_with_their_gradients():
    found = operators(translated(f"{TINY} {PLAIN}").graph)
    once = ["batch_norm", "layer_norm", "max_pool", "avg_pool", "softmax_cross_entropy"]
    expected = dict.fromkeys([*once, *(f"{op}_grad" for op in once)], 1)
    assert found.items() >= (expected | {"conv": 3, "conv_kernel_grad": 3}).items()
    assert found["conv_input_grad"] == 2  # the images need none


def test_an_embedding_stays_whole_with_its_gradient():
    found = operators(translated(own.using(own.words, own.Reader)).graph)
    assert (found["embedding"], found["embedding_grad"], found["segment_sum"]) == (1, 1, 0)


@pytest.mark.parametrize(
    ("overrides", "transposes"),
    [
        (f"{TINY} dataset.shape=[8,8,3] model=resnet20 model.blocks=[1,1] optimizer=adam", 1),
        (f"{own.using(own.masks)} model=unet model.width=2 model.levels=2", 2),
    ],
)
@pytest.mark.parametrize("replicas", [1, 2])
def test_only_the_inputs_and_a_heads_pixels_are_transposed(overrides, transposes, replicas):
    assert operators(translated(overrides, replicas).graph)["transpose"] == transposes


def test_the_device_keeps_kernels_as_oihw_and_gives_them_back_as_they_were():
    translation = translated(f"{TINY} model=lenet5 optimizer=adam")
    inputs = json.loads(translation.graph.to_json())["nodes"][: len(translation.graph.state)]
    held = {x["name"]: x for node in inputs for x in node["holds"]}
    assert sorted(len(node["holds"]) for node in inputs) == [1, 8, 8, 8]
    for name in "weights.params.conv2.kernel", "optimizer.0.0.nu.conv2.kernel":
        assert (held[name]["shape"], held[name]["permutation"]) == ([16, 6, 5, 5], [3, 2, 0, 1])
    buffers = [np.arange(x.size, dtype=x.dtype).reshape(x.shape) for x in translation.graph.state]
    state = translation.state(buffers)
    assert state.weights.params["conv2.kernel"].shape == (5, 5, 6, 16)
    np.testing.assert_array_equal(state.weights.params["conv2.kernel"][0, :, 0, 0], range(150, 155))
    jax.tree.map(np.testing.assert_array_equal, translation.flat_state(state), buffers)


def test_the_update_takes_no_more_operators_for_more_layers():
    rich = "optimizer=adamw optimizer.clip_norm=1 train.ema=0.9 train.accumulate=2"

    def in_the_update(hidden):
        overrides = f"{TINY} model=mlp model.hidden={hidden} train.precision=fp16 {rich}"
        found = operators(translated(overrides, replicas=2).graph)
        return [found[op] for op in ("sqrt", "select", "div", "concat", "split", "all_reduce")]

    assert in_the_update("[4,4]") == in_the_update("[4,4,4,4,4]")


def test_frozen_weights_are_no_part_of_the_update_even_with_microbatches():
    graph = translated(f"{TINY} {PLAIN} model.freeze=[conv,batch_norm] train.accumulate=2").graph
    unchanged = {x.layer for n, x in enumerate(graph.state) if n not in graph.updates}
    assert {name.split(".")[2] for name in unchanged} == {"conv", "batch_norm"}
    assert len(unchanged) == 5


LAMB = "optimizer=adam optimizer._target_=optax.lamb"
RICH = "optimizer=adamw optimizer.clip_norm=0.1 train.ema=0.5 train.accumulate=2"


@SLOW
@pytest.mark.parametrize(
    "overrides",
    [
        f"model=lenet5 {LAMB}",
        f"model=lenet5 {RICH} model.lr_scale={{head:0.1}} model.freeze=[dense1]",
    ],
)
def test_any_optimizer_gives_xlas_weights(overrides):
    overrides += f" {TINY} train.steps=3 optimizer.eps=1e-4"
    ours, theirs = (train(f"{overrides} device={x}").weights for x in ("openvino", "cpu"))
    for name, x in theirs.items():
        np.testing.assert_allclose(ours[name], x, atol=2e-6, err_msg=name)


class Norms(nnx.Module):
    """Forms of the normalisation layers that are kept whole, and some that are not."""

    def __init__(self, input_shape, num_outputs, rngs):
        self.first = nnx.Linear(input_shape[-1], 4, use_bias=False, rngs=rngs)
        self.steps = nnx.BatchNorm(input_shape[0], axis=1, use_bias=False, rngs=rngs)
        self.masked = nnx.BatchNorm(4, rngs=rngs)
        self.bare = nnx.LayerNorm(4, use_scale=False, epsilon=0.1, rngs=rngs)
        self.wide = nnx.LayerNorm(4, reduction_axes=(1, 2), rngs=rngs)
        self.mapped = nnx.LayerNorm(4, rngs=rngs)
        self.flat = nnx.BatchNorm(4, momentum=0.5, rngs=rngs)
        self.head = nnx.Linear(4, num_outputs, rngs=rngs)

    def __call__(self, x):
        x = jnp.tanh(self.steps(self.first(x)))
        x = self.wide(jnp.tanh(self.bare(self.masked(x, mask=jnp.arange(x.shape[1])[:, None] > 0))))
        x = jax.vmap(self.mapped)(x) + jax.jvp(self.mapped, [x], [x * x])[1]
        return self.head(jnp.tanh(self.flat(x[:, 0] + x[:, 1])))


@SLOW
@pytest.mark.parametrize("model", [Norms, own.Rematerialised, own.Scanned])
def test_layers_in_other_forms_and_inside_transforms_pass_parity(model):
    chosen = own.using(own.sequences, model)
    assert train(f"{chosen} {PARITY} device=openvino").tags["parity.verdict"] == "ok"


class FarFromZero(nnx.Module):
    def __init__(self, input_shape, num_outputs, rngs):
        self.norm = nnx.BatchNorm(input_shape[-1], use_fast_variance=False, rngs=rngs)
        self.head = nnx.Linear(input_shape[-1], num_outputs, rngs=rngs)

    def __call__(self, x):
        return self.head(self.norm(x + 3000))


def test_a_batch_norm_that_asks_for_the_careful_variance_is_left_to_flax():
    assert "batch_moments" not in operators(
        translated(own.using(own.two_classes, FarFromZero), 2).graph
    )


class BothWays(own.Reader):
    def __init__(self, num_outputs, rngs):
        super().__init__(num_outputs, rngs)
        self.rnn = nnx.Bidirectional(*(nnx.RNN(nnx.GRUCell(8, 4, rngs=rngs)) for _ in range(2)))

    def __call__(self, inputs):
        lengths = inputs["ids"][:, 0] % own.LENGTH + 1
        return self.head(self.rnn(self.embed(inputs["ids"]), seq_lengths=lengths)[:, 0])


@SLOW
def test_an_rnn_in_both_directions_with_lengths_passes_parity():
    run = train(f"{own.using(own.words, BothWays)} {PARITY} device=openvino")
    assert run.tags["parity.verdict"] == "ok"


def test_a_layer_inside_a_scan_stays_whole():
    found = operators(translated(own.using(own.sequences, own.Scanned)).graph)
    assert (found["layer_norm"], found["layer_norm_grad"]) == (2, 2)


@SLOW
@pytest.mark.parametrize("device", ["openvino", "mindspore_cpu device.threads=1 parallel=data"])
def test_an_embedding_and_an_rnn_train_through_a_bridge(device):
    overrides = (
        f"{own.using(own.words, own.Reader)} optimizer=adam optimizer.lr=0.05 train.steps=30"
    )
    ours, theirs = (train(f"{overrides} device={x}").history for x in (device, "cpu"))
    assert ours["train/loss"] == pytest.approx(theirs["train/loss"], abs=1e-3)
    assert ours["train/loss"][30] < ours["train/loss"][10] / 2


def test_a_loop_that_is_too_long_to_unroll_is_refused():
    def long(x):
        return jax.lax.scan(lambda carry, _: (jnp.sin(carry), None), x, length=10**6)[0]

    with pytest.raises(UserError, match=r"scan of 1,000,000 steps \(at most 50,000\) in .*whole"):
        Translation(*as_step(long, [np.ones(2, "f4")], keep_whole), 1, "any", WHOLE)
