"""Comparing a sweep's trials, or any runs."""

import json
from collections.abc import Sequence
from pathlib import Path

from ropeway.conf.composer import Composer
from ropeway.conf.uris import is_server
from ropeway.errors import UserError
from ropeway.pipelines.comparison import output as report
from ropeway.pipelines.comparison.comparison import compare
from ropeway.pipelines.launch.running import store_command
from ropeway.pipelines.reports import terminal
from ropeway.pipelines.system.files import make_shared_folder
from ropeway.pipelines.tracking.journal import Journal
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.tracking.stored import ID_TAG, TRIALS_FILE, StoredRun
from ropeway.pipelines.tracking.sweeps import newest_sweep
from ropeway.ranges import Direction


def main(
    composer: Composer,
    overrides: Sequence[str],
    runs: list[str],
    metric: str | None,
    baseline: str | None,
    best: Direction | None,
    alpha: float,
    output: Path | None,
) -> None:
    """Runs `compare`: ranks and tests the runs, prints the result, and writes it to files."""
    if not 0 < alpha < 1:
        raise UserError(f"--alpha {alpha} is not between 0 and 1. The usual level is 0.05.")
    tracking = composer.tracking(overrides)
    store = Store(tracking)
    named = [store.find(reference) for reference in runs]
    if not named:
        named = [newest_sweep(store)]
        terminal.say(f"The latest sweep is {named[0]}.")
    anchor = store.find(baseline) if baseline else None
    if anchor and anchor.is_sweep:
        raise UserError(
            f"--baseline {baseline} is a sweep. Name one run of the row to compare with."
        )
    members = [
        member for run in named for member in (_trials(store, run) if run.is_sweep else [run])
    ]
    distinct = {run.id: run for run in [*members, anchor] if run}
    comparison = compare(list(distinct.values()), metric, anchor, alpha, best)
    report.show(comparison)

    folder = output or tracking.dir / "comparisons" / Journal.new(tracking.dir).id
    try:
        if not output:
            make_shared_folder(folder.parent, tracking.dir)
        report.write(comparison, store, folder.expanduser())
    except OSError as error:
        raise UserError(
            f"--output {folder} cannot be written: {error.strerror}. Name another folder."
        ) from error
    shown = [run for row in comparison.rows for run in row.runs.values()]
    facts = {
        "Files": f"{folder}/comparison.md, .csv, .json and .png",
        "MLflow": report.link(store, shown),
    }
    if not is_server(store.name):
        facts["Serve it"] = store_command("ui", tracking)
    terminal.say()
    terminal.show_facts(facts)


def _trials(store: Store, sweep: StoredRun) -> list[StoredRun]:
    """Returns the trials that a sweep ranked, reused ones included.

    For a sweep that has not ended, it returns all of the sweep's child runs too.
    """
    children = list(store.runs(f"tags.`mlflow.parentRunId` = '{sweep.id}'", everywhere=True))
    if TRIALS_FILE not in store.artifact_names(sweep, str(Path(TRIALS_FILE).parent)):
        return children
    trials = set(json.loads(store.text(sweep, TRIALS_FILE)))
    if sweep.status not in ("RUNNING", "KILLED"):  # other children were superseded
        children = [run for run in children if run.tags.get(ID_TAG) in trials]
    others = trials - {run.tags.get(ID_TAG) for run in children}
    return children + [run for trial in sorted(others) for run in store.matches(trial)]
