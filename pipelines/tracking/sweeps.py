"""What the store holds about a sweep: its last use, its trials, a view of them, and its claims."""

import json
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ropeway.errors import UserError
from ropeway.pipelines.tracking import ui
from ropeway.pipelines.tracking.journal import Journal
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.tracking.stored import (
    ID_TAG,
    TRIALS_FILE,
    VIEW_TAG,
    StoredRun,
    last_used_key,
)


def last_used_tag() -> dict[str, str]:
    """Returns the tag that marks a sweep as the one whose command this user has just typed."""
    return {last_used_key(): f"{time.time():.3f}"}


def trials_of(store: Store, sweep: StoredRun) -> list[StoredRun]:
    """Returns the trials that a sweep ranked, reused ones included.

    For a sweep that has not ended, it returns all of the sweep's child runs too.
    """
    children = list(store.runs(f"tags.`mlflow.parentRunId` = '{sweep.id}'", everywhere=True))
    if TRIALS_FILE not in store.artifact_names(sweep, str(Path(TRIALS_FILE).parent)):
        return children
    trials = set(json.loads(store.text(sweep, TRIALS_FILE)))
    if sweep.has_ranked_its_trials:  # other children were superseded
        children = [run for run in children if run.tags.get(ID_TAG) in trials]
    others = trials - {run.tags.get(ID_TAG) for run in children}
    return children + [run for trial in sorted(others) for run in store.matches(trial)]


def view_of_trials(store: Store, sweep_id: str, swept: Sequence[str]) -> str | None:
    """Returns the route to a view of a sweep's best trials by their swept settings, if it has one.

    The view is saved anew, unless the user has read-only access.
    """

    def run_id(trial: str) -> str:  # a receipt saves a search
        return Journal(store.tracking.dir / trial).receipt().get("run_id") or store.find(trial).id

    sweep = store.find(sweep_id)
    with suppress(UserError):
        if ranked := json.loads(store.text(sweep, TRIALS_FILE))[: ui.LINKED_RUNS]:
            view = ui.view_of([*map(run_id, ranked)], swept, store.find(ranked[0]).goal)
            route = ui.view_route(sweep.experiment_id, sweep.id)
            with store.using("a view of the trials", to_write=True) as client:
                client.set_experiment_tag(sweep.experiment_id, ui.VIEW_PREFIX + sweep.id, view)
                client.set_tag(sweep.id, VIEW_TAG, route)
            return route
    return sweep.tags.get(VIEW_TAG)


class Claims:
    """The claims of one command, whose parent run is written by `journal`.

    A claim is a tag on that run, and counts only while the command is alive. A command sets its tag
    and then looks for rival tags. So if two commands claim a job together, at least one of them
    sees the other, withdraws its claim, and tries again later.
    """

    def __init__(self, store: Store, journal: Journal) -> None:
        self._store, self._journal = store, journal

    def take(self, key: str) -> StoredRun | None:
        """Claims a job and returns None, or returns the parent run of the command that has it."""
        if rival := self._rival(key):
            return rival
        with self._store.using("a claim", to_write=True) as client:
            client.set_tag(self._run_id(), _tag(key), self._journal.id)
        if rival := self._rival(key):
            self.release(key)
        return rival

    def release(self, key: str) -> None:
        """Withdraws this command's claim on a job."""
        with self._store.using("a claim", to_write=True) as client:
            client.delete_tag(self._run_id(), _tag(key))

    def _run_id(self) -> str:
        return self._journal.receipt().get("run_id") or self._store.delivered(self._journal).id

    def _rival(self, key: str) -> StoredRun | None:
        for run in self._store.runs(f"tags.`{_tag(key)}` LIKE '%'"):
            # A continued sweep still has the tags of the command that died. And a claim may have
            # been released between the search and the reading of the run's tags.
            is_current = run.tags.get(_tag(key), "") == run.owner
            if is_current and run.owner != self._journal.id and run.is_alive():
                return run
        return None


def _tag(key: str) -> str:
    return f"claim.{key[:32]}"
