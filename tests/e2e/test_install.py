"""Ropeway as a built wheel, away from the checkout."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.driving import ROOT, runs

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A folder with the wheel's files, which was built from an sdist of a clean copy."""
    work = tmp_path_factory.mktemp("wheel")
    litter = shutil.ignore_patterns(".*", "*.egg-info", "build", "outputs", "mlruns", "__pycache__")
    shutil.copytree(ROOT, work / "source", symlinks=True, ignore=litter)
    python = [sys.executable, "-m"]
    subprocess.run(
        [*python, "build", "--no-isolation", "-o", work, work / "source"], check=True, cwd=work
    )
    (wheel,) = work.glob("*.whl")
    subprocess.run([*python, "pip", "install", "--no-deps", "-t", work / "site", wheel], check=True)
    return work / "site"


def test_the_wheel_has_one_import_name(installed):
    assert {path.name.split("-")[0] for path in installed.iterdir()} == {"ropeway", "bin"}


def test_the_installed_command_trains_beside_a_users_own_models_folder(installed, mlflow, tmp_path):
    (tmp_path / "models").mkdir()
    (tmp_path / "models/__init__.py").write_text(
        "import ropeway\n"
        f"assert ropeway.__file__.startswith({str(installed)!r})\n"
        "def zero(labels, probabilities): return 0.0\n"
    )
    command = [installed / "bin/ropeway", "model=mlp", "+metrics.zero._target_=models.zero"]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(installed)}, check=True)
    (run,) = runs(mlflow)
    assert run.data.metrics["test/accuracy"] > 0.9
    assert run.data.metrics["test/zero"] == 0
