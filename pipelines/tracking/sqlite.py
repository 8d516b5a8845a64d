"""Reading runs straight from a SQLite store, as importing MLflow takes seconds. It never writes."""

import math
import re
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from ropeway.pipelines.tracking.stored import StoredRun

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


class SqliteReader:
    """A reader that answers Ropeway's most common queries as MLflow's client would."""

    def __init__(self, file: Path) -> None:
        self._uri = f"{file.absolute().as_uri()}?mode=ro"

    @staticmethod
    def understands(conditions: Sequence[str]) -> bool:
        """Returns whether `runs` supports all of these MLflow filter conditions."""
        return all(map(_CONDITION.fullmatch, conditions))

    def has_one_workspace(self) -> bool:
        """Returns whether all experiments are in MLflow's default workspace."""
        return self._rows("SELECT DISTINCT workspace FROM experiments") == [("default",)]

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
        for *facts, artifacts in self._rows(_RUNS.format(" AND ".join(clauses)), *values):
            params, metrics, tags = (
                dict(self._rows(f"SELECT key, {value} FROM {table} WHERE run_uuid = ?", facts[0]))
                for table, value in (
                    ("params", "value"),
                    ("latest_metrics", _NUMBER),
                    ("tags", "value"),
                )
            )
            metrics = {name: _float(x) for name, x in metrics.items()}
            run_id, experiment_id, name, status, started = facts
            yield StoredRun(
                run_id, experiment_id, name, status, started, params, metrics, tags, artifacts
            )

    def history(self, run: StoredRun, name: str) -> list[tuple[int, float]]:
        """Returns each step and value of a metric."""
        query = f"SELECT step, {_NUMBER} FROM metrics WHERE run_uuid = ? AND key = ?"
        return [(step, _float(x)) for step, x in self._rows(query, run.id, name)]

    def _rows(self, query: str, *values: str) -> list[Any]:
        """Fetches all of a query's rows at once, as an open cursor would keep writers waiting."""
        with closing(sqlite3.connect(self._uri, uri=True, timeout=30)) as database:
            database.execute("PRAGMA case_sensitive_like = true")
            return database.execute(query, values).fetchall()


def _float(value: float | None) -> float:
    return math.nan if value is None else value
