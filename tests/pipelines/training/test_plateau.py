"""The learning rate that follows validation, and the gradient's norm."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx

from ropeway.errors import UserError
from ropeway.pipelines.training.rules import PlateauRule, PlateauState
from tests.support.driving import TINY, history, ropeway, runs, stage, train
from tests.support.own import signal_at

# With such a threshold, hardly any validation counts as an improvement.
PLATEAU = f"{TINY} dataset.val_fraction=0.25 model=mlp schedule=plateau schedule.patience=1 "
PLATEAU += "schedule.factor=0.5 schedule.threshold=0.8 train.log_every=1 train.monitor=loss"


@pytest.mark.parametrize("cooldown", [0, 2])
def test_the_rule_is_optaxs_whose_patience_counts_one_more(cooldown):
    losses = np.abs(np.cumsum(np.random.default_rng(0).normal(-0.05, 0.3, 80)) + 5)
    rule, ours = PlateauRule("loss", "min", 0.5, 2, 0.01, cooldown, 0.01), PlateauState()
    oracle = optax.contrib.reduce_on_plateau(0.5, 3, 0.01, cooldown=cooldown, min_scale=0.01)
    theirs = oracle.init(np.zeros(1, "f4"))
    for loss in losses:
        ours = rule.updated(ours, {"loss": loss})
        theirs = oracle.update(np.zeros(1, "f4"), theirs, value=np.float32(loss))[1]
        assert ours.share == pytest.approx(float(theirs.scale))
    assert ours.share == 0.01


@pytest.mark.parametrize(
    "where", ["", pytest.param("device=mindspore_cpu", marks=pytest.mark.slow)]
)
def test_the_step_after_the_validation_has_the_lower_rate(where):
    run = train(f"{PLATEAU} {where}")
    rule, state = PlateauRule("loss", "min", 0.5, 1, 0.8), PlateauState()
    for step, rate in run.history["train/lr"].items():
        assert rate == pytest.approx(0.01 * state.share)
        if step in run.history["val/loss"]:
            state = rule.updated(state, {"loss": run.history["val/loss"][step]})
    assert state.share < 0.2


@pytest.mark.slow
def test_a_stopped_and_a_lengthened_run_end_as_an_unbroken_one(mlflow):
    ropeway(f"{PLATEAU} train.steps=60")
    ropeway(f"{PLATEAU} train.steps=40 {signal_at(20, 15)}", code=143)
    ropeway("resume latest")
    ropeway("resume latest train.steps=60")
    whole, broken = runs(mlflow)
    rates = history(mlflow, whole, "train/lr")
    assert rates[59][1] < rates[39][1] < rates[19][1] < rates[0][1]
    for name in "train/lr", "train/loss":
        assert history(mlflow, broken, name) == history(mlflow, whole, name)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [("dataset.val_fraction=0", "needs validation data"), ("schedule.monitor=los", "mean loss")],
)
def test_it_needs_a_metric_of_the_validation_split(overrides, words):
    with pytest.raises(UserError, match=words), stage(f"{PLATEAU} {overrides}"):
        pass


@pytest.mark.parametrize(
    "how", ["", "optimizer.clip_norm=0.01", "parallel=data train.accumulate=2", "parallel=fsdp"]
)
def test_the_logged_norm_is_that_of_the_whole_batchs_gradient_before_clipping(how):
    common = f"{TINY} model=mlp model.dropout=0 train.steps=1"
    with stage(common) as built:
        network, (_, batch) = built.assembly.network, built.batches.first()
        inputs = network.call(lambda _, x: x, weights := built.assembly.weights(), batch["inputs"])

    def loss(model):
        logits = model(inputs.result)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"]).mean()

    gradients = jax.tree.leaves(nnx.grad(loss)(network.module(weights)))
    expected = np.linalg.norm(np.concatenate([np.ravel(x) for x in gradients]))
    assert train(f"{common} {how}").metrics["train/grad_norm"] == pytest.approx(expected, rel=1e-5)


def test_the_norm_can_be_left_out():
    assert "train/grad_norm" not in train(f"{TINY} train.steps=1 train.log_grad_norm=false").metrics
