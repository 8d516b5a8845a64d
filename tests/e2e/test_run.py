"""One command, as a user types it, and what MLflow then holds."""

import os
import pty
import re
import shutil
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import requests
import yaml
from PIL import Image

from ropeway.pipelines.tracking.client import connect
from tests.support.driving import ROOT, TINY, ropeway, runs, serving, start, wait_for
from tests.support.own import signal_at


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A git repository with an uncommitted change, in which the default command has run."""
    folder = tmp_path_factory.mktemp("project")
    (option := folder / "conf/optimizer/momentum.yaml").parent.mkdir(parents=True)
    shutil.copy(ROOT / "conf/optimizer/momentum.yaml", option)
    for name in "unused.py", ".env":
        (folder / name).write_text("before = 1\n")
    commit = "git init -q && git add . && git -c user.name=a -c user.email=a@b commit -qm first"
    subprocess.run(commit, shell=True, cwd=folder, check=True)
    option.write_text(f"{option.read_text()}# after\n")
    for name in "unused.py", ".env":
        (folder / name).write_text("secret\n")
    output = ropeway(cwd=folder, as_user=True)
    client = connect(f"sqlite:///{folder / 'mlflow.db'}")
    (run,) = runs(client)
    return folder, output, client, run


def test_the_default_run_learns_digits(project):
    _, output, _, run = project
    assert run.info.status == "FINISHED"
    assert run.data.metrics["test/accuracy"] >= 0.96
    assert run.data.metrics["test/examples"] == round(0.2 * 1797)
    assert f"accuracy {run.data.metrics['test/accuracy']:.4f}" in output.stdout
    assert re.search(r"step \d+/\d+ +loss .* acc .* ms/step .* left", output.stdout)
    assert (output.stderr, "\x1b" in output.stdout) == ("", False)


def test_mlflow_holds_the_names_of_the_contract(project):
    run = project[3]
    assert run.data.params.items() >= {"optimizer.lr": "0.01", "model": "lenet5"}.items()
    assert run.data.metrics.keys() >= {
        *(f"{split}/{name}" for split in ("train", "val", "test") for name in ("loss", "accuracy")),
        "perf/examples_per_second",
        "perf/compile_seconds",
    }
    tags = run.data.tags
    assert [tags[k] for k in ("device.requested", "device.actual", "parallel.replicas")] == [
        "auto",
        "cpu",
        "1",
    ]
    assert len(tags["weights.sha256"]) == 64
    dataset = run.inputs.dataset_inputs[0].dataset
    assert (dataset.name, dataset.digest) == ("digits", tags["data.sha256"][:32])


def test_mlflow_holds_the_artifacts(project):
    folder, _, client, run = project
    files = Path(client.download_artifacts(run.info.run_id, "", "."))
    for name in "curves", "confusion", "mistakes":
        assert Image.open(files / f"reports/{name}.png").convert("L").getextrema()[0] < 100
    assert yaml.safe_load((files / "config/config.yaml").read_text())["train"]["batch_size"] == 32
    assert "| conv1 | Conv | 8×8×6 | 150 |" in (files / "reports/layers.md").read_text()
    assert "stablehlo.dot_general" in (files / "graph/stablehlo.txt").read_text()
    assert "jax==" in (files / "environment/packages.txt").read_text()
    diff = (files / "environment/git.diff").read_text()
    assert ("+# after" in diff, "secret" in diff) == (True, False)
    head = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=folder, text=True).strip()
    assert run.data.tags["mlflow.source.git.commit"] == head


def test_stored_weights_evaluate_to_the_same_score_from_another_folder(project):
    folder, _, client, trained = project
    store = f"tracking.uri=sqlite:///{folder / 'mlflow.db'}"
    output = ropeway(f"pipeline=evaluate from_run=latest parallel=data {store}")
    assert trained.info.run_name in output.stdout.splitlines()[0]
    evaluated = runs(client)[-1].data
    assert evaluated.metrics["test/accuracy"] == trained.data.metrics["test/accuracy"]
    assert evaluated.params["from_run"] == trained.info.run_id
    assert trained.info.run_id[:8] in ropeway(f"runs {store}").stdout


@pytest.mark.slow
def test_evaluation_uses_the_runs_own_model_and_preprocessing(mlflow):
    ropeway("model=mlp model.hidden=[7] dataset.image_size=5 dataset.split_seed=3 train.epochs=1")
    ropeway("pipeline=evaluate from_run=latest dataset=digits")
    trained, evaluated = (run.data for run in runs(mlflow))
    assert evaluated.metrics["test/loss"] == trained.metrics["test/loss"]
    assert evaluated.params["model"] == "mlp"
    refusal = ropeway("pipeline=evaluate from_run=latest dataset=synthetic", code=2).stderr
    assert "example shape is 32×32×1, and from_run was trained with 8×8×1" in refusal


@pytest.mark.slow
def test_the_ui_serves_the_store_on_loopback_only(project):
    folder, _, _, run = project
    with serving(f"tracking.uri=sqlite:///{folder / 'mlflow.db'}") as (url, family):
        query = {"run_uuid": run.info.run_id, "path": "reports/layers.md"}
        assert "conv1" in requests.get(f"{url}/get-artifact", query, timeout=60).text
        sockets = [s for p in family for s in p.net_connections() if s.status == psutil.CONN_LISTEN]
        assert {s.laddr.ip for s in sockets} == {"127.0.0.1"}


def test_a_fallback_is_announced_twice_and_tagged(mlflow):
    output = ropeway(
        f"{TINY} model=mlp train.steps=3 device=ascend device.fallback=cpu parallel=data"
    )
    assert output.stdout.count("NOT on ascend") == 2
    tags = runs(mlflow)[0].data.tags
    assert [tags[k] for k in ("device.requested", "device.actual", "parallel.replicas")] == [
        "ascend",
        "cpu",
        "2",
    ]


@pytest.mark.parametrize("arguments", ["train.epoch=1", "train.batch_size=9999", "rnus", "--nope"])
def test_a_mistake_gets_one_line_and_leaves_nothing(arguments, tmp_path):
    assert len(ropeway(arguments, code=2).stderr.splitlines()) == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "text"),
    [("--help", "auto, bert, gpt"), ("--cfg job", "lr: 0.01"), ("seed=x", "")],
)
def test_help_and_config_errors_import_nothing_heavy(arguments, text):
    output = ropeway(arguments, code=0 if text else 2, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert text in output.stdout
    assert "hydra" in output.stderr
    assert not re.search(r"\| +(jax|mlflow|numpy)$", output.stderr, re.MULTILINE)


def test_divergence_fails_the_run(mlflow):
    assert "NaN at step 2" in ropeway(f"{TINY} model=mlp optimizer.lr=1e30", code=1).stderr
    (run,) = runs(mlflow)
    assert (run.info.status, "step 2" in run.data.tags["error"]) == ("FAILED", True)


@pytest.mark.slow
@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_a_stopped_run_is_marked_killed(mlflow, number, code):
    ropeway(f"{TINY} model=mlp {signal_at(20, number)}", code=code)
    wait_for(lambda: [run.info.status for run in runs(mlflow)] == ["KILLED"])
    assert "train/loss" in runs(mlflow)[0].data.metrics


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar(mlflow):
    ours, theirs = pty.openpty()
    terminal = {"TERM": "xterm", "COLUMNS": "100"}
    with start(f"{TINY} model=mlp", env=terminal, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        screen = b""
        with suppress(OSError):
            while piece := os.read(ours, 4096):
                screen += piece
    assert process.returncode == 0
    assert re.search("epoch 20/20.*━.*ms/step", screen.decode())
