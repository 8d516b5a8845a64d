"""Today's code reads and uses the finished runs and the registered model of a release."""

import csv
import json
import sys

import mlflow
import numpy as np
import onnxruntime
import pytest

import ropeway
from tests.compatibility.released import ROUNDING, assert_tested_as
from tests.driving import runs

pytestmark = pytest.mark.slow


def new_inputs(project, expected):
    file = project.folder / expected["input"]
    return np.load(file) if file.suffix == ".npy" else np.loadtxt(file, delimiter=",", skiprows=1)


def assert_predicted_as(probabilities, class_names, expected):
    assert [class_names[index] for index in probabilities.argmax(axis=1)] == expected["classes"]
    np.testing.assert_allclose(probabilities.max(axis=1), expected["probabilities"], **ROUNDING)


def assert_onnx_predicts(project, run_id, expected):
    session = onnxruntime.InferenceSession(project.artifact(run_id, "model.onnx"))
    shape = session.get_inputs()[0].shape[1:]
    inputs = {"inputs": new_inputs(project, expected).astype(np.float32).reshape(-1, *shape)}
    (probabilities,) = session.run(["probabilities"], inputs)
    facts = json.loads(session.get_modelmeta().custom_metadata_map["ropeway"])
    assert_predicted_as(probabilities, facts["class_names"], expected)


def for_each_run(project, pipeline, run_ids):
    """Runs a pipeline on several runs, as one sweep. Returns the new runs by `from_run`."""
    command = f"-m pipeline={pipeline} from_run={','.join(run_ids)} sweep.workers=1"
    _, *trials = project.new_runs(command)
    return {run.data.params["from_run"]: run for run in trials}


def test_old_runs_are_listed_with_their_status(project):
    stored = runs(project.client)
    lines = project.ropeway("runs --limit 100").stdout.splitlines()
    assert {"FINISHED", "KILLED"} == {run.info.status for run in stored}
    for run in stored:
        (line,) = [line for line in lines if line.startswith(run.info.run_id[:8])]
        assert {run.info.run_name, run.info.status} <= {*line.split()}


def test_old_weights_evaluate_to_their_old_scores_on_data_with_its_old_hash(release, project):
    expected = {x["finished"]: x["result"] for x in release.expected["experiments"].values()}
    evaluated = for_each_run(project, "evaluate", expected)
    for run_id, result in expected.items():
        assert evaluated[run_id].data.tags["data.sha256"] == result["data.sha256"]
        assert_tested_as(evaluated[run_id].data.metrics, result)


@pytest.mark.parametrize("name", ["sensors", "table"])
def test_old_weights_predict_what_they_did(release, project, name):
    old = release.expected["experiments"][name]
    expected = old["predictions"]
    command = f"pipeline=predict from_run={name}-finished input={expected['input']}"
    (run,) = project.new_runs(command)
    with project.artifact(run.info.run_id, "predictions.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["class"] for row in rows] == expected["classes"]
    probabilities = [float(row["probability"]) for row in rows]
    np.testing.assert_allclose(probabilities, expected["probabilities"], **ROUNDING)


def test_old_weights_export_to_onnx_that_predicts_what_they_did(release, project):
    experiments = release.expected["experiments"].values()
    expected = {x["finished"]: x["predictions"] for x in experiments if "predictions" in x}
    exported = for_each_run(project, "export", expected)
    for run_id, predictions in expected.items():
        assert_onnx_predicts(project, exported[run_id].info.run_id, predictions)


def test_an_old_run_gives_a_new_one_its_weights_and_their_preprocessing(
    release, project, monkeypatch
):
    old = release.expected["experiments"]["sensors"]
    monkeypatch.chdir(project.folder)
    unchanged = "dataset=sensors model=mlp model.hidden=[4] optimizer.lr=0 train.steps=1"
    result = ropeway.run(*unchanged.split(), "model.pretrained=sensors-finished", quiet=True)
    assert result.tags["data.sha256"] == old["result"]["data.sha256"]
    assert_tested_as(result.metrics, old["result"])


def test_the_registered_model_is_served_by_its_alias(release, project, monkeypatch):
    registered = release.expected["registered"]
    monkeypatch.setenv("MLFLOW_TRACKING_URI", project.client.tracking_uri)
    monkeypatch.setattr(sys, "path", [*sys.path])  # MLflow adds the model's code
    model = mlflow.pyfunc.load_model(registered["uri"])
    answer = model.predict(new_inputs(project, registered["predictions"]))
    assert_predicted_as(answer.to_numpy(), answer.columns, registered["predictions"])
    assert_onnx_predicts(project, registered["exported"], registered["predictions"])


def test_an_old_pipeline_stands_for_the_weights_that_it_trained(release, project):
    (run,) = project.new_runs("pipeline=evaluate from_run=release")
    assert_tested_as(run.data.metrics, release.expected["registered"]["result"])
