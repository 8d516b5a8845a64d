"""Sweeps, from the command line to MLflow's pages."""

import csv
import json
import re
import signal
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.version import Version
from playwright.sync_api import expect

from ropeway.pipelines.tracking.client import connect
from ropeway.pipelines.tracking.ui import route
from tests.support import own_tasks
from tests.support.browser import link_in, new_page
from tests.support.driving import (
    ROOT,
    TINY,
    history,
    ropeway,
    runs,
    serving,
    start,
    wait_for,
)
from tests.support.own import CrashAtSeed, callback, signal_at
from tests.support.own_tasks import using

pytestmark = pytest.mark.slow
SMALL = f"{TINY} model=mlp dataset.val_fraction=0.25 train.steps=30 "
SMALL += "train.log_every=5 train.monitor=loss"
GRID = f"-m {SMALL} optimizer.lr=0.001,0.003,0.01,0.03 seed=0,1,2 sweep.workers=2"


def children(client):
    return [run for run in runs(client) if "mlflow.parentRunId" in run.data.tags]


def kill_after(finished, arguments, folder):
    def count():
        return sum(
            '"FINISHED"' in file.read_text() for file in folder.glob("outputs/*/journal.jsonl")
        )

    with start(arguments, cwd=folder) as process:
        try:
            wait_for(lambda: count() >= finished or process.poll() is not None, seconds=300)
        finally:
            process.kill()
        process.communicate()  # which ends once the workers are gone too
    assert process.returncode == -signal.SIGKILL
    return count()


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    """A grid that was killed half-way and started again."""
    folder = tmp_path_factory.mktemp("sweep")
    done_before = kill_after(6, GRID, folder)
    output = ropeway(GRID, cwd=folder).stdout
    return folder, connect(f"sqlite:///{folder / 'mlflow.db'}"), done_before, output


def test_a_killed_sweep_ends_with_each_trial_trained_once(swept):
    folder, client, done_before, output = swept
    parent, *trials = runs(client)
    assert [run.info.status for run in (parent, *trials)] == ["FINISHED"] * 13
    assert {run.data.tags["mlflow.parentRunId"] for run in trials} == {parent.info.run_id}
    assert len({run.info.run_name[:-5] for run in trials}) == 12
    assert (output.count("(done before)"), output.count(": running (")) == (
        done_before,
        12 - done_before,
    )
    for run in trials:
        assert [step for step, _ in history(client, run, "train/loss")] == [5, 10, 15, 20, 25, 30]
    assert sum(run.data.metrics["perf/compile_seconds"] > 0 for run in trials) <= 4  # once a worker
    reports = {x.path for x in client.list_artifacts(parent.info.run_id, "reports")}
    assert reports == {"reports/curves.png", "reports/settings.png", "reports/leaderboard.csv"}

    journals = set(folder.glob("outputs/2*"))
    # In new interpreters, since a trial's identity must not depend on the hash seed.
    again = ropeway(GRID.replace("workers=2", "workers=1"), cwd=folder, fresh=True)
    assert "Nothing is new" in again.stdout
    assert set(folder.glob("outputs/2*")) == journals


def test_the_best_trials_command_gives_its_weights_when_run_alone(swept, mlflow):
    _, client, _, output = swept
    fastest = [run for run in children(client) if run.data.params["optimizer.lr"] == "0.03"]
    best = min(fastest, key=lambda run: run.data.metrics["best/val/loss"]).data
    command = re.search(r"Repeat it .*run\.py (.*)", output)[1]
    ropeway(command)
    assert runs(mlflow)[0].data.tags["weights.sha256"] == best.tags["weights.sha256"]


@contextmanager
def browsing(folder):
    """Yields a browser's page, and the URL of the UI on a folder's store."""
    with serving(f"tracking.uri=sqlite:///{folder / 'mlflow.db'}") as (url, _), new_page() as page:
        yield page, url


def test_its_link_shows_its_trials_by_the_swept_settings_and_the_monitored_metric(mlflow, tmp_path):
    sweep = f"-m {SMALL.replace('model=mlp', '')} train.steps=2 sweep.workers=1 model=mlp,lenet5"
    ropeway(f"{sweep} optimizer.lr=0.001,0.2")  # one half is reused, and the other is left out
    link = link_in(ropeway(f"{sweep} optimizer.lr=0.001,0.03").stdout)
    assert link_in(ropeway("compare").stdout) == link
    trials = [run.data for run in children(mlflow) if run.data.params["optimizer.lr"] != "0.2"]
    trials.sort(key=lambda trial: trial.metrics["best/val/loss"])
    assert (len(trials), len(children(mlflow))) == (4, 6)

    def column(name):
        cells = page.locator(f'.ag-cell[col-id="{name}"]')
        expect(cells).to_have_count(4, timeout=60_000)
        from_the_top = sorted(cells.all(), key=lambda cell: cell.bounding_box()["y"])
        return [cell.inner_text() for cell in from_the_top]

    with browsing(tmp_path) as (page, url):
        page.goto(url + link)
        for key in "model", "optimizer.lr":
            assert column(f"params.`{key}`") == [trial.params[key] for trial in trials]
        scores = [trial.metrics["best/val/loss"] for trial in trials]
        assert list(map(float, column("metrics.`best/val/loss`"))) == pytest.approx(
            scores, abs=1e-3
        )
        page.locator('label:has(input[value="CHART"])').click()
        axes = page.locator(".parcoords .label")
        expect(axes).to_have_text(["model", "optimizer.lr", "best/val/loss"], timeout=60_000)


def test_compare_groups_the_seeds_and_its_link_opens_mlflows_page(swept, tmp_path):
    folder, client, _, _ = swept
    ropeway(f"compare --output {tmp_path}", cwd=folder)
    rows = json.loads((tmp_path / "comparison.json").read_text())["rows"]
    scores = [
        r.data.metrics["best/val/loss"]
        for r in children(client)
        if r.data.params["optimizer.lr"] == "0.03"
    ]
    assert (rows[0]["settings"], rows[0]["mean"]) == (
        {"optimizer.lr": "0.03"},
        pytest.approx(sum(scores) / 3),
    )
    assert [row["seeds"] for row in csv.DictReader((tmp_path / "comparison.csv").open())] == [
        "3"
    ] * 4

    # With a metric of the user's choice, the link is not to the sweep's own view.
    output = ropeway("compare --metric best/val/loss", cwd=folder).stdout
    with browsing(folder) as (page, url):
        page.goto(url + link_in(output))
        expect(page.get_by_text("Comparing 12 Runs")).to_be_visible(timeout=90_000)
        expect(page.get_by_role("row", name=re.compile("^optimizer.lr"))).to_contain_text("0.003")
        # The metrics are a virtual grid, which holds only the first runs' columns: the best row's.
        page.get_by_text("Visualizations", exact=True).first.click()
        page.get_by_role("switch").first.click()
        expect(page.get_by_text("best/val/loss", exact=True)).to_be_attached(timeout=60_000)
        cells = "\n".join(page.locator(".ReactVirtualized__Grid").all_inner_texts())
        numbers = [float(x) for x in re.findall(r"\d+\.\d+", cells)]
        for score in scores:
            assert min(abs(number - score) for number in numbers) < 1e-3

        sweep = client.get_run(children(client)[0].data.tags["mlflow.parentRunId"]).info
        page.goto(f"{url}/{route(sweep.experiment_id)}")
        expect(page.get_by_role("link", name=sweep.run_name)).to_be_visible(timeout=60_000)
        if Version(version("mlflow")) < Version("3.16"):
            pytest.skip("this MLflow's UI may ignore a link's choice of the pages for training")
        expect(page.get_by_text("Evaluation runs")).to_have_count(0)  # as on the pages for LLMs


def test_only_what_is_new_is_run_and_the_reason_is_given(mlflow):
    def reasons(overrides):
        output = ropeway(f"-m {SMALL} +metrics.own._target_=mine.score {overrides}").stdout
        return sorted(re.findall(r"(seed=\d): running \((.*)\)", output))

    Path("mine.py").write_text("from part import score")
    Path("part.py").write_text("def score(labels, probabilities): return 1")
    assert reasons("seed=range(1)") == [("seed=0", "new")]
    assert reasons("seed=0,1") == [("seed=1", "new")]
    assert re.search(r"^ *2 +0 ", ropeway("compare").stdout, re.MULTILINE)  # with the reused seed
    Path("part.py").write_text("def score(labels, probabilities): return 2.0")
    assert reasons("seed=range(1)") == [("seed=0", "code changed")]
    assert reasons("seed=range(1) sweep.rerun=true") == [("seed=0", "sweep.rerun is set")]


def test_a_sweep_imports_mlflow_once_and_matplotlib_never(mlflow, tmp_path):
    (hooks := tmp_path / "hooks").mkdir()
    (hooks / "sitecustomize.py").write_text(
        "import sys\n"
        "def note(event, given):\n"
        "    if event == 'import' and given[0] in ('mlflow', 'matplotlib'):\n"
        f"        print(given[0], file=open({str(hooks / 'imports')!r}, 'a'), flush=True)\n"
        "sys.addaudithook(note)\n"
    )
    ropeway(f"-m {SMALL} seed=0,1", fresh=True, env={"PYTHONPATH": f"{hooks}:{ROOT}"})
    assert (hooks / "imports").read_text().split() == ["mlflow"]
    assert [run.info.status for run in children(mlflow)] == ["FINISHED"] * 2


def test_a_fallback_never_stands_in_for_another_device(mlflow, tmp_path):
    (tmp_path / "openvino.py").write_text("raise ImportError")
    sweep = f"-m {SMALL} device=openvino device.fallback=cpu seed=range(1)"
    assert "FALLBACK" in ropeway(sweep, env={"PYTHONPATH": str(tmp_path)}).stdout
    (tmp_path / "openvino.py").unlink()
    assert re.search(r"running \(device.* changed", ropeway(sweep).stdout)
    assert [run.data.tags["device.actual"] for run in children(mlflow)] == ["cpu", "openvino"]


def test_an_interrupted_trial_goes_on_from_its_checkpoint(mlflow):
    sweep = f"-m {SMALL} seed=range(1) {signal_at(15, signal.SIGTERM)}"
    ropeway(sweep, code=1)
    assert "resumed after an interruption" in ropeway(sweep).stdout
    (trial,) = children(mlflow)
    assert trial.data.tags["device.history"] == "cpu ×1 from step 0; cpu ×1 from step 15"


def test_a_diverging_and_a_crashing_trial_do_not_stop_the_rest(mlflow):
    output = ropeway(f"-m {SMALL} {callback(CrashAtSeed)} seed=13,0 optimizer.lr=1e30,0.01", code=1)
    assert "3 of 4 trials failed" in output.stderr
    assert "seed=13 optimizer.lr=0.01: Its process died" in output.stderr
    assert re.search(r"seed=0 optimizer.lr=1e\+30: The loss became NaN", output.stderr)
    assert re.search("Best +seed=0 optimizer.lr=0.01", output.stdout)
    assert sorted(run.info.status for run in children(mlflow)) == [
        "FAILED",
        "FINISHED",
        "KILLED",
        "KILLED",
    ]


def test_a_mistake_that_needs_the_data_stops_the_sweep_before_its_first_trial(tmp_path):
    refusal = ropeway(f"-m {SMALL} train.batch_size=8,16,999", code=2).stderr
    assert "In the trial with train.batch_size=999" in refusal
    assert not list(tmp_path.iterdir())


@pytest.mark.thorough
def test_each_trial_gets_its_own_devices(mlflow):
    ropeway(f"-m {SMALL} parallel=data parallel.devices=1,2,4")
    found = {run.info.run_name[:-5]: run.data.tags["parallel.replicas"] for run in children(mlflow)}
    assert found == {"devices_1": "1", "devices_2": "2", "devices_4": "4"}


def test_any_value_is_safe_in_names_filters_markup_and_csv(mlflow):
    nasty = ["[/bold]=1+1", "../é `x` $y$ %_"]
    values = ",".join(f'\\"{text}\\"' for text in nasty)
    output = ropeway(
        f'-m {SMALL} +callbacks.c._target_=tests.support.own.Chat "+callbacks.c.room={values}"'
    ).stdout
    assert "[/bold]=1+1" in output
    assert all(re.fullmatch(r"[\w.-]+", run.info.run_name, re.ASCII) for run in runs(mlflow))
    assert "[/bold]=1+1" in ropeway("compare --output out").stdout
    (board,) = Path("outputs").rglob("leaderboard.csv")
    assert all(row["Trial"].startswith("'+") for row in csv.DictReader(board.open()))


def test_pruning_saves_steps_and_a_killed_search_goes_on(mlflow, tmp_path):
    search = f"-m {SMALL} sweep=tpe sweep.trials=8 sweep.startup_trials=2 sweep.workers=1 "
    search += "'optimizer.lr=tag(log,interval(1e-5,0.1))'"

    def steps(experiment):
        return sum(
            history(mlflow, run, "train/loss")[-1][0] for run in runs(mlflow, experiment)[1:]
        )

    kill_after(4, search, tmp_path)
    assert "(continued)" in ropeway(search).stdout
    assert sorted(int(run.data.tags["sweep.number"]) for run in children(mlflow)) == list(range(8))
    assert {run.info.status for run in runs(mlflow)} == {"FINISHED"}
    ropeway(f"{search} sweep.prune=false tracking.experiment=whole")
    assert steps("ropeway") < steps("whole") == 8 * 30


def test_a_worker_reads_the_data_and_traces_the_step_for_its_first_trial_only(mlflow):
    counting = using(own_tasks.counted, own_tasks.Linear, own_tasks.Counted)
    ropeway(f"-m {counting} train.steps=2 optimizer.lr=0.1,0.2 seed=0,1 sweep.workers=1")
    assert len(runs(mlflow)) == 5
    # Once to train, and once for the fingerprint by which a resume tells harmless edits.
    assert Path("calls.txt").read_text().split() == ["read", "traced", "traced"]
