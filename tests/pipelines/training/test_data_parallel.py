import numpy as np
import pytest
from scipy.special import log_softmax

from tests.driving import TINY, stage, train
from tests.matching import EXPERIMENTS, assert_matches


@pytest.mark.parametrize(
    ("name", "devices"),
    [
        ("dropout", 2),
        pytest.param("lenet5", 4, marks=pytest.mark.slow),
        pytest.param("batch_norm", 8, marks=pytest.mark.slow),
        pytest.param("users_own", 4, marks=pytest.mark.slow),
    ],
)
def test_many_devices_match_one(name, devices):
    assert_matches(EXPERIMENTS[name], f"parallel=data parallel.devices={devices}", 20, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["mlp", "resnet_block model.channels=4"])
def test_a_long_run_does_not_deadlock(model):
    run = train(
        f"{TINY} model={model} parallel.devices=8 train.steps=600 train.validate_every=9999"
    )
    assert max(run.history["train/loss"]) == 600
    assert run.tags["parallel.replicas_identical"] == "true"


@pytest.mark.parametrize(("size", "devices"), [(1, 4), (31, 1), (33, 4), (8 * 256 + 3, 1)])
def test_evaluation_counts_every_example_once(size, devices):
    overrides = f"model=mlp dataset.test_size={size} parallel.devices={devices} train.batch_size=8"
    with stage(f"{TINY} {overrides}") as built:
        weights, test = built.assembly.network.initial_weights(0), built.assembly.data.test
        evaluation = built.scorer.evaluator(weights, test)
        predictions = built.scorer.predictor()(weights, test)
    at_once = built.assembly.network.apply(weights, test.take(np.arange(size))["inputs"])
    np.testing.assert_allclose(predictions["logits"], at_once, atol=1e-5)
    losses = -log_softmax(np.float64(at_once), axis=1)[np.arange(size), test.classes]
    np.testing.assert_allclose(evaluation.per_example["losses"], losses, atol=1e-5)
    assert evaluation.means["loss"] == pytest.approx(losses.mean(), abs=1e-5)
