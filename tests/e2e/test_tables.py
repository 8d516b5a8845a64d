"""What a run on a table shows beside its model, and that model through every route."""

import re
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from sklearn import ensemble, inspection, linear_model, metrics, pipeline, preprocessing

import ropeway
from ropeway.errors import UserError
from ropeway.pipelines.data import rivals
from ropeway.pipelines.stages.reports import importance
from ropeway.pipelines.tracking.delivery import deliver
from tests.stored import answers
from tests.support import driving, tables
from tests.support.driving import runs, train

TABLE = "dataset=table dataset.path=t.csv dataset.label_column=label"
SMALL = "model.width=16 model.members=4"
CUSTOMERS = f"dataset=table dataset.path=customers.csv dataset.label_column=churned {SMALL}"


def write_amounts(count=3000):
    """The label needs `a` most, then `b`, and not `noise`. Its spread grows with `a`."""
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.uniform(size=(count, 3)).round(4), columns=["noise", "a", "b"])
    scatter = (0.1 + table.a) * random.normal(size=count)
    table["label"] = 100 + 10 * table.a + 2 * np.sin(9 * table.b) + scatter
    table.to_csv("t.csv", index=False)
    return table


def exported(run, inputs, names):
    folder = train(f"pipeline=export from_run={run}").journal.artifacts
    return onnxruntime.InferenceSession(next(folder.rglob("model.onnx"))).run(names, inputs)


def test_the_rivals_are_scikit_learns_and_a_clear_win_is_said(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("ROPEWAY_CACHE", str(tmp_path / "cache"))
    table = write_amounts(1000)
    scores = train(f"{TABLE} model=mlp train.steps=1").metrics
    shown, data = capsys.readouterr().out, tables.read(None, "dataset.label_column=label")
    x, known = table.drop(columns="label").astype("f4"), np.r_[data.train.rows, data.val.rows]
    for name, model in {
        "trees": ensemble.HistGradientBoostingRegressor(),
        "linear": pipeline.make_pipeline(preprocessing.StandardScaler(), linear_model.Ridge()),
    }.items():
        model.fit(x.iloc[known], table.label[known])
        expected = model.score(x.iloc[data.test.rows], table.label[data.test.rows])
        assert scores[f"baseline/{name}/test/r2"] == pytest.approx(expected, abs=1e-5)
    assert re.search(r"clearly beaten by boosted trees: test r2 \S+ against 0.9", shown)
    assert "Test of a linear model" in shown and "Test of boosted trees" in shown

    (kept,) = tmp_path.glob(f"cache/rivals/*/*/{rivals.OUTPUTS_FILE}")
    written = kept.stat().st_mtime_ns
    better = train(f"{TABLE} {SMALL} train.steps=400 seed=1").metrics
    assert better["baseline/trees/test/r2"] == scores["baseline/trees/test/r2"]
    assert kept.stat().st_mtime_ns == written and "beaten" not in capsys.readouterr().out


def test_rivals_take_a_class_of_one_row_a_missing_class_and_many_categories():
    codes = np.arange(700)[:, None] % 300
    labels = np.where(codes[:600, 0] < 150, 0, 3)
    labels[0] = 1
    given = {"features": np.zeros((700, 0)), "codes": codes, "weights": np.ones(600)}
    outputs = rivals.fitted("classification", 4, labels=labels, **given)
    assert {name: x.shape for name, x in outputs.items()} == {"linear": (100, 4), "trees": (100, 4)}
    assert not outputs["linear"][1:].argmax(axis=1).any()


def test_among_thousands_of_columns_those_that_matter_are_singled_out():
    effects, calls = {7: 3.0, 2500: 1.0, 4999: 2.0}, []

    def losses(group):
        calls.append(group)
        return [sum(effects.get(x, 0) for x in group)]

    found = importance._searched(5000, losses)
    assert {group[0]: x for group, (x,) in found.items() if x} == effects
    assert sorted(x for group in found for x in group) == [*range(5000)] and len(calls) <= 200


@pytest.mark.slow
def test_intervals_and_importance_hold_and_a_final_fit_keeps_the_intervals(mlflow):
    table = write_amounts()
    settings = "task=regression task.interval=0.9 dataset.val_fraction=0.3 train.rivals=false"
    run = train(f"{TABLE} {SMALL} {settings} train.epochs=40")
    deliver(mlflow, run.journal)
    model, data = ropeway.load("latest"), tables.read(None, settings.split()[2])
    test, val = table.iloc[data.test.rows], table.iloc[data.val.rows]
    found = model.predict(test)
    assert [*found] == ["label", "label lower", "label upper"]
    covered = test.label.between(found["label lower"], found["label upper"])
    assert run.metrics["test/coverage"] == pytest.approx(covered.mean())
    assert covered.mean() == pytest.approx(0.9, abs=0.04)
    widths = found["label upper"] - found["label lower"]
    assert widths[test.a > 0.8].mean() > 1.5 * widths[test.a < 0.2].mean()

    served = answers.served(f"runs:/{model.run_id}/model", mlflow.tracking_uri)
    np.testing.assert_allclose(served.predict(test.drop(columns="label")), found, rtol=1e-5)
    inputs = {"inputs": test.drop(columns="label").to_numpy("f4")}
    ends = exported(model.run_id, inputs, ["predictions", "lower", "upper"])
    np.testing.assert_allclose(np.hstack(ends), found, rtol=1e-5)

    listed = pd.read_csv(run.journal.artifacts / "reports/importance.csv", index_col="column")
    given = model.estimator, val.drop(columns="label"), val.label
    theirs = inspection.permutation_importance(
        *given, scoring="neg_root_mean_squared_error", random_state=0
    )
    assert [*listed.index] == ["a", "b", "noise"]
    assert [*listed.importance] == pytest.approx(theirs.importances_mean[[1, 2, 0]], abs=0.15)

    shown = driving.ropeway("refit latest").stdout
    final = runs(mlflow)[-1]
    assert "3,000 train, 0 val, 0 test" in shown and final.data.tags["refits"] == model.run_id
    kept = int(run.tags["weights.step"])
    assert int(final.data.tags["weights.step"]) == round(kept * 3000 / len(data.train))
    again = ropeway.load("latest").predict(test)
    assert (again["label upper"] - again["label lower"]).mean() == pytest.approx(
        widths.mean(), 0.05
    )
    assert metrics.r2_score(test.label, again.label) > 0.9


@pytest.mark.slow
def test_a_classifier_with_class_weights_decides_alike_through_every_route(mlflow):
    table = tables.customers(900)
    table["churned"] = table.churned.mask((table.churned == "yes") & (table.index % 3 > 0), "no")
    table.to_csv("customers.csv", index=False)
    run = train(f"{CUSTOMERS} train.class_weights=balanced train.epochs=8")
    deliver(mlflow, run.journal)
    model = ropeway.load("latest")
    test = table.iloc[tables.read(None, "dataset.label_column=churned", "customers.csv").test.rows]
    found, estimator, x = model.predict(test), model.estimator, test.drop(columns="churned")
    assert ((found["class"] == "yes") & (found["yes probability"] < 0.5)).sum() > 10
    served = answers.served(f"runs:/{model.run_id}/model", mlflow.tracking_uri)
    answer = served.predict(x[served.metadata.get_input_schema().input_names()])
    assert answer["predicted class"].tolist() == found["class"].tolist()
    np.testing.assert_allclose(answer["yes"], found["yes probability"], atol=1e-5)
    brier = metrics.make_scorer(
        metrics.brier_score_loss, response_method="predict_proba", pos_label="yes"
    )
    for name in "balanced_accuracy", "roc_auc", "brier":
        score = metrics.get_scorer(brier if name == "brier" else name)(estimator, x, test.churned)
        assert score == pytest.approx(run.metrics[f"test/{name}"], abs=1e-5)
    curve = inspection.partial_dependence(estimator, x, ["plan"], categorical_features=["plan"])
    assert curve["average"][0, 0] > curve["average"][0, 2]
    assert run.metrics["baseline/linear/test/balanced_accuracy"] > 0.6  # unweighted, it is near 0.5
    with pytest.raises(UserError, match="trained already"):
        estimator.fit(x, test.churned)


@pytest.mark.slow
def test_the_model_passes_parity_on_two_ranks_and_resumes_exactly(mlflow):
    tables.write_customers()
    overrides = f"{CUSTOMERS} train.rivals=false train.importance=false"
    placement = "device=mindspore_cpu device.threads=1 parallel.devices=2"
    assert (
        train(f"{overrides} pipeline=parity pipeline.operators=none {placement}").tags[
            "parity.verdict"
        ]
        == "ok"
    )
    overrides += " schedule.horizon=60 train.keep=last"
    whole = train(f"{overrides} train.steps=50")
    deliver(mlflow, train(f"{overrides} train.steps=31").journal)
    driving.ropeway("resume latest train.steps=50")
    assert runs(mlflow)[-1].data.tags["weights.sha256"] == whole.tags["weights.sha256"]


@pytest.mark.slow
def test_a_final_fit_joins_the_files_of_the_splits(mlflow):
    Path("data").mkdir()
    table = tables.customers(300).assign(w=np.arange(300) % 3 + 1)
    table[:200].to_csv("data/train.csv", index=False)
    table[200:].assign(plan="gold").to_csv("data/test.csv", index=False)
    settings = "dataset.weight_column=w train.epochs=2 train.rivals=false train.importance=false"
    settings += " dataset.limit=60 train.keep=last"
    deliver(mlflow, train(f"{CUSTOMERS} dataset.path=data {settings}").journal)
    shown = driving.ropeway("refit latest").stdout
    assert "300 train, 0 val, 0 test" in shown and "plan (4 one-hot)" in shown
    assert re.search(r"\((1\.[5-9]|2)\S* epochs\)", shown)
    refused = driving.ropeway("refit test train.class_weights=balanced", code=2).stderr
    assert "other class weights" in refused
    evaluating = "pipeline=evaluate from_run=latest dataset.test_fraction=0.2"
    assert "has trained on every example" in driving.ropeway(evaluating, code=2).stderr
