"""What every test shares: a clean environment, eight CPU devices and a folder of its own."""

import gc
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from ropeway.conf.scheduler import JOB_VARIABLES
from ropeway.pipelines.tracking.client import QUIET, connect

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure():
    for name in (*JOB_VARIABLES, "MLFLOW_TRACKING_URI", "ROPEWAY_DEVICE", "SLURM_RESTART_COUNT"):
        os.environ.pop(name, None)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each command compiles all the source
    os.environ.update(QUIET, TF_CPP_MIN_LOG_LEVEL="3", ORT_DISABLE_TELEMETRY="1")
    # Compiled steps are shared between tests, and kept out of the user's own cache.
    os.environ["ROPEWAY_CACHE"] = str(Path(tempfile.gettempdir()) / f"ropeway-tests-{os.getuid()}")
    gc.set_threshold(100_000)  # importing and tracing make millions of lasting objects

    from ropeway.devices.runtime import start_jax

    start_jax(accelerators=False, cpu_devices=8, threads=None)


def pytest_collection_finish():
    """Spares every later garbage collection the walk through all that was imported."""
    gc.freeze()


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def _empty_store(tmp_path_factory):
    file = tmp_path_factory.mktemp("store") / "mlflow.db"
    connect(f"sqlite:///{file}")
    return file


@pytest.fixture
def mlflow(_empty_store, tmp_path):
    """A client of the working folder's store. Copying a store saves its migrations."""
    shutil.copy(_empty_store, tmp_path / "mlflow.db")
    return connect(f"sqlite:///{tmp_path / 'mlflow.db'}")
