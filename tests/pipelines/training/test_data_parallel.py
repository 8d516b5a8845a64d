import jax
import numpy as np
import pytest
from scipy.special import log_softmax

from tests.support.driving import TINY, stage, train
from tests.support.matching import EXPERIMENTS, assert_matches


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


@pytest.mark.slow
@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("mindspore_cpu device.threads=1", marks=pytest.mark.slow)]
)
def test_statistics_on_each_device_are_those_of_its_own_rows_and_the_run_says_so(device):
    experiment = f"{TINY} model=resnet_block optimizer=sgd model.norm_momentum=0"

    def after_a_step(overrides, rows=slice(None)):
        with stage(f"{experiment} {overrides}") as built:
            trainer, (now, batch) = built.trainer, built.batches.chunk(range(1))
            trainer.start(trainer.step.initial_state(built.assembly.weights()))
            doubled = jax.tree.map(
                lambda x: np.tile(x[:, rows], (1, 2, *[1] * (x.ndim - 2))), batch
            )
            trainer.program.run(now, batch if rows == slice(None) else doubled)
            last = trainer.program.read(trainer.step.replicas.count - 1)
            return last.weights.arrays, built.plan.get("note", "")

    ours, note = after_a_step(f"device={device} parallel=data train.sync_batch_norm=false")
    assert "changes the experiment: each device normalises its own 16 examples" in note
    (first, _), (second, _) = (after_a_step("", half) for half in (slice(16), slice(16, None)))
    whole, note = after_a_step("train.sync_batch_norm=false")
    assert note == ""
    for name, x in ours.items():
        np.testing.assert_allclose(x, (first[name] + second[name]) / 2, 1e-5, 2e-6, err_msg=name)
    assert abs(ours["conv.kernel"] - whole["conv.kernel"]).max() > 1e-5
