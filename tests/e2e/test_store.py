"""The store under stress."""

import signal
import sqlite3
from contextlib import ExitStack, closing
from pathlib import Path

import psutil
import pytest

from ropeway.pipelines.tracking.client import connect
from tests.support.driving import TINY, free_port, history, ropeway, runs, serving, start, wait_for
from tests.support.own import WaitAt, callback

pytestmark = pytest.mark.slow
SMALL = f"{TINY} model=mlp train.steps=40 train.log_every=1"


def steps(client, run):
    return [step for step, _ in history(client, run, "train/loss")]


def test_eight_runs_start_at_once_on_a_fresh_store_whatever_the_shell_holds(tmp_path):
    shell = {
        "MLFLOW_RUN_ID": "a" * 32,
        "MLFLOW_EXPERIMENT_NAME": "other",
        "MLFLOW_ENABLE_ASYNC_LOGGING": "true",
    }
    with ExitStack() as stack:
        processes = [
            stack.enter_context(start(f"{SMALL} seed={n} tracking.wait=300", env=shell))
            for n in range(8)
        ]
        ((warnings, code),) = {(p.communicate(timeout=600)[1], p.returncode) for p in processes}
    assert (code, warnings.count("\n"), "MLFLOW_RUN_ID has no effect" in warnings) == (0, 1, True)
    client = connect(f"sqlite:///{tmp_path / 'mlflow.db'}")
    assert sorted(run.data.params["seed"] for run in runs(client, "other")) == list("01234567")
    for run in runs(client, "other"):
        assert (run.info.status, steps(client, run)) == ("FINISHED", list(range(1, 41)))


def test_a_servers_outage_loses_no_metric(mlflow, tmp_path):
    server = f"--port {free_port()}"
    with ExitStack() as stack:
        with serving(server) as (url, _):
            command = (
                f"{SMALL} tracking.uri={url} train.checkpoint_every=5 {callback(WaitAt, step=20)}"
            )
            process = stack.enter_context(start(command))
            stack.callback(process.kill)
            wait_for(lambda: runs(mlflow) and len(steps(mlflow, runs(mlflow)[0])) == 20)
        Path("go").touch()
        _, warning = process.communicate(timeout=120)
    assert (process.returncode, "They wait on disk" in warning) == (0, True)
    assert "still wait" in ropeway(f"sync tracking.uri={url}", code=1).stderr
    with serving(server):
        ropeway(f"sync tracking.uri={url}")
        (run,) = runs(mlflow)
        assert (run.info.status, steps(mlflow, run)) == ("FINISHED", list(range(1, 41)))
        assert len(connect(url).list_artifacts(run.info.run_id, "checkpoints")) == 3

        # The server alone is enough to go on from.
        Path("outputs").rename("gone")
        ropeway(f"resume latest train.steps=45 tracking.uri={url}")
        assert steps(mlflow, run) == list(range(1, 46))


@pytest.mark.parametrize(("sweep", "lock"), [("", "EXCLUSIVE"), ("-m seed=range(1)", "IMMEDIATE")])
def test_ctrl_c_does_not_wait_for_a_locked_store_and_loses_nothing(sweep, lock, mlflow):
    command = f"{sweep} {SMALL} tracking.wait=300 {callback(WaitAt, step=20)}"
    with ExitStack() as stack:
        process = stack.enter_context(start(command))
        stack.callback(process.kill)
        wait_for(Path("waiting").exists)
        stack.enter_context(closing(sqlite3.connect("mlflow.db", 60))).execute(f"BEGIN {lock}")
        process.send_signal(signal.SIGINT)
        Path("go").touch()
        _, warning = process.communicate(timeout=18)  # MLflow waits 20 seconds for each request
    assert (process.returncode, "locked. They wait on disk" in warning) == (130, True)
    ropeway("sync")
    assert runs(mlflow)[0].info.status == "KILLED"
    assert steps(mlflow, runs(mlflow)[-1])[:20] == list(range(1, 21))


def test_ctrl_c_stops_a_command_that_is_waiting_to_read_a_locked_store(mlflow):
    with ExitStack() as stack:
        stack.enter_context(closing(sqlite3.connect("mlflow.db"))).execute("BEGIN EXCLUSIVE")
        process = stack.enter_context(start("runs"))
        stack.callback(process.kill)
        store = str(Path("mlflow.db").resolve())
        wait_for(lambda: store in [file.path for file in psutil.Process(process.pid).open_files()])
        process.send_signal(signal.SIGINT)
        process.communicate(timeout=10)
    assert process.returncode == 130
