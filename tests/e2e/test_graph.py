"""One graph of jobs: side by side, shared between trials and commands, and published once."""

import os
import re
import signal
from pathlib import Path

import pytest

from ropeway.pipelines.tracking.store import Store
from tests.support.driving import (
    TINY,
    ended,
    family_of,
    job,
    ropeway,
    runs,
    start,
    states,
    wait_for,
)
from tests.support.own import CrashAtSeed, WaitAt, callback

pytestmark = pytest.mark.slow
SMALL = f"{TINY} model=mlp dataset.val_fraction=0.25 train.steps=30 train.log_every=5 "
SMALL += "train.monitor=loss"
MEETING = """
import time
from pathlib import Path

class Meet:
    plan = {}

    def __init__(self, me: str, other: str):
        self.me, self.other = me, other

    def run(self, run):
        Path(self.me).touch()
        deadline = time.monotonic() + 60
        while not Path(self.other).exists():
            assert time.monotonic() < deadline
            time.sleep(0.05)
        print(self.me, "met", self.other)
        return {}
"""
SHIP = """
stages:
  train: {use: train}
  register: {use: register, inputs: {from_run: train.weights}, name: "${pipeline.name}"}
name: one
"""


@pytest.fixture(autouse=True)
def _pipelines(tmp_path):
    (tmp_path / "conf/pipeline").mkdir(parents=True)
    (tmp_path / "conf/pipeline/ship.yaml").write_text(SHIP)


def ran(client, stage):
    own = [run for run in runs(client) if run.data.tags.get("stage.name") == stage]
    return [run for run in own if "stage.reused" not in run.data.tags]


def test_independent_stages_run_side_by_side_and_print_in_turn(mlflow):
    Path("meeting.py").write_text(MEETING)
    Path("conf/pipeline/two.yaml").write_text(
        "stages:\n  a: {_target_: meeting.Meet, me: a, other: b}\n"
        "  b: {_target_: meeting.Meet, me: b, other: a}"
    )
    output = ropeway("pipeline=two sweep.workers=2").stdout
    assert states(output) == {"a": "ran", "b": "ran"}
    assert re.search("== Stage a.*a met b.*== Stage b.*b met a", output, re.DOTALL)


def test_a_swept_release_publishes_once_and_for_the_best_trial(mlflow):
    sweep = f"-m pipeline=release {SMALL} optimizer.lr=0.03,0.0005 pipeline.threshold=0 "
    sweep += "dataset.test_size=16"
    assert "only if this trial is the best" in ropeway(f"{sweep} pipeline.dry_run=true").stdout
    ropeway(sweep)
    stages = "audit", "train", "evaluate", "gate", "export", "register"
    assert [len(ran(mlflow, stage)) for stage in stages] == [1, 2, 2, 1, 1, 1]
    assert {run.info.status for run in runs(mlflow)} == {"FINISHED"}
    best = min(ran(mlflow, "train"), key=lambda run: run.data.metrics["best/val/loss"])
    (version,) = mlflow.search_model_versions()
    assert (version.run_id, best.data.params["optimizer.lr"]) == (best.info.run_id, "0.03")
    assert mlflow.get_model_version_by_alias("ropeway", "candidate").version == version.version
    assert "Nothing is new" in ropeway(sweep).stdout

    assert (
        "with optimizer.lr=0.03"
        in ropeway("pipeline=evaluate from_run=best pipeline.split=val").stdout
    )
    assert runs(mlflow)[-1].data.params["from_run"] == best.info.run_id
    ropeway(f"{SMALL} tracking.run_name=best")
    assert "best is the name of" in ropeway("reproduce best").stdout


def test_each_registered_name_has_a_winner_of_its_own(mlflow):
    ropeway(f"-m pipeline=ship {SMALL} optimizer.lr=0.0005,0.03 pipeline.name=one,two")
    trained = ran(mlflow, "train")
    assert len(trained) == 2
    (best,) = (run.info.run_id for run in trained if run.data.params["optimizer.lr"] == "0.03")
    found = sorted((version.name, version.run_id) for version in mlflow.search_model_versions())
    assert found == [("one", best), ("two", best)]


def test_nothing_is_published_while_a_trial_that_may_be_the_best_is_cut_off(mlflow):
    failed = ropeway(f"-m pipeline=ship {SMALL} seed=0,13 {callback(CrashAtSeed)}", code=1)
    assert "a trial was cut off, and may be the best" in failed.stderr
    assert mlflow.search_model_versions() == []


def test_two_commands_at_once_run_each_job_once(mlflow):
    sweep = f"-m {SMALL} seed=0,1,2 sweep.workers=1 {callback(WaitAt, step=10)}"
    with ended(start(sweep)) as first, ended(start(f"{sweep} tracking.dir=other")) as second:
        # Each holds one job, so one of them has moved on past the other's.
        wait_for(lambda: sum("train/loss" in run.data.metrics for run in runs(mlflow)) == 2)
        Path("go").touch()
        outputs = [process.communicate(timeout=200)[0] for process in (first, second)]
    assert (first.returncode, second.returncode) == (0, 0)
    assert "waiting (another command" in "".join(outputs)
    seeds = [run.data.params["seed"] for run in runs(mlflow) if "train/loss" in run.data.metrics]
    assert sorted(seeds) == ["0", "1", "2"]
    assert len({re.search("Best .*", output)[0] for output in outputs}) == 1


def test_a_dead_commands_claim_expires_and_its_job_is_resumed(mlflow):
    sweep = f"-m {SMALL} seed=range(1) train.checkpoint_every=5 {callback(WaitAt, step=15)}"
    with ended(start(sweep)) as first:
        wait_for(Path("waiting").exists)
        with ended(start(sweep)) as second:
            assert any("waiting (another command" in line for line in second.stdout)
            first.send_signal(signal.SIGKILL)
            first.communicate()
            Path("go").touch()
            assert "resumed after an interruption" in second.stdout.read()
            assert second.wait() == 0
    (trial,) = (run for run in runs(mlflow) if "train/loss" in run.data.metrics)
    assert (trial.info.status, trial.data.tags["device.history"].count(";")) == ("FINISHED", 1)


def test_a_search_ends_when_its_space_is_exhausted(mlflow):
    search = (
        f"-m {SMALL} sweep=tpe sweep.trials=9 sweep.startup_trials=1 optimizer.lr=0.01,0.02,0.03"
    )
    assert "only 3 distinct points" in ropeway(search).stdout
    rates = [run.data.params["optimizer.lr"] for run in runs(mlflow)[1:]]
    assert sorted(rates) == ["0.01", "0.02", "0.03"]
    assert "Nothing is new" in ropeway(search).stdout


def test_a_plain_trial_can_stand_in_for_a_stage_and_best_follows_the_last_command(mlflow):
    mixed = f"-m pipeline=train,ship {SMALL}"
    ropeway(mixed)
    (version,) = mlflow.search_model_versions()
    assert sum("train/loss" in run.data.metrics for run in runs(mlflow)) == 1
    ropeway(f"-m {SMALL} seed=range(1,2)")
    assert "Nothing is new" in ropeway(mixed).stdout
    assert Store(job().config.tracking).find("best").id == version.run_id


def test_a_contest_without_scores_fails_every_time(mlflow):
    for _ in range(2):
        failed = ropeway(f"-m pipeline=ship {SMALL} dataset.val_fraction=0 seed=0,1", code=1)
        assert "no finished trial has a validation score" in failed.stderr


def test_weights_from_two_versions_of_the_code_are_not_published(mlflow):
    Path("mine.py").write_text("from optax import softmax_cross_entropy as loss")
    command = f"pipeline=ship {SMALL} objective._target_=mine.loss launcher.retries=1 "
    command += f"train.checkpoint_every=5 {callback(WaitAt, step=15)}"
    with ended(start(command)) as leader:
        wait_for(lambda: Path("waiting").exists() or leader.poll() is not None)
        Path("mine.py").write_text("from optax import softmax_cross_entropy as loss  # edited")
        (worker,) = (x for x in family_of(leader) if os.getpgid(x.pid) == x.pid != os.getsid(x.pid))
        worker.kill()
        Path("go").touch()
        assert "so nothing is published" in leader.communicate(timeout=200)[1]
    assert mlflow.search_model_versions() == []
