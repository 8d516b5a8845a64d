"""Opening the store, bringing it up to date, and explaining its errors."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING

from ropeway.conf.credentials import without_credentials
from ropeway.conf.schema import TrackingConfig
from ropeway.conf.uris import sqlite_file
from ropeway.errors import RopewayError, UserError
from ropeway.pipelines.reports import terminal
from ropeway.pipelines.tracking.client import (
    check_scheme,
    connect,
    give_up_after,
    is_forbidden,
    patiently,
    reason,
)
from ropeway.pipelines.tracking.journal import Journal
from ropeway.pipelines.tracking.relocation import follow_move
from ropeway.pipelines.tracking.sqlite import SqliteReader, wait_for_lock
from ropeway.pipelines.tracking.stored import StoredRun

if TYPE_CHECKING:
    from mlflow import MlflowClient


class Unreachable(UserError):
    """The error for a store that gives no usable answer at present. A later try may work."""

    is_temporary = True


class Connection:
    """A connection to the store that opens on first use. `Store` adds the queries to it.

    If it `is_patient`, a server that has answered once gets as long as the courier would give it.
    """

    def __init__(self, tracking: TrackingConfig, *, is_patient: bool = False) -> None:
        self.tracking, self._is_patient = tracking, is_patient
        self.name = without_credentials(tracking.uri)
        self._client: MlflowClient | None = None
        self._delivery_problems: list[str] = []

    def exists(self) -> bool:
        """Returns whether there is a store to ask. A SQLite file is made only for a run."""
        file = sqlite_file(self.tracking.uri)
        with self._explained("runs"):
            return not file or file.exists() or bool(Journal.pending_for(self.tracking))

    @contextmanager
    def using(self, what: str = "runs", *, to_write: bool = False) -> Iterator["MlflowClient"]:
        """Yields MLflow's client. Pending journals are delivered before its first use.

        An error in the block becomes a `UserError`, whose message names `what` was wanted.
        """
        with self._explained(what):
            wait_for_lock(self.tracking.uri, to_write=to_write)
            self._client = self._client or self._opened()
            yield self._client

    def _opened(self) -> "MlflowClient":
        tracking, pending = self.tracking, Journal.pending_for(self.tracking)
        check_scheme(tracking.uri)
        give_up_after(tracking.wait)
        client = connect(tracking.uri)
        from ropeway.pipelines.tracking import delivery

        client.get_experiment_by_name(tracking.experiment)  # a silent server costs one wait
        with patiently() if self._is_patient else nullcontext():
            notes, self._delivery_problems = delivery.deliver_pending(
                client, pending, tracking.wait
            )
        for note in notes:
            terminal.warn(note)
        delivery.settle_experiment(client, tracking.experiment)
        return client

    def _reader(self) -> SqliteReader | None:
        """Returns a reader that avoids MLflow's slow import, or None if MLflow must be used.

        The reader serves only an up-to-date SQLite store, and only until MLflow's client is open.
        """
        file = sqlite_file(self.tracking.uri)
        if self._client or not (file and file.exists()):
            return None
        if "MLFLOW_WORKSPACE" in os.environ or Journal.pending_for(self.tracking):
            return None
        # After an error of SQLite's, MLflow tries, and reports any real fault.
        with self._explained("runs"), suppress(sqlite3.Error):
            follow_move(file)
            reader = SqliteReader(file)
            running = reader.runs(["attributes.status = 'RUNNING'"], None)
            if reader.has_one_workspace() and all(run.is_alive() for run in running):
                return reader
        return None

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
        if self.exists():
            with self.using():
                pass

    def bring_up_to_date(self) -> list[str]:
        """Delivers pending journals, as a store's first use does, and returns any problems."""
        try:
            if not self.exists():
                return []
            with self.using("an answer"):
                return self._delivery_problems
        except UserError as error:
            return [reason(error)]

    def refresh(self) -> None:
        """Makes the next use deliver pending journals again."""
        self._client = None

    def delivered(self, journal: Journal) -> StoredRun:
        """Delivers a journal now, without waiting for the courier, and returns its run."""
        with self.using() as client:
            from ropeway.pipelines.tracking import delivery

            for note in delivery.deliver(client, journal, self.tracking.wait):
                terminal.warn(note)
            return StoredRun.of(client.get_run(journal.receipt()["run_id"]))
