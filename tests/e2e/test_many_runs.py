"""Living with many runs: tags, filters, `show`, `clean` and MLflow's logged models."""

import re
import shlex
import shutil
from pathlib import Path

import mlflow as mlflow_package
import numpy as np
import pytest
from playwright.sync_api import expect

from ropeway.pipelines.tracking import delivery
from ropeway.pipelines.tracking.client import connect
from ropeway.pipelines.tracking.journal import Journal
from tests.support.browser import new_page
from tests.support.driving import (
    TINY,
    ended,
    history,
    ropeway,
    runs,
    serving,
    start,
    train,
    wait_for,
)
from tests.support.own import WaitAt, callback, signal_at

pytestmark = pytest.mark.slow
SMALL = "model=mlp train.epochs=1"
NOTE = 'the "first", at ${cost}: 5 €'
PROGRAM = f"xla/{24 * '0'}/{24 * '1'}/program"
OUTDATED_PROGRAM = f"xla/jit_step-{64 * '0'}-cache"
CHECKPOINTED = f"{TINY} model=mlp train.steps=30 train.checkpoint_every=10"


@pytest.fixture(scope="module")
def _three_runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("three")
    for name, more in {
        "slow": f"optimizer.lr=1e-4 tracking.tags.team=vision tracking.note={shlex.quote(NOTE)}",
        "good": "optimizer.lr=0.05 model.hidden=[64,32] tracking.tags=[paper] "
        "tracking.system_metrics=true",
        "fair": "optimizer=sgd optimizer.lr=0.02",
    }.items():
        ropeway(f"{SMALL} tracking.run_name={name} {more}", cwd=folder)
    return folder


@pytest.fixture
def client(_three_runs):
    """Of a copy of the three runs in the working folder."""
    shutil.copytree(_three_runs, ".", dirs_exist_ok=True)
    return connect(f"sqlite:///{Path('mlflow.db').resolve()}")


def test_tags_the_note_and_system_metrics_are_mlflows(client):
    slow, good, _ = (run.data for run in runs(client))
    assert (slow.tags["team"], slow.tags["mlflow.note.content"]) == ("vision", NOTE)
    assert good.tags["paper"] == "true"
    assert 0 < good.metrics["system/system_memory_usage_percentage"] < 100
    assert not [name for name in slow.metrics if name.startswith("system/")]


def test_runs_are_filtered_and_sorted(client):
    def listed(arguments):
        return " ".join(re.findall(r"(?m)^\w{8} +(\w+) +FIN", ropeway(f"runs {arguments}").stdout))

    expected = {
        "": "fair good slow",
        "--sort test/accuracy": "good fair slow",
        "--sort test/loss --limit 2": "good fair",
        "--sort optimizer.lr --reverse": "good fair slow",
        "optimizer=momentum": "good slow",
        "optimizer.lr=1e-4": "slow",
        "model.hidden=[64,32]": "good",
        "tracking.tags.team=vision": "slow",
        "--filter 'optimizer.lr<0.03 AND status=finished' --filter name!=s*": "fair",
        "--filter tags.paper=true": "good",
        """--filter 'metrics.`test/accuracy` > 0.4 and params.optimizer = "sgd"'""": "fair",
    }
    assert {arguments: listed(arguments) for arguments in expected} == expected
    for arguments, words in {
        "--sort test/acuracy": "Did you mean test/accuracy?",
        "--filter 'seed > one'": "needs a number",
        "--filter 'seed = 0 or seed = 1'": "Cannot read the filter",
    }.items():
        assert words in ropeway(f"runs {arguments}", code=2).stderr


def test_show_gives_what_differs_and_a_command_that_repeats_even_a_lengthened_run(client):
    ropeway("resume good train.epochs=2")
    shown = ropeway("show good").stdout
    table = shown[shown.index("Setting") : shown.index("Score")]
    assert set(re.findall(r"(?m)^([a-z]\S+) +(\S+(?:, \S+)?) +(\S+) *$", table)) == {
        ("model", "mlp", "auto"),
        ("model.hidden", "[64, 32]", "[128]"),
        ("optimizer.lr", "0.05", "0.01"),
        ("train.epochs", "2", "20"),
        ("schedule.horizon", "40", "null"),
    }
    good = runs(client)[1].data
    assert re.search(f"accuracy +{good.metrics['test/accuracy']:.4f}", shown)
    assert re.search("reports .*curves.png", shown)
    ropeway(re.search(r"Repeat it .*?run\.py (.*)", shown)[1])
    assert runs(client)[-1].data.tags["weights.sha256"] == good.tags["weights.sha256"]
    assert NOTE in ropeway("show slow").stdout


def test_show_undoes_what_a_file_has_gained_since(mlflow):
    (file := Path("mine/experiment/a.yaml")).parent.mkdir(parents=True)
    file.write_text("# @package _global_\ndefaults: [override /model: mlp]\ntrain: {steps: 1}\n")
    ropeway(f"--config-dir mine experiment=a {TINY}")
    file.write_text(file.read_text() + "callbacks: {new: {_target_: a.B}}\nseed: 4\n")
    shown = ropeway("show latest --config-dir mine").stdout
    assert "seed=0 '~callbacks.new' --config-dir mine\n" in shown


def test_a_logged_model_has_its_runs_scores_and_dataset_and_predicts(client):
    run = runs(client)[1]
    (output,) = client.get_run(run.info.run_id).outputs.model_outputs
    model = client.get_logged_model(output.model_id)
    assert (model.name, model.source_run_id, model.status) == ("good", run.info.run_id, "READY")
    (score,) = [metric for metric in model.metrics if metric.key == "test/accuracy"]
    dataset = run.inputs.dataset_inputs[0].dataset
    assert (score.dataset_name, score.dataset_digest) == ("digits", dataset.digest)
    assert history(client, run, "test/accuracy") == [(score.step, score.value)]
    mlflow_package.set_tracking_uri(client.tracking_uri)
    try:
        served = mlflow_package.pyfunc.load_model(model.model_uri)
    finally:
        mlflow_package.set_tracking_uri(None)
    assert served.predict(np.full((2, 8, 8, 1), 9, "u1")).shape == (2, 10)


def test_delivering_a_model_twice_logs_it_once(mlflow):
    journal = train(f"{SMALL}").journal
    for _ in range(2):
        journal.pending_mark.touch()
        journal.write_receipt(offset=0)
        assert delivery.deliver(mlflow, journal) == []
        assert not journal.receipt().get("uploads")
    (run,) = runs(mlflow)
    (model,) = mlflow.search_logged_models([run.info.experiment_id])
    assert len(mlflow.get_run(run.info.run_id).outputs.model_outputs) == 1
    assert [metric.key for metric in model.metrics].count("test/loss") == 1


def test_the_browser_shows_the_logged_model_with_its_score_and_dataset(client):
    run = runs(client)[1]
    with serving() as (url, _), new_page() as page:
        models = f"{url}/#/experiments/{run.info.experiment_id}/models"
        page.goto(f"{models}?workflowType=machine_learning")
        page.get_by_role("link", name="good").first.click(timeout=90_000)
        row = page.get_by_role("row", name=re.compile("^test.accuracy"))
        expect(row).to_contain_text("digits", timeout=60_000)
        expect(row).to_contain_text(f"{run.data.metrics['test/accuracy']:.2f}"[:3])


def test_clean_deletes_only_when_told_and_only_what_nothing_needs(mlflow):
    def clean(arguments=""):
        return ropeway(f"clean {arguments}", env={"ROPEWAY_CACHE": "cache"}).stdout

    def checkpoints():
        listed = {
            x.info.run_name: mlflow.list_artifacts(x.info.run_id, "checkpoints")
            for x in runs(mlflow)
        }
        return {name: len(files) for name, files in listed.items()}

    def folders():
        records = (Journal(folder).first_record() for folder in Path("outputs").glob("2*"))
        return {record["name"] for record in records}

    for name in "plain", "registered", "deleted", "emptied":
        ropeway(f"{CHECKPOINTED} tracking.run_name={name}")
    ropeway(f"{CHECKPOINTED} tracking.run_name=stopped {signal_at(20, 15)}", code=143)
    ropeway(
        f"{CHECKPOINTED} tracking.run_name=elsewhere "
        "tracking.uri=http://127.0.0.1:1 tracking.wait=0.1"
    )
    _, registered, deleted, emptied, _ = (run.info for run in runs(mlflow))
    mlflow.create_registered_model("in-the-ui")
    mlflow.create_model_version("in-the-ui", f"{registered.artifact_uri}/model", registered.run_id)
    mlflow.delete_run(deleted.run_id)
    shutil.rmtree(Path(emptied.artifact_uri, "reports"))
    for name in PROGRAM, OUTDATED_PROGRAM, "images/mine.png", "datasets/mnist/file":
        (file := Path("cache", name)).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(bytes(5000))

    waiting = f"{CHECKPOINTED} tracking.run_name=running {callback(WaitAt, step=30)}"
    with ended(start(waiting)) as process:
        wait_for(lambda: Path("waiting").exists() and checkpoints().get("running") == 2)
        before = checkpoints(), folders()
        assert re.search(
            "(?s)Run folders: 1 can go.*Old checkpoints: 2 can.*Nothing was del", clean()
        )
        assert (checkpoints(), folders()) == before
        clean("--yes")
        assert checkpoints() == before[0] | {"plain": 1, "emptied": 1}
        assert (folders(), Path("cache", PROGRAM).exists()) == (before[1] - {"plain"}, True)
        Path("go").touch()
        process.communicate(timeout=120)
    assert "Freed 9.8 KiB" in clean("--yes --only caches")
    assert {x.name for x in Path("cache").rglob("*") if x.is_file()} == {"file", "mine.png"}
    assert "after step 30" in ropeway("resume plain train.steps=31").stdout


def test_a_run_still_resumes_after_clean_if_it_started_from_a_file_in_another_runs_folder(mlflow):
    (weights,) = train(CHECKPOINTED).journal.artifacts.glob("weights.safetensors")
    train(f"{CHECKPOINTED} model.pretrained={weights}")
    assert "1 named in a run's settings" in ropeway("clean --yes --only folders").stdout
    assert "after step 30" in ropeway("resume latest train.steps=31").stdout
