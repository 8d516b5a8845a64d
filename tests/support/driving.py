"""Ways for tests to drive Ropeway: in this process, and through the command line."""

import functools
import os
import random
import re
import shlex
import shutil
import socket
import struct
import subprocess
import sys
import time
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
import requests
from safetensors.numpy import load_file

from ropeway.conf.advice import Adviser
from ropeway.conf.composer import Composer
from ropeway.devices import choose
from ropeway.errors import UserError
from ropeway.pipelines.scheduling import runner
from ropeway.pipelines.stages.loading import assemble
from ropeway.pipelines.system.cache import Cache
from ropeway.pipelines.tracking.journal import Journal
from ropeway.pipelines.tracking.run import RunSpec
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.trained.pretrained import download
from tests.support.forking import warm_starts

ROOT = Path(__file__).parents[2]
# No test split and no validation: for tests of training alone.
TINY = "dataset=synthetic dataset.shape=[8,8,1] dataset.train_size=128 dataset.test_size=0 "
TINY += "dataset.val_fraction=0"

composer = functools.cache(Composer)


def job(overrides=""):
    if "mindspore_cpu" in overrides:
        needs_mindspore()
    composer().adviser = Adviser()  # since a test may have rewritten its data
    return composer().job(shlex.split(overrides))


def needs_mindspore():
    needs((ROOT / ".venv-mindspore/bin/python").exists(), "MindSpore: run `make mindspore`")


def needs_hub():
    try:
        download("timm/resnet18.a1_in1k", accept=len)
    except UserError as error:
        needs(False, f"the Hugging Face hub: {error}")


@contextmanager
def opened(overrides=""):
    """The target that the overrides choose."""
    with choose.opened(job(overrides)) as (choice, _):
        yield choice.target


@contextmanager
def stage(overrides=""):
    """The pipeline's stage, checked and ready, with no run."""
    with choose.opened(composed := job(overrides)) as devices:
        yield runner.build_stage(composed, *devices)


def assembly_of(overrides):
    """The experiment's objects, with any pretrained weights and without a device."""
    config = job(overrides).config
    return assemble(config.experiment, Store(config.tracking), Cache())


@dataclass
class Recorded:
    """What a run wrote to its journal."""

    journal: Journal

    @property
    def tags(self):
        return self.journal.tags()

    @property
    def history(self):
        return dict(self.journal.history())

    @property
    def metrics(self):
        return {name: points[max(points)] for name, points in self.history.items()}

    @property
    def weights(self):
        return load_file(self.journal.artifacts / "weights.safetensors")


def train(overrides=""):
    """A run in this process. Its journal is not delivered to MLflow. It also takes a `Job`."""
    composed = job(overrides) if isinstance(overrides, str) else overrides
    journal = Journal.new(composed.config.tracking.dir)
    runner.run_job(composed, RunSpec(journal, "test"))
    return Recorded(journal)


def users_environment():
    """The environment without what tests/conftest.py sets to make XLA and oneDNN quick."""
    return {k: x for k, x in os.environ.items() if k not in ("XLA_FLAGS", "ONEDNN_MAX_CPU_ISA")}


def start(arguments="", env=None, prefix=(), fresh=False, as_user=False, **options):
    """Starts `python run.py ARGUMENTS`: as a fork with the libraries loaded, unless `fresh`.

    Forks share one hash seed, and cannot show what a command imports or in which order. With
    `as_user`, the command is fresh, and also compiles with all of XLA's optimisations.
    """
    usual = users_environment() if as_user else dict(os.environ)
    with nullcontext() if fresh or as_user else warm_starts():
        return subprocess.Popen(
            [*prefix, sys.executable, str(ROOT / "run.py"), *shlex.split(arguments)],
            env=usual | {"PYTHONPATH": str(ROOT)} | (env or {}),
            **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options,
        )


def ropeway(arguments="", code=0, **options):
    """Runs `python run.py ARGUMENTS`, and checks its exit code."""
    with start(arguments, **options) as process:
        try:
            out, err = process.communicate(timeout=600)
        finally:
            process.kill()
    assert process.returncode == code, out + err
    assert "Traceback" not in err, err
    return subprocess.CompletedProcess(process.args, code, out, err)


def blocks(page, language):
    """The code blocks of a page of the manual."""
    return re.findall(rf"```(?:{language})\n(.*?)```", page.read_text(), re.DOTALL)


def commands(page, language):
    return [x for block in blocks(page, language) for x in re.findall(r"run\.py ([^#\n]*)", block)]


def run_beside_the_export(code, folder):
    """Runs Python code of the manual in a copy of what `pipeline=export` logged under a folder."""
    (file,) = (folder / "mlruns").rglob("model.onnx")
    shutil.copytree(file.parent, ".", dirs_exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path.cwd())
        try:
            exec(code, names := {})
        finally:
            for module in [name for name in sys.modules if name.startswith("model_inputs")]:
                del sys.modules[module]
    return names


@contextmanager
def model_server(model, tracking_uri):
    """`mlflow models serve`, where Ropeway cannot be imported. Yields a function that asks it."""
    Path("blocked").mkdir()
    Path("blocked/ropeway.py").write_text("raise ImportError('Ropeway is not installed here')")
    port = free_port()
    command = [sys.executable, "-m", "mlflow", "models", "serve", "-m", model]
    command += ["--env-manager", "local", "--host", "127.0.0.1", "--port", str(port)]
    environment = os.environ | {
        "MLFLOW_TRACKING_URI": tracking_uri,
        "PYTHONPATH": str(Path("blocked").resolve()),
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    with listening(subprocess.Popen(command, env=environment), port) as (url, _):
        yield lambda **body: requests.post(f"{url}/invocations", json=body, timeout=60).json()


def runs(client, experiment="ropeway"):
    """Oldest first."""
    found = client.get_experiment_by_name(experiment)
    return client.search_runs([found.experiment_id])[::-1] if found else []


def needs(present, what):
    """Skips for a user who lacks something, and fails in CI, which installs everything."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return value


def free_port(count=1):
    """The first of so many in a row. Below those that the system hands out to clients."""
    while True:
        first = random.SystemRandom().randrange(23_000, 32_000)
        with suppress(OSError):
            for port in range(first, first + count):
                socket.create_server(("127.0.0.1", port)).close()
            return first


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextmanager
def serving(arguments=""):
    """`python run.py ui` on a port of its own. Yields its URL and its processes."""
    words = shlex.split(arguments)
    port = int(words[words.index("--port") + 1]) if "--port" in words else free_port()
    with listening(start(f"ui --port {port} {arguments}", stdout=None, stderr=None), port) as found:
        yield found


@contextmanager
def listening(server, port):
    """A web server's process, once it answers. Yields its URL and its processes."""
    url = f"http://127.0.0.1:{port}"

    def answers():
        assert server.poll() is None, "the server ended"
        try:
            return requests.get(f"{url}/health", timeout=5).ok
        except requests.RequestException:
            return False

    with ended(server):
        wait_for(answers)
        yield url, family_of(server)


def family_of(process):
    with suppress(psutil.NoSuchProcess):
        return [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    return []


@contextmanager
def ended(process):
    """Kills it at the end of the block, with all that it has started."""
    with process:
        try:
            yield process
        finally:
            family = family_of(process) if process.poll() is None else []
            for member in family:
                with suppress(psutil.NoSuchProcess):
                    member.kill()


def states(output):
    """Each stage's, from a pipeline's last table."""
    table = output[re.search(r"(?m)^Stage +State", output).end() :]
    return dict(re.findall(r"(?m)^(\w+) +(ran|reused|given|FAILED|not run|would run) ", table))


def history(client, run, name):
    """Every point, so that a step that was logged twice shows."""
    return sorted(
        (point.step, point.value) for point in client.get_metric_history(run.info.run_id, name)
    )


def write_idx(folder, images, labels):
    folder.mkdir(exist_ok=True)
    for name, array in ("images-idx3", images), ("labels-idx1", labels):
        header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
        (folder / f"train-{name}-ubyte").write_bytes(header + array.astype("u1").tobytes())
