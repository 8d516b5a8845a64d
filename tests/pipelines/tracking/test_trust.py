"""What the settings of someone else's run may name."""

import sys
from pathlib import Path

import pytest

from ropeway.errors import UserError
from ropeway.pipelines.tracking.trust import require_harmless
from tests.support.driving import composer, job

TRAIN = "ropeway.pipelines.stages.train.Train"


@pytest.fixture(autouse=True)
def _project(monkeypatch, tmp_path):
    """A module of the project's, and others that arrived with a store, which mark their import."""
    Path("net_of_mine.py").write_text("import os\nfrom os import system\ndef build(): pass")
    for folder in "mlruns/1/artifacts", "unpacked", "outputs/run":
        Path(folder).mkdir(parents=True)
        Path(folder, "code.py").write_text("open('imported', 'w')\ndef build(): pass")
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("net_of_mine", None)
    assert not Path("imported").exists()


def check(settings, overrides=""):
    tracking = job(f"tracking.uri=sqlite:///unpacked/mlflow.db {overrides}").config.tracking
    require_harmless(settings, "the run", tracking)


@pytest.mark.parametrize(
    "target",
    [
        "net_of_mine.build",
        "optax.lion",
        "optax.contrib.muon",
        "jax.nn.gelu",
        "jax.nn.relu",
        "flax.nnx.Linear",
        "sklearn.metrics.f1_score",
        "absent_module.build",
    ],
)
def test_the_projects_own_functions_and_the_documented_libraries_are_allowed(target):
    check({"model": {"_target_": "net_of_mine.build", "part": [{"_target_": target}]}})


def test_every_shipped_option_of_a_training_run_is_allowed():
    for group in "dataset", "model", "task", "optimizer", "schedule", "device":
        for option in composer().groups[group]:
            section = composer().setting(group, [f"{group}={option}"])
            check({group: {"_target_": section["_target_"]}})
    check({"pipeline": {"stages": {"train": {"_target_": TRAIN}}}})


@pytest.mark.parametrize(
    "target",
    [
        "os.system",
        "builtins.eval",
        "subprocess.run",
        "this.s",  # whose import alone does something
        "numpy.load",
        "net_of_mine.system",
        "net_of_mine.os.system",
        "net_of_mine.__builtins__.get",
        "optax._src.base.jax.numpy.load",
        "flax.nnx.transforms.autodiff.jax.numpy.load",
        "ropeway.pipelines.system.files.write_whole",
        "ropeway.devices.ascend.target.mindspore_cpu",  # which starts the program that it is given
        "mlruns.1.artifacts.code.build",
        "unpacked.code.build",
        "outputs.run.code.build",
    ],
)
def test_any_other_function_is_refused_wherever_it_stands_unless_trusted(target):
    settings = {"metrics": {"mine": {"_target_": "optax.l2_loss", "x": [{"_target_": target}]}}}
    with pytest.raises(UserError, match="tracking.trust=code"):  # noqa: RUF043
        check(settings)
    check(settings, "tracking.trust=code")
    assert "this" not in sys.modules


@pytest.mark.parametrize(
    "settings",
    [
        {"device": {"_target_": "ropeway.devices.ascend.target.ascend", "python": "./theirs"}},
        {"pipeline": {"stages": {"x": {"_target_": "ropeway.pipelines.stages.predict.Predict"}}}},
        {"pipeline": {"stages": {"x": {"use": "train", "overrides": {"device.python": "x"}}}}},
        {"pipeline": {"stages": {"x.y": {"use": "predict"}}}},
    ],
)
def test_no_other_setting_can_start_a_program_or_another_job(settings):
    with pytest.raises(UserError, match="was not started from this project's folder"):
        check(settings)
