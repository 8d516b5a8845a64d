"""What the store holds about a sweep: when it was last used, its trials, and a view of them."""

import json
import time
from collections.abc import Sequence
from pathlib import Path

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


def save_view(store: Store, sweep_id: str, ranked: Sequence[str], swept: Sequence[str]) -> str:
    """Saves a view of a sweep's best trials by their swept settings, and returns its route.

    The sweep and the `ranked` trials are given by the ids of their first journals.
    """

    def run_id(trial: str) -> str:  # a receipt saves a search
        return Journal(store.tracking.dir / trial).receipt().get("run_id") or store.find(trial).id

    sweep, goal = store.find(sweep_id), store.find(ranked[0]).goal
    view = ui.view_of([run_id(trial) for trial in ranked[: ui.LINKED_RUNS]], swept, goal)
    route = ui.view_route(sweep.experiment_id, sweep.id)
    with store.using("a view of the trials", to_write=True) as client:
        client.set_experiment_tag(sweep.experiment_id, ui.VIEW_PREFIX + sweep.id, view)
        client.set_tag(sweep.id, VIEW_TAG, route)
    return route
