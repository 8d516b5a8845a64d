"""A probe tells the edits that change a result from those that do not."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import ropeway
from ropeway.conf.schema import Component
from ropeway.pipelines.data.fields.array import Array
from ropeway.pipelines.data.fields.preprocessing import Preprocessing
from ropeway.pipelines.data.fields.schema import Schema
from ropeway.pipelines.trained.blueprint import Blueprint
from ropeway.pipelines.trained.probe import Probe, Prober, Sketch

ACTIVATIONS = {
    "relu": nnx.relu,
    "relu, rewritten": lambda x: (x + jnp.abs(x)) / 2,
    "relu6": nnx.relu6,
    "leaky": lambda x: nnx.leaky_relu(x, 0.001),
    "clipped": lambda x: jnp.clip(x, 0, 50),
    "root": jnp.sqrt,
    "logarithm": jnp.log,
}


class Net(nnx.Module):
    def __init__(self, activation, rngs):
        self.activation = activation
        self.first, self.last = nnx.Linear(6, 32, rngs=rngs), nnx.Linear(32, 1, rngs=rngs)

    def __call__(self, x):
        if self.activation in ("root", "logarithm"):  # which most noise makes NaN
            return self.last(self.first(ACTIVATIONS[self.activation](x)))
        return self.last(ACTIVATIONS[self.activation](self.first(x)))


class Errors(ropeway.Task):
    def __init__(self, power=2, shift=0, logs_more=False):
        self.power, self.shift, self.logs_more = power, shift, logs_more

    def losses(self, model, batch):
        errors = jnp.abs(model(batch["inputs"])[:, 0] - batch["labels"])
        return {"loss": errors**self.power} | ({"error": errors} if self.logs_more else {})

    def predict(self, model, inputs):
        return {"amount": model(inputs) + self.shift}


def schema_of(**settings):
    return Schema((Array(preprocessing=Preprocessing((6,), (6,), **settings)),))


def blueprint(activation="relu", **task):
    model = Component(_target_=f"{__name__}.Net", activation=activation)
    schema = schema_of(mean=(50.0,), std=(3.0,), kind="features")
    return Blueprint(model, Component(_target_=f"{__name__}.Errors", **task), schema, 1)


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ({}, {"activation": "relu, rewritten"}, None),
        ({}, {"logs_more": True}, None),
        ({}, {"activation": "relu6"}, "outputs"),
        ({}, {"activation": "leaky"}, "outputs"),
        ({"activation": "root"}, {"activation": "logarithm"}, "outputs"),
        ({}, {"shift": 0.01}, "predictions"),
        ({}, {"power": 1}, "losses"),
    ],
)
def test_an_edit_is_found_if_it_changes_a_result(before, after, expected):
    weights = blueprint(**before).make_network("fp32").initial_weights(0)
    probe = Prober(blueprint(**before)).probe(weights, {"labels": np.zeros(1, np.float32)})
    assert probe.results.keys() == {"outputs", "predictions", "losses"}
    assert probe.difference(Prober(blueprint(**after)), weights) == expected


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_the_noise_has_the_range_of_inputs_that_are_not_standardised(dtype):
    schema = schema_of(kind="tokens", dtype=dtype)
    before, after = (replace(blueprint(x), schema=schema) for x in ("relu", "clipped"))
    weights = before.make_network("fp32").initial_weights(0)
    probe = Prober(before).probe(weights, {"inputs": np.array([[0] * 6, [1000] * 6], dtype)})
    assert probe.difference(Prober(before), weights) is None
    assert probe.difference(Prober(after), weights) == "outputs"


@pytest.mark.parametrize(
    ("after", "with_loss", "expected"),
    [
        ({"power": 1}, True, "losses"),
        ({"power": 1}, False, None),
        ({"shift": 1}, False, "predictions"),
    ],
)
def test_a_tasks_part_may_leave_out_the_loss(after, with_loss, expected):
    weights = blueprint().make_network("fp32").initial_weights(0)
    probe = Prober(blueprint(logs_more=True)).probe(weights, {"labels": np.zeros(1, np.float32)})
    prober = Prober(blueprint(logs_more=True, **after))
    assert probe.of_task(with_loss=with_loss).difference(prober, weights) == expected
    assert probe.of_model().difference(prober, weights) is None


def test_a_model_that_only_its_task_can_call_is_checked_through_that():
    probe = Probe({"predictions": {}, "losses": {}}, None)
    assert [*probe.of_model().results] == ["predictions"]


def test_a_sketch_notices_one_value_among_many_and_not_rounding():
    values = np.random.default_rng(0).normal(size=(4, 100_000)).astype(np.float32)
    sketch, changed = Sketch.of(values), values.copy()
    changed[2, 54_321] += 1
    assert sketch.agrees_with(Sketch.of(np.nextafter(values, 9)), 1e-4)
    assert not sketch.agrees_with(Sketch.of(changed), 1e-4)
    assert not sketch.agrees_with(replace(sketch, shape=(400_000,)), 1e-4)


def test_a_probe_is_the_same_whatever_precision_the_run_had():
    weights = (half := blueprint().make_network("bf16")).initial_weights(0)
    probes = [Prober(blueprint(), network).probe(weights, {}) for network in (half, None)]
    assert jax.tree.leaves(probes[0].results) and probes[0] == probes[1]
