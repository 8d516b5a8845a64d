"""The headline command, and its ranks' lives and deaths."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from ropeway.devices.ascend import vendor
from tests.support.driving import (
    ROOT,
    TINY,
    free_port,
    is_gone,
    needs_mindspore,
    ropeway,
    runs,
    start,
    train,
    wait_for,
)

pytestmark = pytest.mark.slow
# MindSpore's threads spin while they wait, so ranks that share cores are quicker with one each.
REHEARSAL = f"{TINY} model=mlp device=mindspore_cpu parallel=data device.threads=1"


@pytest.fixture(autouse=True)
def _mindspore():
    needs_mindspore()


@pytest.mark.parametrize(
    ("shortened", "accuracy"),
    [("train.epochs=3 device.threads=1", 0.85), pytest.param("", 0.96, marks=pytest.mark.thorough)],
    ids=["short", "whole"],
)
def test_the_headline_command_rehearses_on_two_ranks(mlflow, shortened, accuracy):
    output = ropeway(f"device=ascend parallel=data {shortened}")
    assert (output.stdout.count("rehearsal on CPU"), output.stderr) == (2, "")
    (run,) = runs(mlflow)
    assert run.data.metrics["test/accuracy"] >= accuracy
    assert run.data.metrics["perf/collectives_per_step"] == 1
    assert run.data.metrics["perf/host_bytes_per_step"] == pytest.approx(32 * (64 + 4), abs=64)
    truth = {
        "device.requested": "ascend",
        "device.actual": "mindspore_cpu",
        "parallel.replicas": "2",
    }
    assert run.data.tags.items() >= (truth | {"parallel.replicas_identical": "true"}).items()
    assert run.data.tags["version.mindspore"].startswith("2.")
    module = Path(mlflow.download_artifacts(run.info.run_id, "graph/mindspore_step.py", "."))
    assert "# conv1" in module.read_text()

    ropeway("pipeline=evaluate from_run=latest device=cpu")
    assert runs(mlflow)[-1].data.metrics["test/loss"] == pytest.approx(
        run.data.metrics["test/loss"], abs=1e-5
    )


def test_a_regression_on_two_ranks_matches_the_cpu(mlflow):
    regression = "dataset=diabetes model=mlp train.epochs=2"
    ropeway(f"{regression} device=ascend parallel=data device.threads=1")
    (run,) = runs(mlflow)
    truth = {
        "device.actual": "mindspore_cpu",
        "parallel.replicas": "2",
        "parallel.replicas_identical": "true",
    }
    assert run.data.tags.items() >= truth.items()
    expected = train(f"{regression} device=cpu tracking.dir=reference").metrics
    for name in "train/loss", "val/rmse", "test/rmse", "test/mae", "test/r2", "test/examples":
        assert run.data.metrics[name] == pytest.approx(expected[name], rel=1e-4)


def training_ranks(process):
    """Once they train: rank 0, rank 1 and the scheduler."""
    wait_for(
        lambda: any(
            "train/loss" in file.read_text() for file in Path().glob("outputs/*/journal.jsonl")
        )
    )
    workers = [
        p for p in psutil.Process(process.pid).children() if "rank.py" in " ".join(p.cmdline())
    ]
    return sorted(workers, key=lambda p: p.environ().get("MS_NODE_ID", "scheduler"))


def test_a_rehearsal_avoids_the_slow_reference_convolution():
    """oneDNN chooses it only on a CPU with AVX-512."""
    arguments = f"{TINY} model=lenet5 dataset.shape=[32,32,1] device=mindspore_cpu"
    with start(f"{arguments} train.epochs=999999", env={"DNNL_VERBOSE": "1"}) as process:
        try:
            (rank,) = training_ranks(process)
            log = Path(f"/proc/{rank.pid}/fd/1").read_text()
        finally:
            process.kill()
    kernels = set(re.findall(r"exec,cpu,convolution,([^,]+)", log))
    assert kernels
    assert [kernel for kernel in kernels if "ref:" in kernel] == []


@pytest.mark.parametrize(
    ("victim", "number", "message"),
    [
        (1, signal.SIGSEGV, "Rank 1 was ended by SIGSEGV. Its log"),
        pytest.param(
            1,
            signal.SIGSTOP,
            "Rank 1 (hangs|did not answer within device.timeout=45)",
            marks=pytest.mark.thorough,
        ),
        (None, signal.SIGKILL, None),
    ],
)
def test_no_worker_outlives_a_failure(mlflow, victim, number, message):
    timeout = "device.timeout=45" * (number == signal.SIGSTOP)
    with start(f"{REHEARSAL} train.epochs=999999 {timeout}") as process:
        try:
            workers = training_ranks(process)
            assert len(workers) == 3
            assert {s.laddr.ip for p in workers for s in p.net_connections()} == {"127.0.0.1"}
            os.kill(process.pid if victim is None else workers[victim].pid, number)
            _, errors = process.communicate(timeout=90)
        finally:
            process.kill()
    wait_for(lambda: all(map(is_gone, workers)), seconds=10)
    if message:
        assert (process.returncode, runs(mlflow)[0].info.status) == (1, "FAILED")
        assert re.search(message, errors)


def test_a_schedulers_sigterm_to_every_process_still_saves_a_checkpoint(mlflow):
    with start(f"{REHEARSAL} train.epochs=999999") as process:
        try:
            training_ranks(process)
            main = psutil.Process(process.pid)
            for each in [*main.children(), main]:
                each.terminate()
            assert process.wait(90) == 143
        finally:
            process.kill()
    (run,) = runs(mlflow)
    assert run.info.status == "KILLED"
    assert mlflow.list_artifacts(run.info.run_id, "checkpoints")


WITH_EVALUATION = "dataset.test_size=33 dataset.val_fraction=0.2 train.steps=12"


def assert_one_run_like_one_devices(mlflow):
    (run,) = runs(mlflow)
    expected = train(f"{TINY} model=mlp {WITH_EVALUATION} tracking.dir=reference").metrics
    for name in "train/loss", "val/loss", "test/loss", "test/examples":
        assert run.data.metrics[name] == pytest.approx(expected[name], abs=1e-4)
    assert run.data.tags["parallel.replicas_identical"] == "true"
    return run


def test_a_launchers_processes_are_one_rank_each_and_make_one_run(mlflow):
    job = {"RANK_SIZE": "2", "JOB_ID": "job7", "MS_SCHED_PORT": str(free_port())}
    with start(f"{REHEARSAL} {WITH_EVALUATION}", env=job | {"RANK_ID": "1"}) as second:
        try:
            ropeway(f"{REHEARSAL} {WITH_EVALUATION}", env=job | {"RANK_ID": "0"})
            assert (second.communicate(timeout=60), second.returncode) == (("", ""), 0)
        finally:
            second.kill()
    assert assert_one_run_like_one_devices(mlflow).data.tags["job.id"] == "job7"


@pytest.mark.thorough
def test_hosts_with_different_operators_refuse_to_train_together():
    Path("lacking.py").write_text(
        "from ropeway.devices.ascend import lowerings, target\n"
        "del lowerings.PORTABLE['relu_grad']\n"
        "mindspore_cpu = target.mindspore_cpu\n"
    )
    job = {"RANK_SIZE": "2", "JOB_ID": "job8", "MS_SCHED_PORT": str(free_port())}
    lacking = f"{REHEARSAL} device._target_=lacking.mindspore_cpu"
    with start(lacking, env=job | {"RANK_ID": "1"}) as second:
        try:
            errors = ropeway(REHEARSAL, code=2, env=job | {"RANK_ID": "0"}).stderr
            assert ("do not use the same operators" in errors, second.wait(60)) == (True, 2)
        finally:
            second.kill()


@pytest.mark.thorough
def test_the_vendors_launcher_can_start_the_ranks(mlflow):
    msrun = Path(vendor.find_python(None)[0]).with_name("msrun")
    options = "--worker_num=2 --local_worker_num=2 --master_addr=127.0.0.1 "
    options += f"--master_port={free_port()} --join=True"
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"  # msrun starts `python`
    command = [ROOT / "run.py", *f"{REHEARSAL} {WITH_EVALUATION}".split()]
    subprocess.run(
        [msrun, *options.split(), *command],
        check=True,
        timeout=300,
        env=os.environ | {"MS_WORKER_IP": "127.0.0.1", "PATH": path},
    )
    assert_one_run_like_one_devices(mlflow)


@pytest.mark.thorough
def test_two_jobs_share_a_server(mlflow):
    with start(f"{REHEARSAL} train.steps=200 seed=1") as other:
        try:
            ropeway(f"{REHEARSAL} train.steps=200")
            assert other.wait(120) == 0
        finally:
            other.kill()
    assert [run.info.status for run in runs(mlflow)] == ["FINISHED"] * 2


def test_devices_lists_every_back_end_with_a_reason_or_its_versions():
    shown = ropeway("devices").stdout
    lines = {line.split()[0]: line for line in shown.splitlines()}
    assert "not usable: this machine has no Ascend NPU" in lines["ascend"]
    assert "pip install" in lines["gpu"]
    assert " usable: " in lines["mindspore_cpu"]
    assert re.search(r"versions: .*mindspore 2\.", shown)
