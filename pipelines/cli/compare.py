"""Comparing a sweep's trials, or any runs."""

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
from ropeway.pipelines.tracking import ui
from ropeway.pipelines.tracking.journal import Journal
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.tracking.stored import VIEW_TAG
from ropeway.pipelines.tracking.sweeps import trials_of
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
        named = [store.newest_sweep()]
        terminal.say(f"The latest sweep is {named[0]}.")
    anchor = store.find(baseline) if baseline else None
    if anchor and anchor.is_sweep:
        raise UserError(
            f"--baseline {baseline} is a sweep. Name one run of the row to compare with."
        )
    members = [
        member for run in named for member in (trials_of(store, run) if run.is_sweep else [run])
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
    # A sweep's saved view is by its monitored metric, and holds the trials that it last ranked.
    is_as_ranked = len(named) == 1 and named[0].has_ranked_its_trials and not (metric or anchor)
    view = named[0].tags.get(VIEW_TAG) if is_as_ranked else None
    facts = {
        "Files": f"{folder}/comparison.md, .csv, .json and .png",
        "MLflow": ui.address(store.name) + (view or ui.comparison_route(shown)),
    }
    if not is_server(store.name):
        facts["Serve it"] = store_command("ui", tracking)
    terminal.say()
    terminal.show_facts(facts)
