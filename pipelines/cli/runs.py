"""Listing runs, filtered and sorted."""

import datetime
from collections.abc import Iterable, Sequence
from itertools import islice

from ropeway.conf.composer import Composer
from ropeway.conf.overrides import is_sweep, key_of, parse
from ropeway.errors import UserError
from ropeway.pipelines import terminal
from ropeway.pipelines.tracking import queries
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.tracking.stored import StoredRun

_COLUMNS = ("Id", "Name", "Status", "Started", "Device", "Test score")
_LOCATING = ("tracking", "tracking.uri", "tracking.experiment", "tracking.dir", "tracking.wait")


def main(
    composer: Composer,
    overrides: Sequence[str],
    limit: int,
    filters: list[str],
    sort: str | None,
    reverse: bool,
) -> None:
    """Runs `runs`: prints a table of the experiment's runs, by default the newest first."""
    store, conditions = store_and_conditions(composer, overrides, filters)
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


def store_and_conditions(
    composer: Composer, overrides: Sequence[str], filters: Sequence[str]
) -> tuple[Store, list[queries.Condition]]:
    """Returns the store, and the conditions that select runs in it.

    Overrides such as `tracking.uri` locate the store. Every other override is a condition, like the
    filters.
    """
    locating = [x for x in overrides if key_of(x) in _LOCATING or key_of(x).startswith("hydra")]
    conditions = [condition for text in filters for condition in queries.conditions(text)]
    for line in (x for x in overrides if x not in locating):
        if is_sweep(line):
            raise UserError(f"{line} has several values. Give one, or a range with --filter.")
        wanted = parse(line).value() if line.endswith("'") else line.partition("=")[2]
        conditions.append(queries.Condition(key_of(line), "=", str(wanted)))
    recipe = [line for line in overrides if key_of(line) == "experiment"]  # it may name the store
    return Store(composer.tracking([*recipe, *locating])), conditions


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
