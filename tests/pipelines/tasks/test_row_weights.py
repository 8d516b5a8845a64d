"""Row weights, in the loss and in every score."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics as oracle
from sklearn.dummy import DummyClassifier, DummyRegressor

from ropeway.errors import UserError
from tests.support.driving import stage, train
from tests.support.matching import assert_matches

TABLE = "dataset=table dataset.path=t.csv model=mlp dataset.weight_column=w"
LABELS = {"classification": "kind", "regression": "amount", "multilabel": "[tag,other]"}


def write(task, count=150):
    random = np.random.default_rng(0)
    x, noise = random.normal(size=(2, count, 2))
    labels = {
        "classification": {"kind": (x + noise)[:, 0] > 0.4},
        "regression": {"amount": 50 + 9 * (x + noise)[:, 0]},
        "multilabel": {"tag": (x + noise)[:, 0] > 0, "other": (x + noise)[:, 1] > 0},
    }[task]
    table = pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "w": random.integers(0, 9, count) / 50})
    (table := table.assign(**labels)).to_csv("t.csv", index=False)
    return table, f"{TABLE} task={task} dataset.label_column={LABELS[task]}"


def expected_scores(task, y, said, w):
    """`said` are amounts, or the probabilities of the second class or of each label."""
    named = {"sample_weight": w}
    if task == "regression":
        return {
            "rmse": oracle.root_mean_squared_error(y, said, **named),
            "mae": oracle.mean_absolute_error(y, said, **named),
            "r2": oracle.r2_score(y, said, **named),
        }
    both = {
        "macro_f1": oracle.f1_score(y, said > 0.5, average="macro", **named),
        "average_precision": oracle.average_precision_score(y, said, **named),
        "brier": oracle.mean_squared_error(y, said, **named),
    }
    if task == "multilabel":
        return both | {"micro_f1": oracle.f1_score(y, said > 0.5, average="micro", **named)}
    return both | {
        "accuracy": oracle.accuracy_score(y, said > 0.5, **named),
        "balanced_accuracy": oracle.balanced_accuracy_score(y, said > 0.5, **named),
        "roc_auc": oracle.roc_auc_score(y, said, **named),
    }


@pytest.mark.parametrize("task", LABELS)
def test_scores_and_baselines_are_scikit_learns_with_sample_weights(task):
    table, overrides = write(task)
    with stage(f"{overrides} train.batch_size=8") as built:
        weights, data = built.assembly.weights(), built.assembly.data
        scores, found = (
            built.scorer(weights, data.test),
            built.scorer.predictor()(weights, data.test),
        )
        baseline = built.assembly.task.baseline(data.train, data.test)
    assert data.source.columns == ("a", "b")
    said = found.get("probabilities", found.get("predictions")).astype(float)
    said, w = said if task == "multilabel" else said[:, -1], table.w[data.test.rows]
    expected = expected_scores(task, data.test.labels, said, w)
    assert {name: scores[name] for name in expected} == pytest.approx(expected, rel=1e-5)
    if task != "multilabel":
        guess = DummyRegressor() if task == "regression" else DummyClassifier()
        guess.fit(data.train.rows, data.train.labels, table.w[data.train.rows])
        said = guess.predict(w) if task == "regression" else guess.predict_proba(w)[:, 1]
        assert baseline == pytest.approx(expected_scores(task, data.test.labels, said, w), abs=1e-6)


def test_a_weight_of_two_trains_like_two_copies_of_the_row():
    table, overrides = write("classification", 40)
    overrides += " dataset.val_fraction=0 dataset.test_fraction=0 model.dropout=0 train.steps=5"
    overrides += " dataset.normalize=false train.class_weights=balanced"
    table.assign(w=(times := np.arange(40) % 4)).to_csv("t.csv", index=False)
    weighted = train(f"{overrides} train.batch_size=40").weights
    table.loc[table.index.repeat(times)].assign(w=7).to_csv("t.csv", index=False)
    for name, x in train(f"{overrides} train.batch_size=60").weights.items():
        np.testing.assert_allclose(weighted[name], x, atol=1e-6)


def test_weighted_rows_train_alike_on_several_devices_and_in_microbatches():
    placement = "parallel=data parallel.devices=2 train.accumulate=2"
    assert_matches(write("regression")[1], placement, steps=2, tolerance=1e-5)


def test_a_users_metric_gets_the_weights_or_is_refused():
    overrides = f"{write('regression')[1]} train.steps=1 train.rivals=false +metrics.own._target_="
    scores = train(f"{overrides}sklearn.metrics.mean_absolute_error").metrics
    assert scores["test/own"] == pytest.approx(scores["test/mae"], rel=1e-5)
    with pytest.raises(UserError, match=r"must take \(labels, predictions, sample_weight\)"):
        train(f"{overrides}sklearn.metrics.max_error")


@pytest.mark.parametrize("cell", [-1, None, "heavy"])
def test_a_cell_that_is_no_weight_is_named(cell):
    table, overrides = write("regression")
    table.assign(w=table.w.astype(object).mask(table.index == 3, cell)).to_csv("t.csv", index=False)
    with pytest.raises(UserError, match=r"(?i)row 5.*column w.*no weight"):
        train(overrides)


def test_a_split_without_any_weight_is_refused_before_training():
    table, overrides = write("regression")
    table.assign(w=(table.index == 0) * 1).to_csv("t.csv", index=False)
    with pytest.raises(UserError, match=r"split of \S+ has the weight 0"), stage(overrides):
        pass
