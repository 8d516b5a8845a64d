"""Runs as the rows of a DataFrame."""

import ast
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from ropeway.conf.composer import Composer
from ropeway.conf.overrides import with_text_quoted
from ropeway.conf.tags import NOTE_TAG
from ropeway.pipelines.tracking import queries
from ropeway.pipelines.tracking.stored import StoredRun

if TYPE_CHECKING:
    import pandas as pd

_FIRST_COLUMNS = ("run_id", "name", "status", "started", "parent_id")


def stored_rows(overrides: Sequence[str], filter: str | None) -> list[dict[str, object]]:
    """Returns a row for each run that `runs` would list with these overrides and this filter."""
    lines = [with_text_quoted(line, sweeping=False) for line in overrides]
    store, conditions = queries.store_and_conditions(Composer(), lines, [filter] if filter else [])
    return list(map(row_of, queries.selected(list(store.runs()), conditions)))


def row_of(run: StoredRun) -> dict[str, object]:
    """Returns a run's facts, metrics, params and the user's tags as plain JSON values.

    A sweep's own run has neither metrics nor params here, so that it never passes for a trial.
    """
    facts = run.id, run.name, run.status, run.started, run.tags.get("mlflow.parentRunId")
    row: dict[str, object] = dict(zip(_FIRST_COLUMNS, facts, strict=True))
    if not run.is_sweep:
        params = {key: _typed(text) for key, text in sorted(run.params.items())}
        row |= dict(sorted(run.metrics.items())) | params | row
    tags = {f"tags.{name}": value for name, value in run.users_tags.items()}
    return row | tags | ({"note": run.tags[NOTE_TAG]} if NOTE_TAG in run.tags else {})


def frame_of(rows: Sequence[dict[str, object]]) -> "pd.DataFrame":
    """Returns rows as a DataFrame, in which `started` is a time in UTC."""
    import pandas as pd

    frame = pd.DataFrame(rows, columns=None if rows else _FIRST_COLUMNS)
    return frame.assign(started=pd.to_datetime(frame["started"], unit="s", utc=True))


def _typed(text: str) -> str | float | None:
    """Turns a param's text back into a number, a bool or None.

    A list stays text, because pandas cannot group by lists.
    """
    with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        value = ast.literal_eval(text)
        if isinstance(value, bool | int | float | None) and str(value) == text:
            return value
    return text
