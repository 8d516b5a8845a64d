"""A frozen encoder runs once for each example, and that changes no result."""

import jax
import numpy as np
import pytest
from flax import nnx

from ropeway.pipelines.assembly import frozen
from ropeway.pipelines.assembly.batching import make_batches
from ropeway.pipelines.assembly.frozen import FrozenEncoders
from tests.support.driving import assembly_of, stage, train
from tests.support.matching import largest_difference
from tests.support.tickets import TUNING, write_encoder, write_tickets

OWN = f"model=mlp model._target_={__name__}.Own ~model.hidden ~model.dropout model.freeze=[body]"
RESNET = "model=resnet20 model.blocks=[1] model.width=4 model.freeze=[body] dataset.limit=100"


class Own(nnx.Module):
    def __init__(self, num_outputs, rngs, twist=""):
        self.first, self.twist, self.deterministic = nnx.Linear(64, 64, rngs=rngs), twist, False
        dropout = [nnx.Dropout(0.5, rngs=rngs)] if twist == "dropout" else []
        self.body = nnx.Sequential(nnx.Linear(64, 8, rngs=rngs), *dropout)
        self.head = nnx.Linear(8, num_outputs, rngs=rngs)

    def __call__(self, x):
        x = x.reshape(len(x), -1)
        x = self.first(x) if self.twist == "trained before" else x
        x = x - x.mean(axis=0) if self.twist == "mixes" else x
        x = -x if self.twist == "other in training" and not self.deterministic else x
        return self.head(self.body(x) + (self.body(-x) if self.twist == "twice" else 0))


def paths(overrides):
    return FrozenEncoders.of(assembly_of(overrides)).paths


@pytest.mark.parametrize(
    "twist", ["dropout", "trained before", "mixes", "other in training", "twice"]
)
def test_an_output_that_may_vary_is_computed_in_every_step(twist):
    assert paths(OWN) == ("body",)
    assert paths(f"{OWN} '+model.twist={twist}'") == ()


@pytest.mark.parametrize(
    "change", ["augment.flip=true", "model.freeze=[body.stem]", "train.steps=1"]
)
def test_so_is_one_of_augmented_images_or_of_a_short_run(change):
    assert paths(f"{RESNET} {change}") == ()


def test_a_text_keeps_its_short_batches_unless_its_own_encoder_is_frozen():
    write_encoder(layers=1)
    write_tickets().assign(age=np.arange(120) % 7).to_csv("tickets.csv", index=False)
    for layer, is_trimmed in ("body", False), ("encoders.features", True):
        found = FrozenEncoders.of(
            assembly_of(f"{TUNING} dataset.text_columns=body model.freeze=[{layer}]")
        )
        assert found.paths == (layer,) and bool(make_batches(found.assembly).shaping) == is_trimmed


def test_the_step_of_a_frozen_resnet_holds_no_convolution():
    with stage(f"{RESNET} device.native=false") as built:
        assert "conv_general" not in built.trainer.program.listings()["jaxpr.txt"]
        assert built.plan["frozen"].startswith("the output of body ")


@pytest.mark.parametrize(
    "overrides", [RESNET, f"{TUNING} model.freeze=[body]"], ids=["images", "text"]
)
def test_it_trains_and_scores_as_it_would_without(overrides, monkeypatch):
    write_encoder(layers=1)
    write_tickets()
    overrides += " train.steps=8 optimizer=momentum optimizer.lr=0.01"
    assert paths(overrides)
    once = train(overrides)
    monkeypatch.setattr(frozen, "_MOST_BYTES", 0)
    assert not paths(overrides)
    always = train(overrides)
    assert largest_difference(once.weights, always.weights) < 1e-5
    assert np.isclose(once.metrics["test/loss"], always.metrics["test/loss"], 1e-5)
    start = jax.device_get(assembly_of(overrides).weights().arrays)
    assert largest_difference(once.weights, start) > 1e-3
