"""What `clean --yes` must not lose."""

import shutil
from pathlib import Path

import pytest

from ropeway.pipelines.cli import clean
from ropeway.pipelines.tracking import named_paths
from ropeway.pipelines.tracking.client import connect
from ropeway.pipelines.tracking.delivery import deliver
from ropeway.pipelines.tracking.journal import Journal
from ropeway.pipelines.tracking.run import RunSpec, start_run
from tests.support.driving import composer, job, runs


def finished(client, params=(), tags=(), overrides=""):
    """A run with weights and two checkpoints. Returns its journal, delivered if to a client."""
    tracking = job(overrides).config.tracking
    with start_run(tracking, RunSpec(Journal.new(tracking.dir), "run")) as run:
        run.params({"tracking.dir": tracking.dir, **dict(params)})
        run.tags({"resumable": "true", **dict(tags)})
        run.text("weights.safetensors", "trained")
        for step in "12":
            with run.artifact(f"checkpoints/{step}.zip", keep=2) as file:
                file.write_text(step)
    if client:
        deliver(client, run.journal)
    return run.journal


def clean_up(kind="folders"):
    clean.main(composer(), [], [kind], yes=True)


@pytest.mark.parametrize(
    "naming",
    [
        {"params": {"model.pretrained": "{weights}"}},
        {"params": {"dataset.path": "outputs/{id}"}},
        {"params": {"dataset.files": "['a b.txt', '{weights}']"}},
        {"params": {"dataset.tokenizer": "${{oc.env:TOKENIZER}}"}},
        {"params": {"input": "folder of links"}},
        {"tags": {"resume.1.overrides": "train.steps=9 '+callbacks.mine.file={weights}'"}},
    ],
    ids=lambda naming: next(key for x in naming.values() for key in x),
)
def test_a_folder_stays_if_a_setting_of_any_run_leads_into_it(naming, mlflow, monkeypatch):
    named, plain = finished(mlflow), finished(mlflow)
    weights = named.artifacts / "weights.safetensors"
    monkeypatch.setenv("TOKENIZER", str(weights))
    Path("folder of links").mkdir()
    Path("folder of links/a").symlink_to(weights)
    filled = {
        kind: {key: x.format(weights=weights, id=named.id) for key, x in values.items()}
        for kind, values in naming.items()
    }
    finished(mlflow, **filled, overrides="tracking.experiment=another tracking.dir=elsewhere")
    clean_up()
    assert (weights.exists(), plain.folder.exists()) == (True, False)


def test_a_folder_stays_if_a_variable_that_is_no_longer_set_led_into_it(mlflow, monkeypatch):
    weights = finished(mlflow).artifacts / "weights.safetensors"
    monkeypatch.setenv("WEIGHTS", str(weights))
    finished(mlflow, tags=named_paths.tags_of(job("model.pretrained=${oc.env:WEIGHTS}")))
    monkeypatch.delenv("WEIGHTS")
    clean_up()
    assert weights.exists()


def test_runs_that_are_deleted_or_for_another_store_keep_their_inputs_too(mlflow):
    first, second, by_id = (finished(mlflow) for _ in range(3))
    finished(None, {"input": first.artifacts}, overrides="tracking.uri=sqlite:///another.db")
    mlflow.delete_run(finished(mlflow, {"input": second.artifacts}).receipt()["run_id"])
    finished(mlflow, {"from_run": by_id.id})  # which is read from the store
    clean_up()
    assert [x.folder.exists() for x in (first, second, by_id)] == [True, True, False]


def test_inputs_stay_after_the_project_has_moved(mlflow, tmp_path, monkeypatch):
    Path("old").mkdir()
    shutil.copy("mlflow.db", "old")
    monkeypatch.chdir("old")
    client = connect(job().config.tracking.uri)
    direct, linked, plain = (finished(client) for _ in range(3))
    Path("best.safetensors").symlink_to(f"outputs/{linked.id}/artifacts/weights.safetensors")
    finished(client, {"model.pretrained": direct.artifacts / "weights.safetensors"})
    finished(client, {"model.pretrained": tmp_path / "old/best.safetensors"})
    monkeypatch.chdir((tmp_path / "old").rename(tmp_path / "new"))
    clean_up()
    assert [Path("outputs", x.id).exists() for x in (direct, linked, plain)] == [True, True, False]


def test_a_stored_checkpoint_that_a_setting_names_stays(mlflow):
    finished(mlflow)
    named = Path(runs(mlflow)[0].info.artifact_uri, "checkpoints/1.zip")
    finished(mlflow, {"callbacks.mine.file": named})
    clean_up("checkpoints")
    assert list(Path("mlruns").resolve().rglob("1.zip")) == [named]


@pytest.mark.parametrize("text", ["tweaked", "cut"])
def test_a_folder_stays_if_its_user_has_edited_a_file(text, mlflow):
    weights = finished(mlflow).artifacts / "weights.safetensors"
    weights.write_text(text)
    clean_up()
    assert weights.read_text() == text


def test_a_kept_folder_stops_sharing_its_files_with_the_store(mlflow):
    journal = finished(mlflow, tags={"registry.model": "mine"})
    stored = Path(runs(mlflow)[0].info.artifact_uri)
    for name in "weights.safetensors", "checkpoints/2.zip":
        (journal.artifacts / name).unlink(missing_ok=True)
        (journal.artifacts / name).hardlink_to(stored / name)
    (weights := journal.artifacts / "served").hardlink_to(stored / "weights.safetensors")
    clean_up()
    assert weights.read_text() == "trained"
    assert weights.samefile(journal.artifacts / "weights.safetensors")
    weights.write_text("edited")
    assert (stored / "weights.safetensors").read_text() == "trained"
    assert [(x / "checkpoints/2.zip").exists() for x in (stored, journal.artifacts)] == [
        True,
        False,
    ]
