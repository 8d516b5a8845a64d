"""What every test shares: a clean environment, eight CPU devices and a folder of its own."""

import gc
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from hypothesis import settings

from ropeway.conf.scheduler import JOB_VARIABLES
from ropeway.pipelines.tracking.client import QUIET, connect

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Most tests take a few steps, so compiling costs more than running. These flags make it about five
# times as quick, and change only rounding. To compile as users do, set XLA_FLAGS, even to nothing.
QUICK_COMPILING = (
    "--xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false "
    "--xla_cpu_parallel_codegen_split_count=1"
)
# Started first, longest first, so that no core idles at the end while the other runs a long file.
LONG_FILES = ("e2e/test_docs.py", "e2e/test_ascend.py", "e2e/test_sweep.py", "e2e/test_resume.py")
USERS_VARIABLES = (
    "MLFLOW_TRACKING_URI",
    "MLFLOW_EXPERIMENT_NAME",
    "HYDRA_FULL_ERROR",
    "ROPEWAY_DEVICE",
    "SLURM_RESTART_COUNT",
)
IN_MEMORY = Path("/dev/shm")  # for the tests' folders, where waiting for the disk costs nothing
# Larger files go when their test has passed, or failed. They would fill the memory.
KEPT_IF_PASSED, KEPT_IF_FAILED = 2**16, 2**24
LARGE_RANK = 600 * 2**20  # a rank that a large model has grown to this size is not kept
KEPT_RANKS = 3  # sets of idle MindSpore processes, which take up to ten seconds to start


def _xla_knows(flags):
    """XLA aborts its process on a flag that its version lacks, so another process tries them."""
    command = [sys.executable, "-c", "import jax; jax.devices()"]
    environment = os.environ | {"XLA_FLAGS": flags, "JAX_PLATFORMS": "cpu"}
    return subprocess.run(command, env=environment, capture_output=True).returncode == 0


def _is_controller(config):
    return not hasattr(config, "workerinput")


def _has_room_in_memory():
    if not IN_MEMORY.is_dir():
        return False
    may_execute = not os.statvfs(IN_MEMORY).f_flag & os.ST_NOEXEC
    room = min(shutil.disk_usage(IN_MEMORY).free, psutil.virtual_memory().available / 2)
    return may_execute and room > 8 * 2**30


def pytest_configure(config):
    """Sets the environment that the tests and their commands share, and starts JAX."""
    if _has_room_in_memory():
        os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", str(IN_MEMORY))
    for name in (*JOB_VARIABLES, *USERS_VARIABLES):
        os.environ.pop(name, None)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each command compiles all the source
    os.environ.update(QUIET, TF_CPP_MIN_LOG_LEVEL="3", ORT_DISABLE_TELEMETRY="1")
    # Compiled steps are shared between tests, and kept out of the user's own cache.
    os.environ["ROPEWAY_CACHE"] = str(Path(tempfile.gettempdir()) / f"ropeway-tests-{os.getuid()}")
    if "XLA_FLAGS" not in os.environ:
        os.environ.setdefault("ONEDNN_MAX_CPU_ISA", "AVX2")  # the same kernels on every machine
        os.environ["XLA_FLAGS"] = QUICK_COMPILING if _xla_knows(QUICK_COMPILING) else ""
    gc.set_threshold(100_000)  # importing and tracing make millions of lasting objects

    from ropeway.devices.runtime import start_jax

    start_jax(accelerators=False, cpu_devices=8, threads=None)


def pytest_sessionfinish(session, exitstatus):
    """Gives the memory back, unless a failed test's folder is worth a look."""
    config = session.config
    if exitstatus == 0 and _is_controller(config) and not config.option.basetemp:
        folder = config._tmp_path_factory.getbasetemp()
        if folder.is_relative_to(IN_MEMORY):
            shutil.rmtree(folder, ignore_errors=True)


def pytest_collection_modifyitems(items):
    """Puts the long files first, then the others that have slow tests, then the rest."""
    with_slow_tests = {item.path for item in items if item.get_closest_marker("slow")}
    places = {Path(__file__).parent / name: place for place, name in enumerate(LONG_FILES)}
    items.sort(key=lambda x: (places.get(x.path, len(places)), x.path not in with_slow_tests))


def pytest_collection_finish():
    """Spares every later garbage collection the walk through all that was imported."""
    gc.freeze()


def _is_large(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).memory_info().rss > LARGE_RANK
    return False


@pytest.fixture(autouse=True, scope="session")
def _warm_ranks():
    """Keeps idle MindSpore ranks for the usual settings, where Ropeway keeps only the last."""
    from ropeway.devices.ascend import ranks

    acquire, kept = ranks.acquire, []

    def from_all_that_are_kept(settings):
        kept.extend(ranks._idle)
        ranks._idle[:] = [each for each in kept if each.settings == settings][:1]
        kept[:] = [each for each in kept if each not in ranks._idle]
        for each in [x for x in kept if x not in kept[-KEPT_RANKS:] or _is_large(x.pids[0])]:
            kept.remove(each)
            each.close()
        return acquire(settings)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ranks, "acquire", from_all_that_are_kept)
        yield


@pytest.fixture(autouse=True)
def _no_telemetry():
    yield
    assert "openvino_telemetry" not in sys.modules


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    failures = request.session.testsfailed
    yield
    largest = KEPT_IF_PASSED if request.session.testsfailed == failures else KEPT_IF_FAILED
    if not tmp_path.is_relative_to(IN_MEMORY):
        return
    for folder, _, names in os.walk(tmp_path):
        for file in (Path(folder, name) for name in names):
            with suppress(OSError):
                if file.stat().st_size > largest:
                    file.unlink()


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
