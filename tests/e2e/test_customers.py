"""The manual's page on tables: from a CSV file to predictions, a served model and ONNX."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from sklearn.dummy import DummyClassifier
from sklearn.metrics import f1_score

from ropeway.errors import UserError
from ropeway.pipelines.tracking.client import connect
from tests.support import tables
from tests.support.driving import (
    ROOT,
    blocks,
    model_server,
    ropeway,
    run_beside_the_export,
    runs,
    train,
)
from tests.support.manual import follow
from tests.support.matching import assert_matches

pytestmark = pytest.mark.slow
PAGE = ROOT / "docs/tables.md"
CHURN = "dataset=table dataset.path=customers.csv dataset.label_column=churned model=mlp"


@pytest.fixture(scope="module")
def followed(tmp_path_factory, _empty_store):
    """A folder in which the page's commands have printed what it shows, and their outputs."""
    tables.write_customers(folder := tmp_path_factory.mktemp("customers"))
    shutil.copy(_empty_store, folder / "mlflow.db")
    return folder, follow(PAGE, folder=folder)


def load_model(folder):
    import mlflow.pyfunc

    return mlflow.pyfunc.load_model(str(folder))


def test_training_beats_the_baseline(followed):
    folder, (training, *_) = followed
    assert training.stderr == ""
    metrics = runs(connect(f"sqlite:///{folder}/mlflow.db"))[0].data.metrics
    data = tables.read(None, "dataset.label_column=churned", str(folder / "customers.csv"))
    guess = DummyClassifier().fit(data.train.rows, data.train.classes).predict(data.test.rows)
    assert (metrics["baseline/test/accuracy"], metrics["baseline/test/macro_f1"]) == pytest.approx(
        (np.mean(guess == data.test.classes), f1_score(data.test.classes, guess, average="macro"))
    )
    assert metrics["test/accuracy"] > metrics["baseline/test/accuracy"] + 0.2


def test_predictions_keep_the_ids_and_follow_the_threshold(followed):
    folder, (_, predicting, *_) = followed
    risks = pd.read_csv(folder / "risks.csv", dtype={"customer_id": str}, keep_default_na=False)
    assert [*risks][:5] == ["row", "class", "probability", "no probability", "yes probability"]
    assert risks.customer_id.tolist() == ["007", "b52", "1e3", "0", "NA", "12.50"]
    assert ((risks["class"] == "yes") == (risks["yes probability"] >= 0.3)).all()
    assert risks["yes probability"].between(0.3, 0.5).any()
    assert "the rare code: 1 in plan, 1 in town" in predicting.stderr


def test_predict_the_served_model_and_onnx_agree(followed):
    import mlflow

    folder, _ = followed
    expected = pd.read_csv(folder / "risks.csv")[["no probability", "yes probability"]].to_numpy()
    shutil.copy(folder / "new_customers.csv", ".")
    in_python, with_onnx, _ = blocks(PAGE, "python")
    uri = f"sqlite:///{folder}/mlflow.db"
    with pytest.warns(UserWarning, match="rare code|Gaps in columns"):
        try:
            exec(in_python.replace("sqlite:///mlflow.db", uri), names := {})
        finally:
            mlflow.set_tracking_uri(None)
        model, rows = names["model"], tables.new_customers()
        found = [names["served"], model.predict(rows), model.predict(pd.concat([rows] * 99))[-6:]]
        found.append(run_beside_the_export(with_onnx, folder)["exported"])
    with model_server("models:/churn@candidate", uri) as ask:
        for orient in "records", "split":
            body = json.loads(rows.to_json(orient=orient, date_format="iso"))
            found.append(pd.DataFrame(ask(**{f"dataframe_{orient}": body})["predictions"]))
        texts = pd.read_csv("new_customers.csv", dtype=str, keep_default_na=False)
        found.append(pd.DataFrame(ask(inputs=texts.to_dict("list"))["predictions"]))
        (shown,) = re.findall(r"-d '(.*)'", PAGE.read_text())
        assert [*ask(**json.loads(shown))["predictions"][0]] == ["no", "yes"]
        stray = ask(dataframe_records=[json.loads(shown)["dataframe_records"][0] | {"age": "old"}])
        assert "column age is old, which is not a number" in stray["message"]
    for each in found:
        np.testing.assert_allclose(each, expected, atol=1e-5)


def test_the_estimator_of_the_page_gives_a_curve(followed, monkeypatch):
    monkeypatch.chdir(followed[0])
    exec(blocks(PAGE, "python")[2], names := {})
    average = names["curve"]["average"]
    assert average.shape == (1, 10) and average == pytest.approx(0.5, abs=0.15)


def test_the_served_model_describes_itself_and_refuses_bad_rows(followed):
    from mlflow.exceptions import MlflowException

    folder = next(followed[0].glob("outputs/*/artifacts/model"))
    model = load_model(folder)
    columns = ["age", "spend", "plan", "town", "joined", "newsletter"]
    assert model.metadata.get_input_schema().input_names() == [*model.input_example] == columns
    assert model.predict(model.input_example).shape == (1, 2)
    with pytest.raises(ValueError, match="Row 1, column spend is 12 kg, which is not a number"):
        model.predict(model.input_example.assign(spend="12 kg"))
    with pytest.raises(MlflowException, match="plan"):
        model.predict(model.input_example.drop(columns="plan"))
    pins = yaml.safe_load((folder / "conda.yaml").read_text())["dependencies"][-1]["pip"]
    assert pins == (folder / "requirements.txt").read_text().split()


def test_a_model_of_numbers_takes_an_array_or_its_columns_in_any_order():
    table = tables.customers(100)[["age", "spend", "churned"]]
    table.to_csv("customers.csv", index=False)
    model = load_model(train(f"{CHURN} train.steps=2").journal.artifacts / "model")
    array = table[["age", "spend"]].to_numpy(float, na_value=np.nan)
    assert model.predict(array).equals(model.predict(table.iloc[:, ::-1]))
    with pytest.raises(ValueError, match="the model reads 2"):
        model.predict(np.zeros((1, 5)))
    with pytest.raises(ValueError, match="The column age is missing"):
        model.predict(table.add_prefix("my_"))


def test_pretrained_weights_decide_the_columns_unless_they_read_plain_numbers(followed, capsys):
    tables.write_customers()
    weights = next(followed[0].glob("outputs/*/artifacts/weights.safetensors"))
    with pytest.raises(UserError, match="label_column names the column plan, which the weights"):
        train(f"{CHURN} model.pretrained={weights} dataset.label_column=plan")
    numbers = tables.customers()[["spend", "churned"]]
    numbers.to_csv("customers.csv", index=False)
    weights = train(f"{CHURN} train.steps=1").journal.artifacts / "weights.safetensors"
    numbers.rename(columns={"spend": "cost"}).to_csv("customers.csv", index=False)
    train(f"{CHURN} train.steps=1 model.pretrained={weights}")
    assert "columns are matched by position" in capsys.readouterr().out


def test_pretrained_weights_of_plain_numbers_find_their_columns_in_another_order():
    numbers = tables.customers()[["age", "spend", "churned"]].dropna()
    numbers.to_csv("customers.csv", index=False)
    weights = train(f"{CHURN} train.steps=1").journal.artifacts / "weights.safetensors"
    tuning = f"{CHURN} train.steps=1 model.pretrained={weights}"
    expected = train(tuning).metrics["test/loss"]
    numbers[["spend", "age", "churned"]].to_csv("customers.csv", index=False)
    assert train(tuning).metrics["test/loss"] == pytest.approx(expected)


def test_a_row_number_does_not_flatter_the_score_and_a_giveaway_is_named(capsys):
    x, y = np.random.default_rng(0).normal(size=(2, 600))
    table = pd.DataFrame({"Row": range(1, 601), "x": x, "y": y, "label": np.repeat([*"abc"], 200)})
    table.to_csv("t.csv", index=False)
    overrides = "dataset=table dataset.path=t.csv model=mlp"
    assert train(overrides).metrics["test/accuracy"] == pytest.approx(1 / 3, abs=0.1)
    assert capsys.readouterr().err == ""
    assert train(f"{overrides} dataset.keep_row_numbers=true").metrics["test/accuracy"] > 0.85
    assert "Column Row alone nearly gives the label away" in capsys.readouterr().err


@pytest.mark.parametrize(
    "placement",
    [
        "parallel=data parallel.devices=4",
        "device=mindspore_cpu device.threads=1 parallel.devices=2",
    ],
)
def test_embedded_columns_train_alike_on_every_device(placement):
    tables.write_customers()
    assert_matches(CHURN, placement, steps=2, tolerance=1e-5)


def test_a_sweep_over_folds_is_a_cross_validation(mlflow):
    tables.write_customers()
    ropeway(f"-m {CHURN} train.epochs=2 dataset.folds=3 dataset.fold=0,1,2")
    assert "test/accuracy over folds" in ropeway("compare --output report").stdout
    (row,) = json.loads(Path("report/comparison.json").read_text())["rows"]
    scores = [run.data.metrics["test/accuracy"] for run in runs(mlflow)[1:]]
    assert (row["folds"], row["mean"]) == (3, pytest.approx(np.mean(scores)))
    assert row["low"] < row["mean"] < row["high"]
