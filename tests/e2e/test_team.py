"""A store that several people share, on real servers."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
import requests
from playwright.sync_api import expect

from ropeway.pipelines.tracking.client import connect
from ropeway.pipelines.tracking.ui import route
from tests.support.browser import link_in, new_page
from tests.support.driving import (
    ROOT,
    TINY,
    ended,
    free_port,
    listening,
    needs,
    ropeway,
    runs,
    start,
    wait_for,
)
from tests.support.forking import warm_starts
from tests.support.own import WaitAt, callback

pytestmark = pytest.mark.slow
SMALL = f"{TINY} model=mlp dataset.val_fraction=0.25 train.steps=20 train.log_every=5"
PASSWORD = "a-long-enough-password"


@contextmanager
def server(*arguments, python=sys.executable, **variables):
    """`mlflow server` on the working folder's `server.db`. Yields its URL."""
    command = [python, "-m", "mlflow", "server", "--host", "127.0.0.1", "--workers", "1"]
    command += ["--backend-store-uri", "sqlite:///server.db", "--port", str(port := free_port())]
    command += [argument.replace("5000", str(port)) for argument in arguments]
    variables |= {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with warm_starts():
        process = subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.DEVNULL)
    with listening(process, port) as (url, _):
        yield url


def test_edit_is_enough_to_train_and_read_to_look(mlflow, monkeypatch):
    from mlflow.server.auth.client import AuthServiceClient

    if not hasattr(AuthServiceClient, "grant_user_permission"):
        pytest.skip("this MLflow hashes the password at every request, for minutes in all")

    def login(name):
        return {"MLFLOW_TRACKING_USERNAME": name, "MLFLOW_TRACKING_PASSWORD": PASSWORD}

    shutil.copy("mlflow.db", "server.db")
    secrets = {"MLFLOW_AUTH_ADMIN_PASSWORD": PASSWORD, "MLFLOW_FLASK_SERVER_SECRET_KEY": "test"}
    settings = "[mlflow]\ndefault_permission = READ\ndatabase_uri = sqlite:///users.db\n"
    Path("auth.ini").write_text(f"{settings}admin_username = admin\nauth_cache_ttl_seconds = 600")
    with server("--app-name", "basic-auth", MLFLOW_AUTH_CONFIG_PATH="auth.ini", **secrets) as url:
        for name, value in login("admin").items():
            monkeypatch.setenv(name, value)
        client, users = connect(url), AuthServiceClient(url)
        experiment = client.create_experiment("ropeway")
        for name in "editor", "reader":
            users.create_user(name, PASSWORD)
        users.grant_user_permission("editor", "experiment", experiment, "EDIT")

        def run_as(name, command, code=0):
            return ropeway(
                f"{command} tracking.uri={url} tracking.dir={name}", code, env=login(name)
            )

        sweep = f"-m {SMALL} train.checkpoint_every=4 seed=0,1 sweep.workers=1"
        assert run_as("editor", sweep).stderr == ""
        assert run_as("editor", "resume best train.steps=30").stderr == ""
        assert {run.info.status for run in runs(client)} == {"FINISHED"}

        dead = {"ropeway.id": "x", "host": "node7", "ropeway.heartbeat": "0"}
        client.create_run(experiment, tags=dead, run_name="anothers-dead-run")
        assert "anothers-dead-run" in run_as("reader", "runs").stdout
        assert run_as("reader", "compare").stderr == ""
        loading = "pipeline=evaluate from_run=best pipeline.split=val tracking.experiment=readers"
        assert "tracking.experiment=readers" in run_as("reader", loading, code=2).stderr
        trial = runs(client)[1].info.run_id
        assert run_as("reader", loading.replace("best", trial)).stderr == ""
        assert "your permissions" in run_as("reader", f"resume {trial} train.steps=40", 2).stderr
        assert "your login" in run_as("stranger", sweep, code=2).stderr


def test_two_unix_users_share_a_store_and_its_folders():
    needs(os.geteuid() == 0 and shutil.which("setpriv"), "root and setpriv, to be two users")

    def being(user):
        ids = [f"--reuid={user}", "--regid=4000", "--clear-groups"]
        # They may read anything, as Python and this project may lie in root's own folders.
        reading = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
        own = {"HOME": f"{folder}/{user}", "ROPEWAY_CACHE": f"{folder}/{user}", "USER": str(user)}
        return {"prefix": ["setpriv", *ids, *reading], "env": own, "cwd": folder, "umask": 0o022}

    with tempfile.TemporaryDirectory() as folder:
        os.chown(folder, -1, 4000)
        Path(folder).chmod(0o2775)
        held = (
            f"{SMALL} train.checkpoint_every=5 tracking.run_name=first {callback(WaitAt, step=15)}"
        )
        with ended(start(held, fresh=True, **being(4001))) as first:
            wait_for(lambda: Path(folder, "waiting").exists() or first.poll() is not None)
            wait_for(lambda: list(Path(folder).glob("mlruns/**/step_*10.zip")))
            assert "still running" in ropeway("resume first", 2, fresh=True, **being(4002)).stderr
            first.kill()
            first.communicate()
        wait_for(lambda: not list(Path(folder).glob("outputs/.pending/*")))
        result = ropeway("resume first ~callbacks.test", fresh=True, **being(4002))
        assert ("after step 10" in result.stdout, "Not every record" in result.stderr) == (
            True,
            False,
        )
        (run,) = runs(connect(f"sqlite:///{folder}/mlflow.db"))
        assert run.info.status == "FINISHED"
        assert len(list(Path(folder).glob("mlruns/**/step_*.zip"))) == 3


@pytest.mark.thorough
def test_an_mlflow_2_server_works():
    needs((python := ROOT / ".venv-mlflow2/bin/python").exists(), "MLflow 2: run `make install`")
    with server(python=python, PATH=f"{python.parent}:{os.environ['PATH']}") as url:
        assert requests.get(f"{url}/version").text.startswith("2.")
        release = f"-m pipeline=release {SMALL} pipeline.threshold=0 dataset.test_size=16 "
        release += f"seed=0,1 tracking.uri={url}"
        assert ropeway(f"{release} train.checkpoint_every=4").stderr == ""
        again = ropeway(f"{release} train.checkpoint_every=4").stdout
        assert "Nothing is new" in again
        with new_page() as page:
            page.goto(url + link_in(again))
            for column in "params.`seed`", "metrics.`best/val/accuracy`":
                cells = page.locator(f'.ag-cell[col-id="{column}"]')
                expect(cells).to_have_text([re.compile(r"\d")] * 2, timeout=60_000)
        assert connect(url).get_model_version_by_alias("ropeway", "candidate")
        assert any("logged_model.error" in run.data.tags for run in runs(connect(url)))
        ropeway(f"{SMALL} tracking.uri={url}")
        assert ropeway(f"resume latest train.steps=25 tracking.uri={url}").stderr == ""
        ropeway(f"compare tracking.uri={url}")


def test_the_manuals_server_needs_a_login_and_shows_runs_under_its_host_name(mlflow):
    manual = (ROOT / "docs/scaling.md").read_text().replace("\\\n", "")
    words = shlex.split(re.search(r"(?m)^mlflow server (.*)", manual)[1])
    options = dict(zip(words[::2], words[1::2], strict=True))
    del options["--host"], options["--artifacts-destination"]
    mlflow.create_run(experiment := mlflow.create_experiment("ropeway"), run_name="a-teams-run")
    shutil.copy("mlflow.db", "server.db")
    Path("auth.ini").write_text(re.search(r"(?s)```ini\n(.*?)```", manual)[1])
    exported = re.search(r"(?m)^export (MLFLOW_AUTH.*)", manual)[1]
    variables = dict(re.findall(r"(\w+)=(\S+)", exported))
    login = {"username": "admin", "password": "ADMIN_PASSWORD"}
    with (
        server(*sum(options.items(), ()), **variables) as url,
        new_page(http_credentials=login) as page,
    ):
        listing = f"{url}/api/2.0/mlflow/experiments/get?experiment_id={experiment}"
        assert requests.get(listing).status_code == 401
        page.goto(f"{url.replace('127.0.0.1', 'store.example')}/{route(experiment)}")
        expect(page.get_by_role("link", name="a-teams-run")).to_be_visible(timeout=90_000)


def test_options_in_the_uri_and_another_registry_are_honoured(mlflow, tmp_path):
    shutil.copy("mlflow.db", "registry.db")
    store = "tracking.uri=sqlite+pysqlite:///mlflow.db?timeout=30"
    registry = {"MLFLOW_REGISTRY_URI": f"sqlite:///{tmp_path / 'registry.db'}"}
    ropeway(f"{SMALL} {store}")
    ropeway(f"pipeline=register from_run=latest {store}", env=registry)
    assert (len(runs(mlflow)), mlflow.search_model_versions()) == (2, [])
    assert len(connect(registry["MLFLOW_REGISTRY_URI"]).search_model_versions()) == 1
    assert sorted(file.name for file in tmp_path.glob("*.db*")) == ["mlflow.db", "registry.db"]


PLUGIN = """
def store(store_uri, artifact_uri):
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore
    return SqlAlchemyStore("sqlite:///mlflow.db", "mlruns")
"""


def test_a_plugins_scheme_works_once_the_plugin_is_installed(mlflow, tmp_path):
    command = f"{SMALL} tracking.uri=cloud://workspace"
    assert "install the plugin" in ropeway(command, code=2).stderr
    (info := Path("site-packages/cloud-1.0.dist-info")).mkdir(parents=True)
    (info / "METADATA").write_text("Name: cloud\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[mlflow.tracking_store]\ncloud = cloud:store\n")
    (info.parent / "cloud.py").write_text(PLUGIN)
    ropeway(command, fresh=True, env={"PYTHONPATH": f"{ROOT}:{tmp_path / info.parent}"})
    assert [run.info.status for run in runs(mlflow)] == ["FINISHED"]
