"""Finding a user's newest sweep in the store, and its best trial."""

import json
import re
import time
from typing import TYPE_CHECKING

from ropeway.errors import UserError
from ropeway.pipelines.reports import terminal
from ropeway.pipelines.tracking import liveness
from ropeway.pipelines.tracking.stored import BEST_TAG, TRIALS_FILE, WEIGHTS_TAG, StoredRun

if TYPE_CHECKING:
    from ropeway.pipelines.tracking.store import Store


def last_used_tag() -> dict[str, str]:
    """Returns the tag that marks a sweep as the one whose command this user has just typed."""
    user = re.sub(r"\W", "_", liveness.user_name())
    return {f"sweep.last_used.{user}": f"{time.time():.3f}"}


def newest_sweep(store: "Store") -> StoredRun:
    """Returns the sweep whose command this user typed last, which may have continued an old one."""
    (key,), user = last_used_tag(), liveness.user_name()
    sweeps = store.runs("tags.`sweep.key` LIKE '%'")
    if used := [run for run in sweeps if key in run.tags or run.tags.get("mlflow.user") == user]:
        return store.settled(max(used, key=lambda run: float(run.tags.get(key, run.started))))
    raise UserError(
        f"You have no sweep in tracking.experiment={store.tracking.experiment} of {store.name}. "
        "Check both, or name a run."
    )


def best_trial(store: "Store") -> StoredRun:
    """Returns the run that `best` means, and prints its name.

    If the best trial is a pipeline, this is the run that trained its weights.
    """
    sweep = newest_sweep(store)
    if sweep.status in ("RUNNING", "KILLED"):
        raise UserError(
            f"best is a trial of your newest sweep, and {sweep} has not come to its end. "
            "Let its command finish, or name a run."
        )
    if not sweep.tags.get(BEST_TAG):
        raise UserError(
            f"best is a trial of your newest sweep, and no finished trial of {sweep} has a "
            "validation score that can rank it. Name a run."
        )
    trial = store.find(json.loads(store.text(sweep, TRIALS_FILE))[0])
    run = store.find(trial.tags[WEIGHTS_TAG]) if WEIGHTS_TAG in trial.tags else trial
    terminal.say(f"The best trial of {sweep} is {run}, with {sweep.tags[BEST_TAG]}.")
    return run
