"""Sweeps and jobs on Ray and on Slurm."""

import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from ropeway.pipelines.tracking.client import connect
from tests.support import clusters
from tests.support.driving import (
    ROOT,
    TINY,
    ended,
    family_of,
    history,
    is_gone,
    ropeway,
    runs,
    start,
    train,
    wait_for,
)
from tests.support.own import WaitAt, callback

pytestmark = pytest.mark.slow
SMALL = (
    f"{TINY} model=mlp train.steps=30 train.log_every=5 train.checkpoint_every=10 device.threads=1"
)


@pytest.fixture(autouse=True)
def _own_module(tmp_path):
    (tmp_path / "mine.py").write_text("from optax import softmax_cross_entropy as loss")


def weights_by_seed(trials):
    return {run.data.params["seed"]: run.data.tags["weights.sha256"] for run in trials}


def test_a_sweep_on_ray_and_postgresql_survives_a_killed_worker(mlflow):
    sweep = f"-m {SMALL} seed=0,1 objective._target_=mine.loss {callback(WaitAt, step=25)}"
    with clusters.team_store() as url:
        with ended(start(f"{sweep} launcher=ray tracking=server tracking.uri={url}")) as leader:
            wait_for(lambda: Path("waiting").exists() or leader.poll() is not None, seconds=240)
            wait_for(lambda: len(list(Path().glob("outputs/*/artifacts/checkpoints/*20.zip"))) == 2)
            family = family_of(leader)
            sockets = [
                s for p in family for s in p.net_connections() if s.status == psutil.CONN_LISTEN
            ]
            assert {s.laddr.ip.removeprefix("::ffff:") for s in sockets} == {"127.0.0.1"}
            actor = next(p for p in family if " ".join(p.cmdline()).startswith("ray::_Actor"))
            doomed = family_of(actor)
            actor.kill()
            wait_for(lambda: all(map(is_gone, doomed)))  # or the trial might finish first
            Path("go").touch()
            output, errors = leader.communicate(timeout=240)
        assert leader.returncode == 0, output + errors
        client = connect(url)
        _, *trials = runs(client)
        places = sorted(run.data.tags["device.history"] for run in trials)
        assert places == ["cpu ×1 from step 0", "cpu ×1 from step 0; cpu ×1 from step 20"]
        for run in trials:
            assert [step for step, _ in history(client, run, "train/loss")] == [
                5,
                10,
                15,
                20,
                25,
                30,
            ]
            assert client.list_artifacts(run.info.run_id, "model")
    ropeway(sweep)
    assert weights_by_seed(trials) == weights_by_seed(runs(mlflow)[1:])


@pytest.fixture(scope="module")
def inside():
    with clusters.slurm() as prefix:
        yield prefix


def test_a_trial_that_slurm_cancels_goes_on_in_a_new_job(inside, mlflow):
    sweep = f"-m {SMALL} seed=range(1) objective._target_=mine.loss {callback(WaitAt, step=15)}"
    with ended(start(f"{sweep} launcher=slurm launcher.partition=main", prefix=inside)) as leader:
        wait_for(lambda: Path("waiting").exists() or leader.poll() is not None, seconds=240)
        assert leader.poll() is None, leader.communicate()
        subprocess.run([*inside, "scancel", "--name=ropeway"], check=True)
        wait_for(
            lambda: (
                b"CANCELLED"
                in b"".join(x.read_bytes() for x in Path().glob("outputs/slurm/*/*.out"))
            )
        )
        Path("go").touch()
        output, errors = leader.communicate(timeout=240)
    assert leader.returncode == 0, output + errors
    _, trial = runs(mlflow)
    assert (trial.info.status, trial.data.tags["device.history"].count(";")) == ("FINISHED", 1)
    assert [step for step, _ in history(mlflow, trial, "train/loss")] == [5, 10, 15, 20, 25, 30]


SEEING = """
import os
from ropeway import RunFailed

class Check:
    def __init__(self, token: str):
        if {os.environ.get(x) for x in ("HF_TOKEN", "MLFLOW_TRACKING_TOKEN")} != {token}:
            raise RunFailed("The worker lacks the variables.")

    def __call__(self, event):
        pass
"""
SECRET = "never-on-any-disk"
NEEDING_SECRETS = f"-m {SMALL} seed=range(1) +callbacks.c._target_=seeing.Check "
NEEDING_SECRETS += "'+callbacks.c.token=${oc.env:HF_TOKEN}'"
SECRETS = dict.fromkeys(("HF_TOKEN", "MLFLOW_TRACKING_TOKEN"), SECRET)


def files_with_the_secret(*folders):
    files = [file for folder in folders for file in Path(folder).rglob("*") if file.is_file()]
    assert len(files) > 20
    return [file for file in files if SECRET.encode() in file.read_bytes()]


def test_slurm_workers_get_the_variables_even_where_jobs_inherit_none(inside, mlflow):
    Path("seeing.py").write_text(SEEING)
    variables = SECRETS | {"SBATCH_EXPORT": "PATH,PYTHONPATH,SLURM_CONF"}
    ropeway(
        f"{NEEDING_SECRETS} launcher=slurm launcher.partition=main", prefix=inside, env=variables
    )
    assert list(Path().glob("outputs/slurm/*/*.pkl"))
    assert files_with_the_secret(".") == []


def test_ray_workers_get_the_variables_on_a_cluster_that_was_started_without_them(mlflow):
    Path("seeing.py").write_text(SEEING)
    with clusters.ray() as (address, folder):
        ropeway(
            f"{NEEDING_SECRETS} launcher=ray launcher.address={address}",
            env=SECRETS | clusters.RAY_ON_LOOPBACK,
        )
        assert files_with_the_secret(".", folder) == []


def test_a_sqlite_store_is_refused_for_nodes_elsewhere(inside):
    refusal = ropeway(
        "-m seed=0,1 launcher=slurm launcher.partition=elsewhere", code=2, prefix=inside
    )
    assert "such as faraway, cannot share safely. Use tracking=server" in refusal.stderr


def test_srun_starts_one_job_on_two_tasks(inside, mlflow):
    command = [*inside, "srun", "--ntasks=2", sys.executable, ROOT / "run.py", *SMALL.split()]
    subprocess.run(
        [*command, "parallel=data", "parallel.devices=2", "parallel.coordinator=127.0.0.1"],
        check=True,
        timeout=240,
    )
    (run,) = runs(mlflow)
    assert (run.data.tags["parallel.hosts"], run.data.tags["parallel.replicas_identical"]) == (
        "2",
        "true",
    )
    assert run.data.metrics["train/loss"] == pytest.approx(
        train(SMALL).metrics["train/loss"], abs=1e-5
    )
