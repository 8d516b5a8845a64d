"""No secret reaches the store or a run's folder, and the runs can still be used."""

import json
import signal
import subprocess
import zipfile
from pathlib import Path

import pytest

from tests.support.driving import TINY, ropeway, runs
from tests.support.own import signal_at

pytestmark = pytest.mark.slow
MODEL = """
from flax import nnx
import parts.scale

class Net(nnx.Module):
    def __init__(self, input_shape, num_classes, rngs, login, url, api_key, mode):
        assert [login, url[-6:], api_key] == [f"{x}-" + "XQ7".lower() for x in ("l1", "u2", "k3")]
        self.head = nnx.Linear(64, num_classes, rngs=rngs)

    def __call__(self, x):
        return parts.scale.SCALE * self.head(x.reshape(len(x), -1))

class Failing:
    def __init__(self, login, run):
        self.login = login

    def __call__(self, event):
        raise ConnectionError(f"{self.login} is refused")
"""
OPTION = """
_target_: mine.Net
login: ${oc.env:DB_PASS}
url: https://host/file?sig=u2-xq7
mode: ${oc.env:MODE}
"""
COMMAND = f"{TINY} model=mine +model.api_key=k3-xq7 train.steps=4 train.log_every=1"
TYPED = {"ROPEWAY_SECRET_MODEL_URL": "u2-xq7", "ROPEWAY_SECRET_MODEL_API_KEY": "k3-xq7"}


@pytest.fixture(autouse=True)
def _project(monkeypatch):
    """A repository with uncommitted changes to files that the runs use, and to one other."""
    files = {
        "mine.py": MODEL,
        "parts/scale.py": "SCALE = 1\nPASSWORD = 'p4-xq7'\n",
        "conf/model/mine.yaml": OPTION,
        "deploy.py": "connect('unused-xq7')",
    }
    for name in files:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()
    commit = "git init -q && git add . && git -c user.name=a -c user.email=a@b commit -qm first"
    subprocess.run(commit, shell=True, check=True)
    for name, text in files.items():
        Path(name).write_text(text)
    monkeypatch.setenv("DB_PASS", "l1-xq7")
    monkeypatch.setenv("MODE", "a")


def leaks():
    files = [x for top in ("mlruns", "outputs") for x in Path(top).rglob("*") if x.is_file()]
    contents = {file: file.read_bytes() for file in (*files, Path("mlflow.db"))}
    for file in (x for x in files if x.suffix == ".zip"):
        contents[file] = b"".join(copy_in(file).values())
    return [file for file, content in contents.items() if b"-xq7" in content]


def copy_in(file):
    with zipfile.ZipFile(file) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def test_a_run_keeps_its_source_without_secrets_and_resumes_once_they_are_given(mlflow):
    ropeway(f"{COMMAND} {signal_at(2, signal.SIGTERM)}", code=128 + signal.SIGTERM)
    assert leaks() == []
    (run,) = runs(mlflow)
    folder, resume = Path(run.info.artifact_uri), "resume latest"
    assert run.data.params["model.login"] == "${oc.env:DB_PASS}"
    diff = (folder / "environment/git.diff").read_text()
    assert ("+SCALE = 1" in diff, "+_target_: mine.Net" in diff) == (True, True)

    assert "`export ROPEWAY_SECRET_MODEL_URL=...`" in ropeway(resume, code=2).stderr
    assert "read MODE from the environment" in ropeway(resume, 2, env=TYPED | {"MODE": "b"}).stderr
    Path("mine.py").write_text(f"{MODEL}# edited")
    ropeway(resume, env=TYPED)
    copy = copy_in(folder / "environment/code.zip")
    assert {name: x for name, x in copy.items() if not name.endswith("tests/support/own.py")} == {
        "mine.py": MODEL.encode(),
        "parts/scale.py": b"SCALE = 1\nPASSWORD = 'REDACTED'\n",
    }
    assert copy_in(folder / "resume_1/environment/code.zip")["mine.py"].endswith(b"# edited")

    ropeway("pipeline=evaluate from_run=latest pipeline.split=train", env=TYPED)
    assert "identical" in ropeway(f"reproduce {run.info.run_id}", env=TYPED).stdout
    assert leaks() == []


def test_a_sweep_of_pipelines_stores_no_secret_and_without_git_diff_no_source(mlflow):
    Path("conf/pipeline").mkdir()
    stages = {
        "train": {"use": "train", "overrides": {"model": {"mode": "${oc.env:DB_PASS}"}}},
        "score": {"use": "evaluate", "split": "train", "inputs": {"from_run": "train.weights"}},
    }
    Path("conf/pipeline/two.yaml").write_text(json.dumps({"stages": stages}))
    ropeway(f"-m {COMMAND} pipeline=two +vars.api_key=a-xq7,b-xq7 tracking.git_diff=false")
    assert [*Path().rglob("code.zip"), *Path().rglob("git.diff")] == []

    failing = "+callbacks.c={_target_:mine.Failing,login:${oc.env:WHO}}"
    output = ropeway(f"-m {COMMAND} seed=range(1) {failing}", code=1, env={"WHO": "who5-xq7"})
    assert "${oc.env:WHO} is refused" in runs(mlflow)[-1].data.tags["error"]
    assert (leaks(), "-xq7" in output.stdout + output.stderr) == ([], False)


def test_no_hash_in_the_store_can_be_recomputed_from_a_guess_of_a_secret(mlflow):
    sweep = f"-m {COMMAND} seed=range(1)"
    ropeway(sweep)
    assert "Nothing is new" in ropeway(sweep).stdout
    ropeway(f"{sweep} tracking.dir=stranger")  # who knows every setting, and lacks only the key
    for tag in "identity.settings", "sweep.key":
        assert len({x.data.tags[tag] for x in runs(mlflow) if tag in x.data.tags}) == 2
