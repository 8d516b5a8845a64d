import itertools
from statistics import fmean, stdev

import pytest

from ropeway.pipelines.comparison.comparison import compare
from ropeway.pipelines.tracking.stored import StoredRun

numbers = itertools.count()


def row(scores, tags=None, **params):
    """A run for each seed. None is a failed one."""
    return [
        StoredRun(
            f"{next(numbers):08}",
            "1",
            "name",
            "FAILED" if score is None else "FINISHED",
            0,
            {"seed": str(seed), "train.monitor": "loss", "tracking.dir": str(seed)}
            | {k.replace("__", "."): v for k, v in params.items()},
            {} if score is None else {"best/val/loss": score, "test/accuracy": score},
            tags or {},
        )
        for seed, score in enumerate(scores)
    ]


LOW, HIGH = [0.10, 0.21, 0.30, 0.41], [0.31, 0.40, 0.51, 0.60]


def test_only_telling_settings_are_shown_and_the_lower_loss_wins():
    runs = row(HIGH, model="a", model__width="1", lr="1") + row(
        LOW, model="b", model__depth="2", lr="1"
    )
    comparison = compare(runs, None, None, 0.05)
    assert [(r["settings"], r["seeds"], r["finding"]) for r in comparison.records()] == [
        ({"model": "b"}, 4, "best"),
        ({"model": "a"}, 4, "worse"),
    ]
    assert comparison.verdict.startswith("model=b is better than every other row")
    assert [r["finding"] for r in compare(runs, None, runs[0], 0.05).records()] == [
        "better",
        "baseline",
    ]


def test_one_seed_cannot_tell():
    assert compare(row([0.1], lr="1") + row([0.9], lr="2"), None, None, 0.05).verdict.startswith(
        "Cannot tell"
    )


def test_failed_seeds_are_counted_and_their_row_is_not_the_best():
    records = compare(
        row([0.01, None, None, 0.02], lr="9") + row(HIGH, lr="1"), None, None, 0.05
    ).records()
    assert [(r["settings"]["lr"], r["seeds"], r["failed"]) for r in records] == [
        ("1", 4, 0),
        ("9", 2, 2),
    ]


def test_other_data_other_code_and_a_fallback_are_warned_of():
    fallback = {"device.fell_back": "true", "device.requested": "ascend", "device.actual": "cpu"}
    runs = row(LOW, {"data.sha256": "a", "code.sha256": "a"}, lr="1")
    assert compare(runs, None, None, 0.05).warnings == []
    runs += row(HIGH, {"data.sha256": "b", "code.sha256": "b"} | fallback, lr="2")
    data, code, device = compare(runs, None, None, 0.05).warnings
    assert ("different data" in data, "different code" in code, "ran on cpu" in device) == (
        True,
    ) * 3


def test_folds_form_one_row_and_their_seeds_count_once():
    def fold(number):
        scores = [LOW[number] - 0.05, LOW[number] + 0.05]
        return row(scores, {"data.folded": "test"}, dataset__folds="5", dataset__fold=str(number))

    comparison = compare([run for number in range(4) for run in fold(number)], None, None, 0.05)
    (found,) = comparison.records()
    assert (comparison.metric, found["seeds"], found["folds"]) == ("test/accuracy", 2, 4)
    assert (found["mean"], found["std"]) == pytest.approx((fmean(LOW), stdev(LOW)))
    assert comparison.warnings == ["Only 4 of the 5 folds have a score for all."]
