"""Stopping a run in every way, and going on with it."""

import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.support.driving import (
    ROOT,
    TINY,
    history,
    needs_mindspore,
    ropeway,
    runs,
    start,
    train,
    wait_for,
    write_idx,
)
from tests.support.forking import warm_starts
from tests.support.matching import largest_difference
from tests.support.own import PLAIN, FullDiskAt, WaitAt, callback, signal_at

pytestmark = pytest.mark.slow
SMALL = (
    f"{TINY} model=mlp dataset.val_fraction=0.2 schedule=cosine train.steps=50 train.log_every=4"
)


def assert_as_unbroken(mlflow, overrides):
    (run,) = runs(mlflow)
    ropeway(f"{overrides} tracking.experiment=unbroken")
    (unbroken,) = runs(mlflow, "unbroken")
    assert (run.info.status, "error" in run.data.tags) == ("FINISHED", False)
    assert run.data.tags["weights.sha256"] == unbroken.data.tags["weights.sha256"]
    for name in "train/loss", "train/lr", "val/loss":
        assert history(mlflow, run, name) == history(mlflow, unbroken, name)


def test_kill_9_at_random_moments_loses_nothing():
    command = [sys.executable, ROOT / "benchmarks/faults.py", "training", "--kills", "3"]
    with warm_starts():
        report = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert (report.returncode, "3 kills" in report.stdout) == (0, True), (
        report.stdout + report.stderr
    )


def test_ctrl_c_saves_and_prints_the_command_that_resumes_from_anywhere(mlflow, tmp_path_factory):
    stopped = ropeway(f"{SMALL} {signal_at(16, signal.SIGINT)}", code=130)
    assert runs(mlflow)[0].info.status == "KILLED"
    assert re.search(r"Step 1[678] is saved", stopped.stderr)
    command = re.search(r"run\.py (resume \w+)", stopped.stderr)[1]

    refusal = ropeway(f"{command} optimizer.lr=0.5", code=2).stderr
    assert "another experiment: optimizer.lr was 0.01 and is 0.5" in refusal
    shutil.rmtree("outputs")  # as on another machine, only the store is left
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    (elsewhere / "signalled").touch()
    ropeway(f"{command} tracking.uri=sqlite:///{Path('mlflow.db').resolve()}", cwd=elsewhere)
    assert_as_unbroken(mlflow, SMALL)
    assert "has finished" in ropeway(command, code=2).stderr


def test_a_live_run_is_left_alone_and_a_second_ctrl_c_stops_at_once(mlflow):
    with start(f"{SMALL} {callback(WaitAt, step=8)}") as process:
        try:
            wait_for(Path("waiting").exists)
            assert "is still running" in ropeway("resume latest", code=2).stderr
            process.send_signal(signal.SIGINT)
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(1)
            process.send_signal(signal.SIGINT)
            assert process.wait(10) == -signal.SIGINT
        finally:
            process.kill()
    assert "KILLED" in ropeway("runs").stdout


def test_a_requeued_slurm_job_goes_on_past_a_damaged_checkpoint(mlflow):
    command = f"{SMALL} train.checkpoint_every=7 {signal_at(32, signal.SIGTERM)}"
    ropeway(command, code=143, env={"SLURM_JOB_ID": "41"})
    *older, newest = sorted(Path("mlruns").rglob("step_*.zip"))
    assert [file.stem[-2:] for file in older] == ["21", "28"]
    newest.write_bytes(newest.read_bytes()[:-100])
    requeued = {"SLURM_JOB_ID": "41", "SLURM_RESTART_COUNT": "1"}
    output = ropeway(command, env=requeued)
    assert ("is damaged" in output.stderr, "after step 28" in output.stdout) == (True, True)
    assert "before Slurm requeued it" in ropeway(command, env=requeued).stdout
    assert_as_unbroken(mlflow, SMALL)


@pytest.mark.parametrize(
    ("first", "then", "places"),
    [
        (
            "parallel=data parallel.devices=4",
            "parallel=single",
            "cpu ×4 from step 0; cpu ×1 from step 10",
        ),
        pytest.param(
            "device=cpu",
            "device=mindspore_cpu",
            "cpu ×1 from step 0; mindspore_cpu ×1 from step 10",
            marks=pytest.mark.thorough,
        ),
    ],
)
def test_a_run_goes_on_elsewhere(mlflow, first, then, places):
    if "mindspore" in then:
        needs_mindspore()
    experiment = (
        f"{TINY} {PLAIN} schedule=cosine train.steps=20 train.log_every=1 train.checkpoint_every=10"
    )
    ropeway(f"{experiment} {first} {signal_at(10, signal.SIGTERM)}", code=143)
    ropeway(f"resume latest {then}")
    (run,), unbroken = runs(mlflow), train(f"{experiment} {first} tracking.dir=unbroken")
    assert (run.data.tags["device.history"], run.data.tags["resume.1.overrides"]) == (places, then)
    assert dict(history(mlflow, run, "train/loss")) == pytest.approx(
        unbroken.history["train/loss"], abs=1e-4
    )
    weights = load_file(mlflow.download_artifacts(run.info.run_id, "weights.safetensors", "."))
    assert largest_difference(weights, unbroken.weights) < 1e-4


def test_training_for_longer_keeps_the_schedules_horizon(mlflow):
    overrides = f"{SMALL} schedule.final=0.5"
    ropeway(f"{overrides} train.steps=24")
    ropeway("resume latest train.steps=36")
    assert dict(history(mlflow, runs(mlflow)[0], "train/lr"))[36] == pytest.approx(0.005)
    assert_as_unbroken(mlflow, f"{overrides} train.steps=36 schedule.horizon=24")


@pytest.mark.thorough
def test_a_full_disk_is_a_clear_error_and_leaves_earlier_checkpoints(mlflow):
    overrides = f"{SMALL} model.hidden=[999] train.checkpoint_every=5"
    failure = ropeway(f"{overrides} {callback(FullDiskAt, step=15)}", code=1).stderr
    assert re.search("Cannot write to .*Earlier checkpoints are whole", failure)
    assert re.search("after step (5|10)\n", ropeway("resume latest ~callbacks.test").stdout)


def test_one_changed_image_is_named_by_reproduce_and_refused_by_resume(mlflow):
    images, labels = np.random.default_rng(0).integers(0, 256, (99, 6, 6)), np.arange(99) % 3
    write_idx(Path("data"), images, labels)
    ropeway(
        "model=mlp dataset=idx dataset.path=data dataset.test_fraction=0 dataset.val_fraction=0 "
        "tracking.run_name=first"
    )
    # In a new interpreter, whose sets have another order.
    assert re.search("Verdict +identical", ropeway("reproduce first", fresh=True).stdout)
    original, repeat = runs(mlflow)
    assert (
        repeat.data.tags.items()
        >= {"reproduces": original.info.run_id, "reproduce.verdict": "identical"}.items()
    )
    moved = ropeway("reproduce first device=openvino").stdout
    assert re.search(
        "Verdict +within tolerance.*device.actual was cpu and is openvino", moved, re.DOTALL
    )

    images[50] = 0
    write_idx(Path("data"), images, labels)
    output = ropeway("reproduce first", code=1)
    assert re.search(
        "Verdict +different.*Data +train inputs changed\nCode +same", output.stdout, re.DOTALL
    )
    assert "What changed: data." in output.stderr
    assert "its train inputs differ" in ropeway("resume first train.epochs=30", code=2).stderr


def test_a_killed_sharded_run_goes_on_with_the_same_bits_or_in_any_other_mode(mlflow):
    sharded = f"{SMALL} optimizer=adam train.checkpoint_every=8 parallel=fsdp parallel.devices=8"
    ropeway(f"{sharded} {signal_at(20, signal.SIGKILL)}", code=-signal.SIGKILL)
    assert "after step" in ropeway("resume latest").stdout
    assert_as_unbroken(mlflow, sharded)

    moved = "tracking.experiment=moved"
    ropeway(f"{sharded} {moved} train.steps=10 schedule.horizon=50")
    for steps, mode in (20, "single"), (30, "data"), (50, "fsdp parallel.devices=4"):
        ropeway(f"resume latest {moved} train.steps={steps} parallel={mode}")
    ours, unbroken = (runs(mlflow, name)[0] for name in ("moved", "unbroken"))
    assert ours.data.metrics["val/loss"] == pytest.approx(unbroken.data.metrics["val/loss"], 1e-5)
