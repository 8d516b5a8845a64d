"""Today's code reads and uses the finished runs and the registered model of a release."""

import importlib.util
import json
import shlex
import sys
import warnings

import numpy as np
import onnxruntime
import pandas as pd
import pytest

import ropeway
from tests.stored import answers
from tests.stored.released import (
    FIRST,
    ROUNDING,
    SECOND,
    assert_arrays_are,
    assert_classified_as,
    assert_tested_as,
    for_experiments,
)
from tests.support.driving import runs

pytestmark = pytest.mark.slow


def onnx_inputs(folder, examples, session, facts):
    """Returns the examples as the export's own helper encodes them, if it has one."""
    helper = folder / "model_inputs/__init__.py"
    if not helper.exists():  # the first release's exports take only arrays
        shape = session.get_inputs()[0].shape[1:]
        return {"inputs": np.asarray(examples, np.float32).reshape(-1, *shape)}
    spec = importlib.util.spec_from_file_location(f"inputs_{folder.parent.name}", helper)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    with warnings.catch_warnings(action="ignore"):  # of a word that training never saw
        return module.prepare(examples, facts)


def assert_onnx_answers(project, run_id, old):
    file = project.artifact(run_id, "model.onnx")
    if "generated" in old:
        logits = answers.last_logits(file)
        np.testing.assert_allclose(logits, old["generated"]["logits"], **ROUNDING)
        return
    session, expected = onnxruntime.InferenceSession(file), old["predictions"]
    facts = json.loads(session.get_modelmeta().custom_metadata_map["ropeway"])
    examples = answers.examples(project.folder / expected["input"])
    arrays = session.run(None, onnx_inputs(file.parent, examples, session, facts))
    found = {output.name: x for output, x in zip(session.get_outputs(), arrays, strict=True)}
    if "classes" in expected:
        assert_classified_as(found["probabilities"], facts["class_names"], expected)
    else:
        assert_arrays_are(found, expected["arrays"])


def answering(release):
    """Returns the experiments whose answers to new examples are known, by their finished runs."""
    experiments = release.expected["experiments"].values()
    return {x["finished"]: x for x in experiments if x.keys() & {"predictions", "generated"}}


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


@for_experiments(having="predictions")
def test_old_weights_predict_what_they_did(release, project, name):
    expected = release.expected["experiments"][name]["predictions"]
    command = f"pipeline=predict from_run={name}-finished input={expected['input']}"
    (run,) = project.new_runs(command)
    file = project.artifact(run.info.run_id, "predictions.csv")
    table = pd.read_csv(file, converters={"class": str})
    if "classes" in expected:
        assert table["class"].tolist() == expected["classes"]
        np.testing.assert_allclose(table["probability"], expected["probabilities"], **ROUNDING)
    else:
        assert_arrays_are(table, expected["columns"])
        assert answers.masks(file.with_suffix("")) == expected["masks"]


@for_experiments(having="generated")
def test_old_weights_generate_what_they_did(release, project, name):
    old = release.expected["experiments"][name]["generated"]
    greedy = f"pipeline.prompt={shlex.quote(old['prompt'])} pipeline.tokens={old['tokens']} "
    greedy += "pipeline.temperature=0"
    (run,) = project.new_runs(f"pipeline=generate from_run={name}-finished {greedy}")
    text = project.artifact(run.info.run_id, "generated.txt").read_text()
    assert text == old["prompt"] + old["text"]


def test_old_weights_export_to_onnx_that_predicts_what_they_did(release, project):
    expected = answering(release)
    exported = for_each_run(project, "export", expected)
    for run_id, old in expected.items():
        assert_onnx_answers(project, exported[run_id].info.run_id, old)


def test_the_stored_mlflow_models_predict_what_they_did(release, project):
    for run_id, old in answering(release).items():
        project.assert_serves(f"runs:/{run_id}/model", old)


@pytest.mark.parametrize(
    ("release", "name", "data"),
    [
        (FIRST, "sensors", "dataset=sensors"),
        (SECOND, "images", "dataset=image_folder dataset.path=photos dataset.image_size=6"),
    ],
    ids=[str(FIRST), str(SECOND)],
)
def test_an_old_run_gives_a_new_one_its_weights_and_their_preprocessing(
    release, project, monkeypatch, name, data
):
    old = release.expected["experiments"][name]
    monkeypatch.chdir(project.folder)
    unchanged = f"{data} model=mlp model.hidden=[4] optimizer.lr=0 train.steps=1"
    result = ropeway.run(*unchanged.split(), f"model.pretrained={name}-finished", quiet=True)
    assert result.tags["data.sha256"] == old["result"]["data.sha256"]
    assert_tested_as(result.metrics, old["result"])


def test_the_registered_model_is_served_by_its_alias(release, project):
    registered = release.expected["registered"]
    project.assert_serves(registered["uri"], registered)
    assert_onnx_answers(project, registered["exported"], registered)


def test_an_old_pipeline_stands_for_the_weights_that_it_trained(release, project):
    (run,) = project.new_runs("pipeline=evaluate from_run=release")
    assert_tested_as(run.data.metrics, release.expected["registered"]["result"])
