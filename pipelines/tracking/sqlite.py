"""Reading a SQLite store without MLflow, whose import takes seconds, and waiting for its lock."""

import math
import re
import sqlite3
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from ropeway.conf.uris import sqlite_file
from ropeway.pipelines.tracking.stored import StoredRun

_PATIENCE_SECONDS, _HASTE_SECONDS, _TRY_SECONDS = 30, 2, 0.1
_CONDITION = re.compile(
    r"(?:tags\.`?(?P<tag>[\w.]+)`?|attributes\.(?P<attribute>run_id|run_name|status)) "
    r"(?P<operator>=|LIKE) '(?P<value>[^']*)'"
)
_COLUMNS = {"run_id": "run_uuid", "run_name": "runs.name", "status": "status"}
_NUMBER = "CASE WHEN is_nan THEN NULL ELSE value END"
_RUNS = """
SELECT run_uuid, CAST(experiment_id AS TEXT), runs.name, status, start_time / 1000.0, artifact_uri
FROM runs JOIN experiments USING (experiment_id)
WHERE runs.lifecycle_stage = 'active' AND {} ORDER BY start_time DESC, run_uuid
"""


class Locked(TimeoutError):
    """The error for a store that another program has kept locked for too long."""


def rows(file: Path, query: str, *values: str, mode: str = "ro") -> list[Any]:
    """Fetches all of a query's rows at once, as an open cursor would keep writers waiting.

    Python handles no signal while SQLite waits for a lock, so the wait is made of short tries. It
    is brief in a command that is already stopping.
    """
    is_stopping = isinstance(sys.exception(), KeyboardInterrupt)
    deadline = time.monotonic() + (_HASTE_SECONDS if is_stopping else _PATIENCE_SECONDS)
    uri = f"{file.absolute().as_uri()}?mode={mode}"
    while time.monotonic() < deadline:
        try:
            with closing(sqlite3.connect(uri, uri=True, timeout=_TRY_SECONDS)) as database:
                database.execute("PRAGMA case_sensitive_like = true")
                return database.execute(query, values).fetchall()
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                raise
    raise Locked("the database is locked")


def wait_for_lock(uri: str, *, to_write: bool) -> None:
    """Waits until a SQLite store is free, or raises `Locked`. Other stores need no wait.

    MLflow would wait too, but for 20 seconds at a time in which Ctrl-C does nothing.
    """
    if file := sqlite_file(uri):
        with suppress(sqlite3.Error):  # MLflow reports any other fault
            rows(file, "BEGIN IMMEDIATE" if to_write else "PRAGMA schema_version", mode="rw")


class SqliteReader:
    """A reader that answers Ropeway's most common queries as MLflow's client would."""

    def __init__(self, file: Path) -> None:
        self._file = file

    @staticmethod
    def understands(conditions: Sequence[str]) -> bool:
        """Returns whether `runs` supports all of these MLflow filter conditions."""
        return all(map(_CONDITION.fullmatch, conditions))

    def has_one_workspace(self) -> bool:
        """Returns whether all experiments are in MLflow's default workspace."""
        return rows(self._file, "SELECT DISTINCT workspace FROM experiments") == [("default",)]

    def runs(self, conditions: Sequence[str], experiment: str | None) -> Iterator[StoredRun]:
        """Yields the runs that meet MLflow filter conditions, newest first.

        If `experiment` is None, all active experiments are searched.
        """
        clauses = ["experiments.name = ?" if experiment else "experiments.lifecycle_stage = ?"]
        values = [experiment or "active"]
        for condition in filter(None, map(_CONDITION.fullmatch, conditions)):
            tag, attribute, operator, value = condition.groups()
            of_tag = f"run_uuid IN (SELECT run_uuid FROM tags WHERE key = ? AND value {operator} ?)"
            clauses.append(of_tag if tag else f"{_COLUMNS[attribute]} {operator} ?")
            values += [tag, value] if tag else [value]
        found = rows(self._file, _RUNS.format(" AND ".join(clauses)), *values)
        for run_id, experiment_id, name, status, started, artifacts in found:
            params, tags = self._values(run_id, "params"), self._values(run_id, "tags")
            last = self._values(run_id, "latest_metrics", _NUMBER)
            metrics = {key: _float(x) for key, x in last.items()}
            yield StoredRun(
                run_id, experiment_id, name, status, started, params, metrics, tags, artifacts
            )

    def history(self, run: StoredRun, name: str) -> list[tuple[int, float]]:
        """Returns each step and value of a metric."""
        query = f"SELECT step, {_NUMBER} FROM metrics WHERE run_uuid = ? AND key = ?"
        return [(step, _float(x)) for step, x in rows(self._file, query, run.id, name)]

    def _values(self, run_id: str, table: str, value: str = "value") -> dict[str, Any]:
        query = f"SELECT key, {value} FROM {table} WHERE run_uuid = ?"
        return dict(rows(self._file, query, run_id))


def _float(value: float | None) -> float:
    return math.nan if value is None else value
