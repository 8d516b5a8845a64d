"""Reading runs back."""

import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from ropeway.conf.schema import TrackingConfig
from ropeway.conf.uris import sqlite_file, without_credentials
from ropeway.errors import RopewayError, UserError
from ropeway.pipelines.tracking.client import connect
from ropeway.pipelines.tracking.courier import courier, pending_for, reason
from ropeway.pipelines.tracking.provenance import CONFIG_FILE
from ropeway.pipelines.tracking.run import user_name

if TYPE_CHECKING:
    from mlflow import MlflowClient

_PAGE = 200
_CANDIDATES_SHOWN = 5


@dataclass(frozen=True)
class StoredRun:
    id: str
    experiment_id: str
    name: str
    status: str
    started: float  # seconds since 1970
    ended: float | None
    params: dict[str, str]
    metrics: dict[str, float]  # each one's last value
    tags: dict[str, str]

    def __str__(self) -> str:
        return f"{self.name} ({self.id[:8]})"


class Store:
    def __init__(self, tracking: TrackingConfig) -> None:
        self.tracking = tracking
        self.name = without_credentials(tracking.uri)

    def deliver_pending(self) -> list[str]:
        """Returns what went wrong."""
        if not pending_for(self.tracking.uri, self.tracking.dir):
            return []
        with courier(self.tracking.uri, self.tracking.dir, self.tracking.wait) as problems:
            return problems

    @cached_property
    def _client(self) -> "MlflowClient | None":
        self.deliver_pending()
        file = sqlite_file(self.tracking.uri)
        return None if file and not file.exists() else connect(self.tracking.uri)

    @contextmanager
    def _reading(self, what: str = "runs") -> Iterator[Any]:
        try:
            yield self._client
        except RopewayError:
            raise
        except Exception as error:  # MLflow passes on the errors of every driver beneath it
            raise UserError(
                f"Cannot read {what} from tracking.uri={self.name}: {reason(error)}. "
                "Check that the store is whole and can be reached."
            ) from error

    def runs(self, *conditions: str, everywhere: bool = False) -> Iterator[StoredRun]:
        """The experiment's runs that meet MLflow filter conditions, newest first."""
        with self._reading() as client:
            if client is None:
                return
            if everywhere:
                experiments = list(_paged(client.search_experiments))
            else:
                experiments = [client.get_experiment_by_name(self.tracking.experiment)]
            if ids := [experiment.experiment_id for experiment in experiments if experiment]:
                yield from map(_stored, _paged(client.search_runs, ids, " and ".join(conditions)))

    def find(self, reference: str, latest_with: Mapping[str, str] | None = None) -> StoredRun:
        """The run that RUN names. `latest_with` narrows `latest` by patterns of tags."""
        if reference == "latest":
            conditions = [
                f"tags.`{tag}` LIKE '{like}'" for tag, like in (latest_with or {}).items()
            ]
            mine = (
                run for run in self.runs(*conditions) if run.tags.get("mlflow.user") == user_name()
            )
            if run := next(mine, None):
                return run
            raise UserError(
                f"`latest` finds no suitable run of yours in tracking.experiment="
                f"{self.tracking.experiment} of {self.name}. Check both, or name the run."
            )
        matches = self._matches(reference)
        if len(matches) == 1:
            return matches[0]
        if matches:
            raise UserError(f"{reference} fits several runs: {_listed(matches)}. Give one's id.")
        newest = list(islice(self.runs(), _CANDIDATES_SHOWN))
        hint = f"The newest are {_listed(newest)}." if newest else "Check tracking.uri."
        raise UserError(f"No run in {self.name} has the name or id {reference}. {hint}")

    def _matches(self, reference: str) -> list[StoredRun]:
        if not re.fullmatch(r"[A-Za-z0-9._-]+", reference):  # nothing else may enter a filter
            return []
        conditions = [f"attributes.run_name = '{reference}'", f"tags.`ropeway.id` = '{reference}'"]
        if re.fullmatch(r"[0-9a-fA-F]+", reference):
            conditions.append(f"attributes.run_id LIKE '{reference.lower()}%'")
        for condition in conditions:
            if found := list(islice(self.runs(condition, everywhere=True), _CANDIDATES_SHOWN)):
                return found
        return []

    @contextmanager
    def artifact(self, run: StoredRun, name: str) -> Iterator[Path]:
        """A local copy, for the length of the block."""
        with tempfile.TemporaryDirectory() as folder:
            with self._reading(f"{name} of {run}") as client:
                path = Path(client.download_artifacts(run.id, name, folder))
            yield path

    def config(self, run: StoredRun) -> dict[str, Any]:
        with self.artifact(run, CONFIG_FILE) as file:
            return yaml.safe_load(file.read_text(encoding="utf-8"))


def _paged(search: Any, *arguments: Any) -> Iterator[Any]:
    token = None
    while True:
        page = search(*arguments, max_results=_PAGE, page_token=token)
        yield from page
        if not (token := page.token):
            return


def _stored(run: Any) -> StoredRun:
    info = run.info
    return StoredRun(
        id=info.run_id,
        experiment_id=info.experiment_id,
        name=info.run_name,
        status=info.status,
        started=info.start_time / 1000,
        ended=info.end_time and info.end_time / 1000,
        params=run.data.params,
        metrics=run.data.metrics,
        tags=run.data.tags,
    )


def _listed(runs: list[StoredRun]) -> str:
    return ", ".join(map(str, runs))
