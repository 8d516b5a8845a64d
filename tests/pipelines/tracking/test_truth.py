"""The store tells the truth about deaths, moves and secrets."""

import os
import shutil
import sqlite3
import time
from pathlib import Path

import pytest
import sqlalchemy

from ropeway.conf.composer import Inherited
from ropeway.conf.credentials import redacted, without_credentials
from ropeway.conf.uris import checked_store_uri, sqlite_file
from ropeway.errors import UserError
from ropeway.pipelines.tracking import liveness
from ropeway.pipelines.tracking.delivery import deliver
from ropeway.pipelines.tracking.journal import Journal
from ropeway.pipelines.tracking.run import RunSpec, start_run
from ropeway.pipelines.tracking.store import Store
from tests.support.driving import TINY, composer, history, job, runs, train
from tests.support.own import Chat, callback


def store():
    return Store(job().config.tracking)


def started(name="run", resumes=None):
    tracking = job().config.tracking
    return start_run(tracking, RunSpec(Journal.new(tracking.dir), name, resumes=resumes))


@pytest.mark.parametrize(("silence", "status"), [(10, "RUNNING"), (999, "KILLED")])
def test_a_run_on_another_host_is_judged_by_its_heartbeat(mlflow, silence, status):
    tags = {"ropeway.id": "x", "host": "node7", "ropeway.heartbeat": time.time() - silence}
    experiment = mlflow.create_experiment("ropeway")
    mlflow.create_run(experiment, tags=tags, run_name="ours")
    mlflow.create_run(experiment, run_name="another-tools")
    assert {run.name: run.status for run in store().runs()} == {
        "ours": status,
        "another-tools": "RUNNING",
    }


def test_a_journal_from_another_host_is_judged_by_its_age(mlflow, monkeypatch):
    journal = Journal.new(Path("outputs").resolve())
    journal.folder.mkdir(parents=True)
    journal.append("start", whereabouts={"host": "node7", "slurm.job": ":5", "slurm.restarts": "0"})
    assert journal.is_alive()
    with monkeypatch.context() as requeued:
        requeued.setenv("SLURM_JOB_ID", "5")
        requeued.setenv("SLURM_RESTART_COUNT", "1")
        assert not journal.is_alive()
    os.utime(journal.folder / "journal.jsonl", (0, time.time() - 999))
    assert not journal.is_alive()


def test_a_run_beats_while_it_lives(monkeypatch):
    monkeypatch.setattr(liveness, "HEARTBEAT_SECONDS", 0.01)
    with started() as run:
        time.sleep(0.2)
    assert (
        sum("ropeway.heartbeat" in record.get("values", ()) for record, _ in run.journal.read()) > 1
    )


def test_a_live_run_cannot_be_resumed_and_a_dead_one_only_once(mlflow):
    with (
        started(),
        pytest.raises(UserError, match="still running"),
        started(resumes=store().find("run")),
    ):
        pass
    seen_by_both = store().find("run")
    with (
        started(resumes=seen_by_both),
        pytest.raises(UserError, match="just resumed"),
        started(resumes=seen_by_both),
    ):
        pass
    assert [run.status for run in store().runs()] == ["FINISHED"]


def test_a_trial_that_died_as_it_started_has_the_kernels_of_its_identity(mlflow):
    tracking = job().config.tracking
    spec = RunSpec(Journal.new(tracking.dir), "run", tags={"identity.kernels": "oneDNN 3.2"})
    with start_run(tracking, spec):
        pass
    assert store().find("run").kernels == "oneDNN 3.2"  # so its resume changes none, and is reused


def test_late_records_of_a_replaced_process_are_dropped(mlflow):
    with started() as first:
        first.metrics({"loss": 1}, 1)
    with started(resumes=store().find("run")) as second:
        second.metrics({"loss": 9}, 1)
        second.metrics({"loss": 2}, 2)
    first.metrics({"loss": 9}, 2)
    first.journal.pending_mark.touch()
    assert "resumed elsewhere" in deliver(mlflow, first.journal)[0]
    deliver(mlflow, second.journal)
    assert history(mlflow, runs(mlflow)[0], "loss") == [(1, 1), (2, 2)]


def test_a_moved_project_finds_its_artifacts_and_its_pending_runs(mlflow, tmp_path, monkeypatch):
    (tmp_path / "old").mkdir()
    shutil.copy("mlflow.db", "old")
    monkeypatch.chdir("old")
    for name in "delivered", "pending":
        store().bring_up_to_date()
        with started(name) as run:
            run.text("note.txt", name)
    (tmp_path / "old").rename(tmp_path / "new")
    monkeypatch.chdir(tmp_path / "new")
    moved = store()
    assert [moved.text(run, "note.txt") for run in moved.runs()] == ["pending", "delivered"]
    assert not (tmp_path / "old").exists()


def test_the_store_never_uses_a_write_ahead_log(mlflow):
    assert sqlite3.connect("mlflow.db").execute("PRAGMA journal_mode").fetchone() == ("delete",)


@pytest.mark.parametrize(
    ("uri", "shown"),
    [
        ("postgresql://me:p@s/s@host:5432/db", "postgresql://host:5432/db"),
        ("https://token@host/a?x=1&access_token=abc", "https://host/a?x=1&access_token=REDACTED"),
        ("sqlite:////home/a@b/mlflow.db", "sqlite:////home/a@b/mlflow.db"),
    ],
)
def test_a_uri_is_shown_without_its_credentials(uri, shown):
    assert without_credentials(uri) == shown


def test_no_secret_reaches_a_file_or_the_screen(monkeypatch, capsys):
    monkeypatch.setenv("CHAT_TOKEN", "hunter2-token")
    server = "tracking.uri=\"'http://me:hunter2@127.0.0.1:9'\""  # never called: nothing delivers
    train(f"{TINY} model=mlp train.steps=1 {server} {callback(Chat, token='hunter2-token')}")
    files = [file for file in Path().rglob("*") if file.is_file()]
    assert len(files) > 5
    assert [file for file in files if b"hunter2" in file.read_bytes()] == []
    assert "hunter2" not in capsys.readouterr().out


def test_a_redacted_config_resolves_again(monkeypatch):
    monkeypatch.setenv("CHAT_TOKEN", "hunter2-token")
    callbacks = {"c": {"_target_": "x", "token": "hunter2-token", "text": "${seed}"}}
    assert "hunter2" not in str(stored := redacted({"callbacks": callbacks}))
    assert composer().job([], Inherited(stored, {})).config.model_dump()["callbacks"] == callbacks


def test_a_move_leaves_other_peoples_experiments_alone(mlflow, tmp_path):
    (tmp_path / "mlruns/7").mkdir(parents=True)
    theirs = mlflow.create_experiment("ropeway", "/home/someone/mlruns/7")
    unused = mlflow.create_experiment("unused", "/home/someone/mlruns/12345678")
    mlflow.create_run(theirs, tags={"ropeway.id": "a guest"})
    store().bring_up_to_date()
    locations = [mlflow.get_experiment(each).artifact_location for each in (theirs, unused)]
    assert locations == ["/home/someone/mlruns/7", "/home/someone/mlruns/12345678"]


@pytest.mark.parametrize(
    ("uri", "file"),
    [
        ("sqlite:///a.db?timeout=30", "a.db"),
        ("sqlite+pysqlite:///a%20b/c.db", "a b/c.db"),
        ("sqlite:///what now? 50%20/a.db", "what now? 50%20/a.db"),
        ("sqlite:///file:a.db?uri=true&cache=shared", "a.db"),
    ],
)
def test_a_sqlite_uri_names_the_file_that_sqlalchemy_opens(uri, file, tmp_path):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    normal = checked_store_uri(uri)
    with (engine := sqlalchemy.create_engine(normal)).begin() as database:
        database.exec_driver_sql("CREATE TABLE t (x)")
    engine.dispose()
    assert list(tmp_path.rglob("*.db*")) == [sqlite_file(normal)] == [tmp_path / file]
    assert checked_store_uri(normal) == normal


@pytest.mark.parametrize(
    "uri", ["mlruns", "file:///mlruns", "sqlite://", "sqlite:///:memory:", "sqlite:///."]
)
def test_a_folder_or_a_database_in_memory_is_no_store(uri):
    with pytest.raises(ValueError, match="sqlite:///"):
        checked_store_uri(uri)
