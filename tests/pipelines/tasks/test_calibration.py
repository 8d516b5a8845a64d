"""Probabilities and intervals that mean what they say."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax

from ropeway.errors import UserError
from ropeway.pipelines.tasks import calibration
from tests.support.driving import train

TABLE = "dataset=table dataset.path=t.csv model=mlp train.rivals=false train.importance=false"


def test_a_known_scale_and_offsets_are_found():
    random = np.random.default_rng(0)
    logits, offsets = random.normal(0, 3, (20_000, 3)), np.array([1, -1.5, 0.5])
    classes = (0.5 * logits + offsets + random.gumbel(size=logits.shape)).argmax(axis=1)
    scale, found = calibration.scale_and_offsets(logits, classes, np.ones(20_000), np.zeros(3))
    assert scale == pytest.approx(0.5, abs=0.02)
    np.testing.assert_allclose(softmax(found), softmax(offsets), atol=0.01)


def test_a_few_separable_examples_leave_the_expected_values_nearly_alone():
    logits, expected = np.array([[2.0, 0], [0, 6]]), np.array([0, -3.0])
    scale, found = calibration.scale_and_offsets(logits, np.arange(2), np.ones(2), expected)
    assert scale == pytest.approx(1, abs=0.2) and found == pytest.approx(expected, abs=0.2)


@pytest.mark.parametrize("known", [19, 50])
def test_intervals_from_few_examples_cover_their_share_on_average(known):
    draws = np.random.default_rng(0).random((2000, known))
    given = np.zeros(known), np.ones(known)
    ends = [calibration.error_bounds(given[0], x, given[1], 0.9)[1:, 0] for x in draws]
    assert np.diff(ends).mean() == pytest.approx(0.9, abs=0.005)


@pytest.mark.parametrize(
    "setting",
    [
        "train.class_weights=balanced",
        "train.sampling=balanced",
        "train.class_weights=[1,20] dataset.val_fraction=0",
    ],
)
def test_weighted_classes_keep_their_decisions_and_get_true_probabilities(setting):
    random = np.random.default_rng(0)
    x = random.normal(size=6000)
    table = pd.DataFrame({"x": x, "label": random.random(6000) < expit(1.5 * x - 4)})
    table.to_csv("t.csv", index=False)
    run = train(f"{TABLE} {setting} train.steps=300 train.batch_size=128 schedule=cosine")
    bins = pd.read_csv(run.journal.artifacts / "reports/reliability.csv")
    said, seen = bins.examples @ bins[["probability", "frequency"]] / bins.examples.sum()
    assert seen == pytest.approx(1 - run.metrics["baseline/test/accuracy"], abs=1e-5)
    assert said == pytest.approx(seen, abs=0.012)  # uncalibrated, it is 0.3
    assert run.metrics["test/brier"] < run.metrics["baseline/test/brier"]
    assert run.metrics["test/balanced_accuracy"] > 0.7  # the likelier class gives about 0.53


def test_an_interval_needs_enough_validation_examples():
    with pytest.raises(UserError, match=r"interval=0\.99 needs 199 validation examples.* 35\."):
        train("dataset=diabetes model=mlp task=regression task.interval=0.99")
