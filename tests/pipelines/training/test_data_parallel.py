import numpy as np
import pytest

from tests.driving import TINY, stage, train
from tests.matching import EXPERIMENTS, assert_matches


@pytest.mark.parametrize("devices", [2, *(pytest.param(n, marks=pytest.mark.slow) for n in (4, 8))])
@pytest.mark.parametrize("name", EXPERIMENTS)
def test_many_devices_match_one(name, devices):
    assert_matches(EXPERIMENTS[name], f"parallel=data parallel.devices={devices}", 20, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["mlp", "resnet_block model.channels=4"])
def test_a_long_run_does_not_deadlock(model):
    run = train(
        f"{TINY} model={model} parallel.devices=8 train.steps=1500 train.validate_every=9999"
    )
    assert max(run.history["train/loss"]) == 1500
    assert run.tags["parallel.replicas_identical"] == "true"


@pytest.mark.parametrize("devices", [1, 4])
@pytest.mark.parametrize("size", [1, 31, 33, 8 * 256 + 3])
def test_evaluation_counts_every_example_once(size, devices):
    overrides = f"model=mlp dataset.test_size={size} parallel.devices={devices} train.batch_size=8"
    with stage(f"{TINY} {overrides}") as built:
        weights, test = built.network.initial_weights(0), built.data.test
        built.evaluate.program.compile()
        predictions = built.evaluate(weights, test)
    at_once = built.network.apply(weights, test.take(np.arange(size))["inputs"]).logits
    np.testing.assert_allclose(predictions.logits, at_once, atol=1e-5)
    assert predictions.losses.shape == (size,)
