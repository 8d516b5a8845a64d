"""A user's own pipeline of stages."""

from pathlib import Path

import pytest

from tests.driving import TINY, ropeway, runs, states

pytestmark = pytest.mark.slow
OWN = """
from pathlib import Path
import numpy as np

class Prepare:
    outputs, plan = {"arrays": "data.npz"}, {}

    def run(self, run):
        labels = np.arange(90) % 2
        with run.artifact("data.npz") as file:
            np.savez(file, x=np.random.RandomState(0).normal(labels, 0.2, (3, 90)).T, y=labels)
        return {}

class Flaky:
    plan = {}

    def __init__(self, model: Path):
        self.model = model

    def run(self, run):
        assert (self.model / "MLmodel").exists() and Path("mended").exists()
        return {}
"""
PIPELINE = """
stages:
  last: {_target_: own.Flaky, inputs: {model: fit.model}}
  prepare: {_target_: own.Prepare}
  fit:
    use: train
    inputs: {dataset.path: prepare.arrays}
    overrides: {dataset: npz, model: mlp, device: openvino, train.epochs: 2}
"""


@pytest.fixture(autouse=True)
def _project(tmp_path):
    (tmp_path / "conf/pipeline").mkdir(parents=True)
    (tmp_path / "conf/pipeline/mine.yaml").write_text(PIPELINE)
    (tmp_path / "own.py").write_text(OWN)


def ran(client, stage):
    own = [run for run in runs(client) if run.data.tags.get("stage.name") == stage]
    return [run for run in own if "stage.reused" not in run.data.tags]


def test_trials_share_their_common_stages_and_a_failed_one_goes_on(mlflow):
    failed = ropeway("-m pipeline=mine seed=0,1 device.threads=1", code=1)
    assert failed.stderr.count("In the stage last: AssertionError") == 2
    assert [len(ran(mlflow, stage)) for stage in ("prepare", "fit", "last")] == [1, 2, 2]
    assert {run.data.tags["device.actual"] for run in ran(mlflow, "fit")} == {"openvino"}

    Path("mended").touch()
    output = ropeway("pipeline=mine seed=1 device.threads=1").stdout
    assert states(output) == {"prepare": "reused", "fit": "reused", "last": "ran"}
    assert sorted(run.info.status for run in ran(mlflow, "last")) == ["FAILED", "FINISHED"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            "pipeline=mine pipeline.stages.last.inputs.model=fit.modle",
            "no output of fit. Did you mean model?",
        ),
        (f"pipeline=release {TINY} device=ascend", "accepts no fallback"),
    ],
)
def test_a_mistake_is_refused_before_anything_runs(arguments, message):
    assert message in ropeway(arguments, code=2).stderr
    assert not Path("outputs").exists()
