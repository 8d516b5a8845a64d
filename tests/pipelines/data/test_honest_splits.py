"""Splits that follow a column, a group or time, and the folds of a cross-validation."""

import numpy as np
import pandas as pd
import pytest

from ropeway.errors import UserError
from ropeway.pipelines.data.loading import load_dataset
from tests.support.driving import job
from tests.support.tables import read

RANDOM = np.random.default_rng(0)
VISITS = pd.DataFrame(
    {
        "x": RANDOM.normal(size=300),
        "patient": [f"p{number}" for number in RANDOM.integers(0, 60, 300)],
        "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(RANDOM.integers(0, 90, 300), "D"),
        "label": RANDOM.choice(["ill", "well"], 300),
    }
)


def column(data, name):
    """Its cells in each split."""
    return [VISITS[name][split.rows] for split in data.splits.values()]


def folds(overrides, load=lambda overrides: read(VISITS, overrides)):
    return [load(f"{overrides} dataset.folds=5 dataset.fold={n}") for n in range(5)]


@pytest.mark.parametrize("name", ["split", "Usage"])
def test_a_column_of_splits_is_followed_and_the_run_says_so(name):
    words = RANDOM.choice(["Train", "validation", "test"], 300)
    data = read(VISITS[["x", "label"]].assign(**{name: words}))
    for split, word in zip(data.splits.values(), ("Train", "validation", "test"), strict=True):
        found = split.take(np.arange(len(split)))["inputs"]
        np.testing.assert_allclose(found[:, 0], VISITS.x[words == word], rtol=1e-6)
    assert data.example_shape == (1,)
    assert data.source.notes[0].startswith(f"The splits follow column {name}")


def test_a_slip_in_the_column_of_splits_is_named():
    with pytest.raises(UserError, match=r"Row 301, column split .* is tset\. Use train, val"):
        read(VISITS.assign(split=["train"] * 200 + ["test"] * 99 + ["tset"]))


def test_no_group_is_in_two_splits():
    data = read(VISITS, "dataset.group_column=patient")
    groups = [{*cells} for cells in column(data, "patient")]
    assert sum(map(len, groups)) == VISITS.patient.nunique()
    assert [len(x) for x in data.splits.values()] == pytest.approx([216, 24, 60], abs=6)
    assert "patient" not in data.source.columns


def test_the_past_trains_and_the_future_tests():
    train, val, test = column(read(VISITS, "dataset.time_column=day"), "day")
    assert train.max() < val.min() <= val.max() < test.min()
    assert [len(train), len(val), len(test)] == pytest.approx([216, 24, 60], abs=6)


@pytest.mark.parametrize(
    ("setting", "message"),
    [("group_column=patient", "is of a group that the train"), ("time_column=day", "is earlier")],
)
def test_own_splits_that_break_the_setting_are_refused(setting, message):
    with pytest.raises(UserError, match=rf"In the test split, row \d+ of t\.csv {message}"):
        read(VISITS.assign(split=["train"] * 200 + ["test"] * 100), f"dataset.{setting}")


def test_folds_test_each_image_once_with_the_classes_in_proportion():
    every = folds("", lambda overrides: load_dataset(job(overrides).config.dataset))
    assert sorted(np.concatenate([data.test.rows for data in every])) == list(range(1797))
    for data in every:
        assert sorted(np.concatenate([x.rows for x in data.splits.values()])) == list(range(1797))
    assert np.ptp([np.bincount(data.test.classes) for data in every], axis=0).max() <= 2


def test_folds_keep_groups_whole():
    tested = [{*column(x, "patient")[2]} for x in folds("dataset.group_column=patient")]
    assert sum(map(len, tested)) == len(set.union(*tested)) == VISITS.patient.nunique()


def test_folds_in_time_never_train_on_the_future():
    days = [column(data, "day") for data in folds("dataset.time_column=day")]
    for train, val, test in days:
        assert train.max() < val.min() <= val.max() < test.min()
    assert [test.min() for *_, test in days] == sorted({test.min() for *_, test in days})
    assert days[-1][2].max() == VISITS.day.max()


def test_with_a_test_split_of_its_own_the_fold_validates():
    table = VISITS.assign(split=["train"] * 200 + ["test"] * 100)
    every = folds("", lambda overrides: read(table, overrides))
    assert sorted(np.concatenate([data.val.rows for data in every])) == list(range(200))
    assert {(data.folded, len(data.test)) for data in every} == {("val", 100)}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("dataset.folds=5", "needs a dataset.fold from 0 to 4"),
        ("dataset.folds=5 dataset.fold=5", "from 0 to 4"),
        ("dataset.fold=1", "needs dataset.folds"),
        ("dataset.folds=99 dataset.fold=0 dataset.group_column=patient", "needs 99 groups"),
        ("dataset.group_column=patient dataset.time_column=day", "Unset one"),
    ],
)
def test_settings_that_cannot_be_met(overrides, message):
    with pytest.raises(UserError, match=message):
        read(VISITS, overrides)
