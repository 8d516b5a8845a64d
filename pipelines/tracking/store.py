"""Reading runs back, and taking one over to resume it."""

import json
import operator
import os
import re
import shutil
import sqlite3
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from ropeway.conf.credentials import without_credentials
from ropeway.conf.schema import TrackingConfig
from ropeway.conf.uris import sqlite_file
from ropeway.errors import RopewayError, UserError
from ropeway.pipelines import terminal
from ropeway.pipelines.tracking import liveness
from ropeway.pipelines.tracking.client import (
    artifact_root,
    check_scheme,
    connect,
    give_up_after,
    is_forbidden,
    reason,
)
from ropeway.pipelines.tracking.courier import pending_for
from ropeway.pipelines.tracking.journal import Journal
from ropeway.pipelines.tracking.relocation import follow_move
from ropeway.pipelines.tracking.sqlite import SqliteReader
from ropeway.pipelines.tracking.stored import (
    ARTIFACTS_TAG,
    CONFIG_FILE,
    ID_TAG,
    OWNER_TAG,
    WEIGHTS_TAG,
    History,
    StoredRun,
    paged,
    tally,
)
from ropeway.pipelines.tracking.sweeps import best_trial

if TYPE_CHECKING:
    from mlflow import MlflowClient

    from ropeway.pipelines.tracking.artifacts import Artifacts

_CANDIDATES_SHOWN = 5


class Unreachable(UserError):
    """The error for a store that gives no usable answer, and may do so again later."""

    is_temporary = True


class Store:
    """The MLflow store, for finding and reading runs. Its first use delivers pending journals."""

    def __init__(self, tracking: TrackingConfig) -> None:
        self.tracking = tracking
        self.name = without_credentials(tracking.uri)
        self.delivery_problems: list[str] = []

    @cached_property
    def _client(self) -> "MlflowClient | None":
        """On a store that is up to date with this folder. None if there is none yet."""
        file = sqlite_file(self.tracking.uri)
        pending = pending_for(self.tracking.uri, self.tracking.dir)
        if file and not file.exists() and not pending:
            return None
        check_scheme(self.tracking.uri)
        give_up_after(self.tracking.wait)
        client = connect(self.tracking.uri)
        from ropeway.pipelines.tracking import delivery

        client.get_experiment_by_name(self.tracking.experiment)  # a silent server costs one wait
        notes, self.delivery_problems = delivery.deliver_pending(
            client, pending, self.tracking.wait
        )
        for note in notes:
            terminal.warn(note)
        delivery.settle_experiment(client, self.tracking.experiment)
        return client

    def _reader(self) -> SqliteReader | None:
        """The quick way to read, until MLflow is loaded, if a SQLite store is up to date."""
        file, tracking = sqlite_file(self.tracking.uri), self.tracking
        if vars(self).get("_client") or not (file and file.exists()):
            return None
        if "MLFLOW_WORKSPACE" in os.environ or pending_for(tracking.uri, tracking.dir):
            return None
        follow_move(file, artifact_root(file))
        with suppress(sqlite3.Error):  # on which MLflow has the last word
            running = (reader := SqliteReader(file)).runs(["attributes.status = 'RUNNING'"], None)
            if reader.has_one_workspace() and all(run.is_alive() for run in running):
                return reader
        return None

    @contextmanager
    def using(self, what: str = "runs") -> Iterator[Any]:
        """Yields MLflow's client, or None if there is no store yet."""
        if vars(self).get("_client") is None:  # the store may have been made since
            self.refresh()
        with self._explained(what):
            yield self._client

    @contextmanager
    def _explained(self, what: str) -> Iterator[None]:
        try:
            yield
        except RopewayError:
            raise
        except Exception as error:  # MLflow passes on the errors of every driver beneath it
            failure = f"Cannot get {what} from tracking.uri={self.name}: {reason(error)}."
            if is_forbidden(error):
                raise UserError(
                    f"{failure} Check your login and your permissions for the store."
                ) from error
            raise Unreachable(
                f"{failure} Check that the store is whole and can be reached."
            ) from error

    def connect(self) -> None:
        """Loads MLflow now, for a command that is going to write."""
        with self.using():
            pass

    def bring_up_to_date(self) -> list[str]:
        """Deliver what waits, as the first use of a store does. Returns what went wrong."""
        try:
            with self.using("an answer"):
                return self.delivery_problems
        except UserError as error:
            return [reason(error)]

    def refresh(self) -> None:
        """Have the next use deliver what runs have written since the first."""
        vars(self).pop("_client", None)

    def delivered(self, journal: Journal) -> StoredRun:
        """Delivers a journal now, without waiting for the courier, and returns its run."""
        with self.using() as client:
            from ropeway.pipelines.tracking import delivery

            for note in delivery.deliver(client, journal, self.tracking.wait):
                terminal.warn(note)
            return StoredRun.of(client.get_run(journal.receipt()["run_id"]))

    def runs(self, *conditions: str, everywhere: bool = False) -> Iterator[StoredRun]:
        """The experiment's runs that meet MLflow filter conditions, newest first."""
        if SqliteReader.understands(conditions) and (reader := self._reader()):
            with self._explained("runs"):
                yield from reader.runs(conditions, None if everywhere else self.tracking.experiment)
            return
        with self.using() as client:
            if client is None:
                return
            if everywhere:
                experiments = list(paged(client.search_experiments))
            else:
                experiments = [client.get_experiment_by_name(self.tracking.experiment)]
            if ids := [experiment.experiment_id for experiment in experiments if experiment]:
                found = paged(client.search_runs, ids, " and ".join(conditions))
                yield from map(StoredRun.of, found)

    def find(
        self, reference: str, suits: Callable[[StoredRun], bool] = lambda _: True, kind: str = "run"
    ) -> StoredRun:
        """The run that RUN names. `latest` may mean those of a `kind`, which `suits` tests for."""
        if reference == "latest":
            user = liveness.user_name()
            mine = (run for run in self.runs() if run.tags.get("mlflow.user") == user)
            if run := next(filter(suits, mine), None):
                return self.settled(run)
            raise UserError(
                f"You have no {kind} in tracking.experiment={self.tracking.experiment} of "
                f"{self.name}. Check both, or name a run."
            )
        matches = self.matches(reference)
        if reference == "best" and not matches:
            return best_trial(self)
        if reference == "best" and len(matches) == 1:
            terminal.say(f"best is the name of {matches[0]}, so no sweep's best trial is taken.")
        if len(matches) == 1:
            return self.settled(matches[0])
        if matches:
            raise UserError(f"{reference} fits several runs: {_listed(matches)}. Give one's id.")
        newest = list(islice(self.runs(), _CANDIDATES_SHOWN))
        hint = f"The newest are {_listed(newest)}." if newest else "Check tracking.uri."
        raise UserError(f"No run in {self.name} has the name or id {reference}. {hint}")

    def find_weights(self, reference: str) -> StoredRun:
        """The training run that RUN names, or that gave the pipeline of that name its weights."""

        def suits(run: StoredRun) -> bool:
            return (run.has_weights or WEIGHTS_TAG in run.tags) and not run.was_pruned

        run = self.find(reference, suits, "run with weights")
        if WEIGHTS_TAG in run.tags:
            run = self.find(run.tags[WEIGHTS_TAG])
        if not run.has_weights:
            raise UserError(f"{run} holds no weights. Choose a finished training run.")
        return run

    def matches(self, reference: str) -> list[StoredRun]:
        if not re.fullmatch(r"[A-Za-z0-9._-]+", reference):  # nothing else may enter a filter
            return []
        conditions = [f"attributes.run_name = '{reference}'", f"tags.`{ID_TAG}` = '{reference}'"]
        if re.fullmatch(r"[0-9a-fA-F]+", reference):
            conditions.append(f"attributes.run_id LIKE '{reference.lower()}%'")
        for condition in conditions:
            if found := list(islice(self.runs(condition, everywhere=True), _CANDIDATES_SHOWN)):
                return found
        return []

    def settled(self, run: StoredRun) -> StoredRun:
        """With what its journal still holds, which may lie in another project's folder."""
        if run.status != "RUNNING" and self._reader() and not _has_pending_records(run):
            return run
        from ropeway.pipelines.tracking import delivery

        with self.using() as client:
            delivery.settle(client, run)
            return StoredRun.of(client.get_run(run.id))

    def experiment_name(self, run: StoredRun) -> str:
        with self.using() as client:
            return client.get_experiment(run.experiment_id).name

    def history(self, run: StoredRun, names: Iterable[str]) -> History:
        if reader := self._reader():
            with self._explained(f"the metrics of {run}"):
                return {name: dict(sorted(reader.history(run, name))) for name in names}
        with self.using(f"the metrics of {run}") as client:
            points = {name: client.get_metric_history(run.id, name) for name in names}
        return {name: dict(sorted((p.step, p.value) for p in ps)) for name, ps in points.items()}

    @contextmanager
    def artifacts(self, run: StoredRun, what: str) -> Iterator["Artifacts"]:
        """Yields a run's files. `what` names those that are wanted, for a failure's message."""
        with self.using(f"{what} of {run}") as client:
            from ropeway.pipelines.tracking.artifacts import Artifacts

            yield Artifacts(client, run.artifact_uri)

    def artifact_names(self, run: StoredRun, folder: str) -> list[str]:
        if (own := run.local_artifacts) and self._reader():
            return sorted(str(path.relative_to(own)) for path in (own / folder).glob("*"))
        with self.artifacts(run, folder) as artifacts:
            return artifacts.names(folder)

    def lost_artifacts(self, run: StoredRun) -> list[str]:
        """The artifacts that a run finished with, and that the store no longer holds whole."""
        expected = json.loads(run.tags.get(ARTIFACTS_TAG, "{}"))
        with self.artifacts(run, "the artifacts") as artifacts:
            found = tally(artifacts.sizes(skip="checkpoints"))
        return [
            name
            for name, amounts in expected.items()
            if any(map(operator.lt, found.get(name, (0, 0)), amounts))
        ]

    @contextmanager
    def artifact(self, run: StoredRun, name: str) -> Iterator[Path]:
        """A local copy, for the length of the block."""
        with tempfile.TemporaryDirectory() as folder:
            if (own := run.local_artifacts) and (own / name).is_file() and self._reader():
                with self._explained(f"{name} of {run}"):
                    path = Path(shutil.copy(own / name, folder))
            else:
                with self.artifacts(run, name) as artifacts:
                    path = artifacts.download(name, folder)
            yield path

    def text(self, run: StoredRun, name: str) -> str:
        with self.artifact(run, name) as file:
            return file.read_text(encoding="utf-8")

    def config(self, run: StoredRun) -> dict[str, Any]:
        return yaml.safe_load(self.text(run, CONFIG_FILE))

    def set_tags(self, run: StoredRun, tags: Mapping[str, str]) -> None:
        with self.using() as client:
            for key, value in tags.items():
                client.set_tag(run.id, key, value)

    def require_dead(self, run: StoredRun) -> None:
        if not run.is_alive():
            return
        message = f"{run} is still running on {run.tags.get('host')}. Stop it first."
        if not liveness.is_here(run.tags):
            seconds = liveness.SILENCE_SECONDS
            message += f" If it has died, that is certain after {seconds} silent seconds."
        raise UserError(message)

    def take_over(self, run: StoredRun, journal: Journal) -> History:
        """Make `journal` the one that writes to a dead run. Returns the run's metrics so far."""
        self.require_dead(run)
        run_now = self.settled(run)
        from mlflow.entities import Param, RunTag
        from mlflow.exceptions import MlflowException

        tags = liveness.whereabouts() | {OWNER_TAG: str(journal.folder)}
        # A param can be set only once, so of two commands that resume a run, one fails here.
        claim = Param(
            f"resume.{run.resumes + 1}", json.dumps({"journal": journal.id, "host": tags["host"]})
        )
        with self.using() as client:
            try:
                client.log_batch(
                    run.id, [], [claim], [RunTag(*tag) for tag in tags.items()], synchronous=True
                )
            except MlflowException as error:
                if is_forbidden(error) or claim.key not in client.get_run(run.id).data.params:
                    raise
                raise UserError(
                    f"Another command has just resumed {run}. Leave it to that one."
                ) from error
            client.update_run(run.id, "RUNNING")
            if "error" in run_now.tags:
                client.delete_tag(run.id, "error")
        journal.write_receipt(run_id=run.id, experiment_id=run.experiment_id)
        return self.history(run, run_now.metrics)


def _has_pending_records(run: StoredRun) -> bool:
    return bool(run.journal and run.journal.pending_mark.exists())


def _listed(runs: list[StoredRun]) -> str:
    return ", ".join(map(str, runs))
