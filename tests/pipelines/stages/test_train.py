import csv
import re

import numpy as np
import pytest

from ropeway.errors import RunFailed, UserError
from ropeway.pipelines.migrations import runs as migrations
from ropeway.pipelines.reports.formats import as_csv, as_markdown
from tests.support.driving import TINY, job, train
from tests.support.own import StopOn, callback

MLP = f"{TINY} model=mlp"


def test_the_seed_alone_decides_the_weights():
    hashes = [
        train(f"{MLP} train.steps=9 seed={seed}").tags["weights.sha256"] for seed in (0, 0, 1)
    ]
    assert hashes[0] == hashes[1] != hashes[2]


def test_logging_goes_by_step_number():
    each = train(f"{MLP} train.steps=11 train.log_every=1").history["train/loss"]
    means = train(f"{MLP} train.steps=11 train.log_every=5").history["train/loss"]
    assert list(each) == list(range(1, 12))
    assert means == pytest.approx(
        {
            5: sum(each[n] for n in range(1, 6)) / 5,
            10: sum(each[n] for n in range(6, 11)) / 5,
            11: each[11],
        }
    )


def test_the_best_weights_are_the_ones_tested_and_kept():
    # Doubt only falls as training goes on, so the first validation is the best by `max`.
    base = "model=mlp +metrics.doubt._target_=tests.support.own.doubt"
    run = train(f"{base} +metrics.doubt.best=max train.monitor=doubt train.patience=2")
    one_epoch = train(f"{base} train.epochs=1")
    assert list(run.history["val/doubt"]) == [40, 80, 120]
    assert (run.tags["weights.step"], run.tags["stopped_early_at"]) == ("40", "120")
    assert run.tags["weights.sha256"] == one_epoch.tags["weights.sha256"]
    assert run.metrics["test/loss"] == one_epoch.metrics["test/loss"]

    with (run.journal.artifacts / "reports/classes.csv").open() as file:
        classes = list(csv.DictReader(file))
    hits = sum(float(row["recall"]) * int(row["examples"]) for row in classes)
    assert hits / 359 == pytest.approx(run.metrics["test/accuracy"], abs=1e-5)


def test_a_callback_can_stop_training():
    stop = "+callbacks.stop._target_=tests.support.own.StopAt +callbacks.stop.step=1"
    assert list(train(f"{MLP} {stop}").history["train/loss"]) == [1]


@pytest.mark.parametrize(("event", "step"), [("Logged", 350), ("Validated", 360), ("Settled", 120)])
def test_a_stop_takes_effect_at_its_events_step_and_is_validated(event, step):
    run = train(f"model=mlp {callback(StopOn, event=event, step=step)}")
    assert run.tags["stopped_early_at"] == str(step)
    assert max(run.history["train/loss"]) == max(run.history["val/loss"]) == step


def test_a_stop_between_two_validations_is_followed_by_one():
    run = train(f"model=mlp {callback(StopOn, event='Settled', step=50)}")
    assert list(run.history["val/loss"]) == [40, 50]


def test_divergence_names_the_first_bad_step():
    with pytest.raises(RunFailed, match="The loss became NaN at step 2"):
        train(f"{MLP} optimizer.lr=1e30")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            "parallel.devices=4 train.batch_size=30",
            "train.batch_size=30 does not divide among parallel.devices=4. Use 28 or 32.",
        ),
        ("train.batch_size=129", "exceeds the 128 training examples"),
        ("train.patience=2", "train.patience needs validation data"),
        ("dataset.mean=[1,2]", "dataset.mean has 2 values for 1 channels"),
        ("dataset.shape=[9999,9999,3]", "would take over 4 GiB"),
        ("train.monitor=acuracy", "Did you mean accuracy?"),
        ("from_run=latest", "pipeline=train does not use from_run"),
    ],
)
def test_a_mistake_leaves_no_run(overrides, message, tmp_path):
    with pytest.raises(UserError, match=re.escape(message)):
        train(f"{MLP} {overrides}")
    assert not list(tmp_path.iterdir())


def test_text_stays_text_in_tables():
    assert as_csv(["a"], [["=1+1"], [-1]]) == "a\n'=1+1\n-1\n"
    assert as_markdown(["a"], [["<b>|"]]).endswith("| \\<b\\>\\| |\n")


def test_the_unit_of_one_label_does_not_choose_the_weights_of_all():
    x, noise = np.random.default_rng(0).normal(size=(2, 200, 2))
    rows = "dataset=npz dataset.path=rows.npz model=mlp optimizer=adam optimizer.lr=0.001"
    rows += " train.steps=60 train.validate_every=5"

    def kept_step(unit, settings=""):
        """The second label follows its input only in training, so it validates ever worse."""
        learnt, scored = x * [1, unit], np.c_[x[:, 0], unit * noise[:, 0]]
        np.savez(
            "rows.npz", x_train=x[:150], y_train=learnt[:150], x_val=x[150:], y_val=scored[150:]
        )
        return train(f"{rows} task=regression {settings}").tags["weights.step"]

    assert kept_step(1 / 1024, "train.monitor=rmse") != kept_step(1024, "train.monitor=rmse")
    assert kept_step(1 / 1024) == kept_step(1024)
    stored = job(f"{rows} task=regression").config.model_dump(by_alias=True)
    del stored["dataset"]["infer_splits"]  # as in a release's config
    assert migrations.config(stored)["train"]["monitor"] == "rmse"
