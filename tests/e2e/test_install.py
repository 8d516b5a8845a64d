"""Ropeway from a wheel and from a git URL, away from the checkout, and run as users run it."""

import platform
import re
import shutil
import subprocess
import sys

import pytest

from tests.support.driving import ROOT, TINY, blocks, needs, ropeway, runs, users_environment
from tests.support.manual import prepared, readers_home, steps

pytestmark = pytest.mark.slow


PIP = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target"]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A clean copy of the checkout."""
    litter = shutil.ignore_patterns(".*", "*.egg-info", "build", "outputs", "mlruns", "__pycache__")
    return shutil.copytree(ROOT, tmp_path_factory.mktemp("copy") / "source", True, litter)


@pytest.fixture(scope="module")
def installed(source):
    """A folder with the wheel's files, which was built from an sdist."""
    work, build = source.parent, [sys.executable, "-m", "build", "--no-isolation"]
    subprocess.run([*build, "-o", work, source], check=True, cwd=work)
    subprocess.run([*PIP, work / "site", *work.glob("*.whl")], check=True)
    return work / "site"


@pytest.fixture(scope="module")
def installed_from_git(source):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for words in "init", "add --all -- . :!*.egg-info", "commit -m all":
        subprocess.run([*git, *words.split()], check=True, cwd=source)
    subprocess.run([*PIP, source.parent / "from-git", f"git+{source.as_uri()}"], check=True)
    return source.parent / "from-git"


def test_a_git_url_installs_the_files_of_the_wheel(installed, installed_from_git):
    def files(site):
        found = (x for x in (site / "ropeway").rglob("*.*") if "__pycache__" not in x.parts)
        return {x.relative_to(site): x.read_bytes() for x in found}

    assert files(installed_from_git) == files(installed)


@pytest.mark.thorough
@pytest.mark.parametrize("installation", ["installed", "installed_from_git"])
def test_the_readmes_five_jobs_run(installation, request, mlflow):
    site = request.getfixturevalue(installation)
    own = users_environment() | readers_home() | {"PYTHONPATH": str(site)}
    for job in steps(ROOT / "README.md", "bash")[0].commands:
        subprocess.run([site / "bin/ropeway", *prepared(job).split()], env=own, check=True)
    assert [("test/loss" in x.data.metrics, x.info.status) for x in runs(mlflow)] == [
        (True, "FINISHED")
    ] * 5


def test_the_wheel_has_one_import_name(installed):
    assert {path.name.split("-")[0] for path in installed.iterdir()} == {"ropeway", "bin"}


def test_the_example_project_runs_from_the_wheel(installed, mlflow, tmp_path):
    shutil.copytree(ROOT / "examples/own_project", tmp_path, dirs_exist_ok=True)
    with (tmp_path / "models/__init__.py").open("a") as file:
        file.write(f"import ropeway; assert ropeway.__file__.startswith({str(installed)!r})")
    for line in re.findall("^ropeway (.*)", (tmp_path / "README.md").read_text(), re.MULTILINE):
        command = [installed / "bin/ropeway", *line.split()]
        subprocess.run(
            command, env=users_environment() | {"PYTHONPATH": str(installed)}, check=True
        )
    on_cpu, on_openvino, sizes = (run.data for run in runs(mlflow))
    for data, device in (on_cpu, "cpu"), (on_openvino, "openvino"):
        assert (data.tags["device.actual"], "good_enough_at" in data.tags) == (device, True)
        assert data.metrics["test/accuracy"] > 0.9
        assert data.metrics["test/confidence"] > 0.7
    assert sizes.metrics["sizes/test"] == 120


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the native kernels are for x86")
def test_the_wheel_compiles_its_native_kernels(installed, mlflow):
    needs(shutil.which("g++"), "g++")
    command = [installed / "bin/ropeway", *f"{TINY} model=resnet_block train.steps=1".split()]
    own = {"PYTHONPATH": str(installed), "ROPEWAY_CACHE": "empty"}
    subprocess.run(command, env=users_environment() | own, check=True)
    assert runs(mlflow)[0].data.tags["device.kernels"].startswith("oneDNN")


def test_a_new_project_debugs_trains_sweeps_and_predicts_from_the_wheel(installed, tmp_path):
    def run(*command):
        own = users_environment() | {"PYTHONPATH": str(installed)}
        return subprocess.run(
            command, env=own, check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    run(command := installed / "bin/ropeway", "init")
    assert "outputs/" in (tmp_path / ".gitignore").read_text()
    for line in re.findall("(?m)^ropeway ([^#\n]*)", (tmp_path / "README.md").read_text()):
        shown = run(command, *line.split())
    assert float(re.search(r"(?m)^accuracy +(\S+)", shown)[1]) > 0.95
    (code,) = blocks(tmp_path / "README.md", "python")
    assert re.search(r"0 +blue .*\n1 +green", run(sys.executable, "-c", code))


def test_init_overwrites_nothing(tmp_path):
    (mine := tmp_path / "new/my_model.py").parent.mkdir()
    mine.write_text("mine")
    assert "Kept       new/my_model.py" in ropeway("init new").stdout
    assert (mine.read_text(), (tmp_path / "new/my_data.py").exists()) == ("mine", True)
    assert "Cannot write" in ropeway("init new/my_model.py", code=2).stderr
