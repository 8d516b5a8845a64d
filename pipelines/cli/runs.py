"""Listing runs, filtered and sorted."""

import datetime
from collections.abc import Iterable, Sequence
from itertools import islice

from ropeway.conf.composer import Composer
from ropeway.pipelines.reports import terminal
from ropeway.pipelines.tracking import queries
from ropeway.pipelines.tracking.stored import StoredRun

_COLUMNS = ("Id", "Name", "Status", "Started", "Device", "Test score")


def main(
    composer: Composer,
    overrides: Sequence[str],
    limit: int,
    filters: list[str],
    sort: str | None,
    reverse: bool,
) -> None:
    """Runs `runs`: prints a table of the experiment's runs, by default the newest first."""
    store, conditions = queries.store_and_conditions(composer, overrides, filters)
    runs: Iterable[StoredRun] = store.runs()
    if conditions or sort or reverse:
        selected = queries.selected(list(runs), conditions, sort)
        runs = reversed(selected) if reverse else selected
    if not (shown := list(islice(runs, max(limit, 1)))):
        which = "No run fits" if conditions else "No runs yet"
        return terminal.say(
            f"{which} in the experiment {store.tracking.experiment} of {store.name}."
        )
    named = [x.name for x in conditions if x.operator != "="] + ([sort] if sort else [])
    extra_columns = [name for name in dict.fromkeys(named) if name.capitalize() not in _COLUMNS]
    rows = [[*_row(run), *(queries.value(run, name) for name in extra_columns)] for run in shown]
    if any(tags := list(map(tags_of, shown))):
        extra_columns.append("Tags")
        rows = [[*row, run_tags] for row, run_tags in zip(rows, tags, strict=True)]
    return terminal.show_table([*_COLUMNS, *extra_columns], rows)


def _row(run: StoredRun) -> Sequence[object]:
    started = datetime.datetime.fromtimestamp(run.started).strftime("%m-%d %H:%M")
    score = run.metrics.get(f"test/{run.goal.headline}")
    tested = "" if score is None else f"{run.goal.headline} {terminal.cell(score)}"
    return run.id[:8], run.name, run.status, started, device_of(run), tested


def device_of(run: StoredRun) -> str:
    """Returns the device that a run used, its count and, after a fallback, the requested device."""
    device = run.tags.get("device.actual", "")
    if (replicas := run.tags.get("parallel.replicas", "1")) != "1":
        device += f" ×{replicas}"
    if run.tags.get("device.fell_back") == "true":
        device += f" (not {run.tags['device.requested']})"
    return device


def tags_of(run: StoredRun) -> str:
    """Returns the tags that the user gave a run, as one line."""
    return " ".join(name if x == "true" else f"{name}={x}" for name, x in run.users_tags.items())
