"""A user's own pipeline of stages."""

from pathlib import Path

import pytest

from tests.support.driving import TINY, ropeway, runs, states

pytestmark = pytest.mark.slow
OWN = """
from pathlib import Path
import numpy as np
from ropeway import RunFailed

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
        assert (self.model / "MLmodel").exists()
        if not Path("mended").exists():
            raise RunFailed("Not yet.")
        return {}

class OnDevice:
    plan = {}

    def __init__(self, target):
        pass

    def run(self, run):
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
  score: {use: evaluate, inputs: {from_run: fit.weights}, overrides: {device: openvino}}
"""


@pytest.fixture(autouse=True)
def _project(tmp_path):
    (tmp_path / "conf/pipeline").mkdir(parents=True)
    (tmp_path / "conf/pipeline/mine.yaml").write_text(PIPELINE)
    (tmp_path / "own.py").write_text(OWN)


def ran(client, stage):
    own = [run for run in runs(client) if run.data.tags.get("stage.name") == stage]
    return [run for run in own if "stage.reused" not in run.data.tags]


def test_a_failed_pipeline_goes_on_and_trials_share_their_common_stages(mlflow):
    failed = ropeway("pipeline=mine seed=5 device.threads=1", code=1)
    assert "In the stage last: Not yet." in failed.stderr
    expected = {"prepare": "ran", "fit": "ran", "last": "FAILED", "score": "ran"}
    assert states(failed.stdout) == expected

    Path("mended").touch()
    assert "Best " in ropeway("-m pipeline=mine seed=5,6 device.threads=1").stdout
    assert [len(ran(mlflow, x)) for x in ("prepare", "fit", "last", "score")] == [1, 2, 2, 2]
    assert {run.data.tags["device.actual"] for run in ran(mlflow, "fit")} == {"openvino"}
    tested = [
        sorted(run.data.metrics["test/loss"] for run in ran(mlflow, x)) for x in ("fit", "score")
    ]
    assert tested[0] == tested[1]


def test_an_own_stage_is_not_tagged_with_a_precision_that_its_device_lacks(mlflow):
    Path("conf/pipeline/bare.yaml").write_text("stages: {only: {_target_: own.OnDevice}}")
    ropeway("pipeline=bare device=openvino train.precision=bf16")
    assert [run.data.tags["device.precision"] for run in runs(mlflow)] == ["fp32"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            "pipeline=mine pipeline.stages.last.inputs.model=fit.modle",
            "not an output of fit. Did you mean model?",
        ),
        (f"pipeline=release {TINY} device=ascend", "accepts no fallback"),
        (
            f"pipeline=release {TINY} pipeline.metric=acuracy",
            "gate: pipeline.metric=acuracy is not",
        ),
    ],
)
def test_a_mistake_is_refused_before_anything_runs(arguments, message):
    assert message in ropeway(arguments, code=2).stderr
    assert not Path("outputs").exists()
