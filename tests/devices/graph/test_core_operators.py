"""A back end that lowers only the graph's core operators trains."""

import pytest

from ropeway.devices.graph.ir import OPERATORS
from tests.support.driving import TINY, train
from tests.support.numpy_back_end import DEVICE, LOWERINGS
from tests.support.own import PLAIN


def test_the_core_is_39_operators():
    assert sorted(OPERATORS) == sorted(LOWERINGS)
    assert len(LOWERINGS) == 39


def test_it_trains_as_xla_does():
    overrides = f"{TINY} {PLAIN} dataset.val_fraction=0.2 train.steps=4 train.log_every=1"
    ours, theirs = train(f"{overrides} {DEVICE}"), train(overrides)
    assert ours.tags["device.actual"] == "numpy"
    for name in "train/loss", "val/loss":
        assert ours.history[name] == pytest.approx(theirs.history[name], abs=1e-5)
