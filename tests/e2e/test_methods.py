"""The examples of contrastive learning, distillation and a GAN."""

import re
import shutil
import signal
from pathlib import Path

import pytest

from tests.support.driving import ROOT, blocks, ropeway, runs
from tests.support.matching import assert_matches
from tests.support.own import signal_at
from tests.support.own_methods import CONTRASTIVE, GAN

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("experiment", [CONTRASTIVE, GAN], ids=["contrastive", "gan"])
@pytest.mark.parametrize(
    "placement",
    [
        "parallel=fsdp parallel.devices=2",
        "parallel=data parallel.devices=4",
        "device=mindspore_cpu device.threads=1 parallel.devices=2",
    ],
)
def test_it_matches_one_device(experiment, placement):
    assert_matches(experiment, placement, 10, 1e-5)


@pytest.mark.parametrize("name", ["contrastive", "distillation", "gan"])
def test_it_learns_and_resumes_exactly(name, mlflow):
    shutil.copytree(ROOT / "examples" / name, ".", dirs_exist_ok=True)
    (block,) = (x for x in blocks(ROOT / "docs/own-task.md", "bash") if f"examples/{name}" in x)
    *before, command = re.findall(r"(?m)^ropeway (.*)", block)
    for arguments in before:
        ropeway(f"{arguments} train.epochs=5 tracking.experiment=teachers")
    command += " train.steps=120 train.validate_every=60 train.log_every=10"
    ropeway(command)
    ropeway(f"{command} {signal_at(50, signal.SIGINT)}", code=130)
    ropeway("resume latest")
    unbroken, resumed = (run.data for run in runs(mlflow))
    assert resumed.tags["weights.sha256"] == unbroken.tags["weights.sha256"]
    if name == "gan":
        assert unbroken.tags["weights.step"] == "120"
        assert len(list(Path("outputs").rglob("samples/000120.png"))) == 2
    else:
        assert unbroken.metrics["test/matched" if name == "contrastive" else "test/accuracy"] > 0.7


def test_a_loss_does_not_rank_the_settings_that_change_it(mlflow):
    shutil.copytree(ROOT / "examples/contrastive", ".", dirs_exist_ok=True)
    sweep = "-m experiment=contrastive task.temperature=0.1,1 train.steps=5"
    assert "cannot rank them" in " ".join(ropeway(f"{sweep} train.monitor=loss").stdout.split())
    parent = runs(mlflow)[0]
    assert parent.data.tags["sweep.best"] == ""
    assert "No row is the best" in ropeway(f"compare {parent.info.run_id}").stdout
    assert "best" in ropeway(f"compare {parent.info.run_id} --metric test/matched").stdout.split()
    assert "cannot rank" not in " ".join(ropeway(sweep).stdout.split())
