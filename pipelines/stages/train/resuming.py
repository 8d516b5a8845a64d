"""Finds the checkpoint that a run resumes from, and checks that it can resume."""

from contextlib import ExitStack

import optax

from ropeway.conf.schema import ScheduleConfig
from ropeway.errors import UserError
from ropeway.pipelines.data.splits import Dataset
from ropeway.pipelines.reports import terminal
from ropeway.pipelines.system.hashes import digest
from ropeway.pipelines.tracking import shards
from ropeway.pipelines.tracking.identity import differences
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.tracking.stored import StoredRun
from ropeway.pipelines.trained import checkpoints
from ropeway.pipelines.trained.base import Base
from ropeway.pipelines.trained.checkpoints import Checkpoint
from ropeway.pipelines.training.state import TrainState


def checkpoint_to_resume(
    store: Store, run: StoredRun, like: TrainState, base: Base, data: Dataset, total_steps: int
) -> Checkpoint | None:
    """Returns the checkpoint to resume from, or None if there is none.

    It refuses a run whose data has changed, or that has no steps left to take.
    """
    _check_same_data(run, data)
    if (checkpoint := _newest_checkpoint(store, run, like, base)) is None:
        return None
    taken = checkpoint.progress.step
    if taken > total_steps or (taken == total_steps and run.status == "FINISHED"):
        raise UserError(
            f"{run} has taken {taken:,} steps, and would end at {total_steps:,}. "
            "Raise train.epochs or train.steps."
        )
    return checkpoint


def require_same_length(run: StoredRun, total_steps: int) -> None:
    """Refuses another length, for a task whose losses depend on the step."""
    if total_steps != (earlier := int(run.tags.get("train.total_steps", total_steps))):
        raise UserError(
            f"The task of {run} takes `step` or `total_steps`, so its earlier scores hold only for "
            f"{earlier:,} steps. Keep that length, or start a new run with model.pretrained."
        )


def check_new_length(
    run: StoredRun, config: ScheduleConfig, schedule: optax.Schedule, total_steps: int
) -> dict[str, str]:
    """Refuses added steps that would learn nothing. Returns a note if the schedule is cut short."""
    earlier, span = int(run.tags.get("train.total_steps", total_steps)), config.horizon
    if span is None or total_steps == earlier:
        return {}
    last = float(schedule(total_steps - 1))
    if total_steps > earlier and last <= 0:
        raise UserError(
            f"The schedule of {run} reaches a learning rate of 0 by step {span:,}, so the steps "
            f"from there to {total_steps:,} would learn nothing. Add "
            f"schedule.horizon={total_steps} to stretch it, which raises the rate again."
        )
    if total_steps < span and last != float(schedule(span - 1)):
        return {
            "schedule": f"it spans {span:,} steps, so the run ends before it does, at {last:.0%} "
            f"of optimizer.lr. schedule.horizon={total_steps} would shorten it"
        }
    return {}


def _newest_checkpoint(
    store: Store, run: StoredRun, like: TrainState, base: Base
) -> Checkpoint | None:
    """Returns the newest checkpoint that is complete and readable, or None if there is none."""
    for names in reversed(shards.grouped(store.artifact_names(run, checkpoints.FOLDER))):
        if not shards.is_complete(names):
            terminal.warn(
                f"{names[0]} of {run} lacks another host's shards, which `sync` on that host may "
                "still deliver. Going back to before it."
            )
            continue
        with ExitStack() as stack:
            files = [stack.enter_context(store.artifact(run, name)) for name in names]
            try:
                return checkpoints.load(files, like, base)
            except checkpoints.Damaged as error:
                terminal.warn(f"{names[0]} of {run} is damaged ({error}). Going back to before it.")
    return None


def _check_same_data(run: StoredRun, data: Dataset) -> None:
    changed = list(differences(run.tags_under("data.part."), data.part_hashes))
    if run.tags.get("data.columns", columns := digest(data.source.columns)) != columns:
        changed.append("column names")
    if changed and "data.sha256" in run.tags:
        raise UserError(
            f"The data changed since {run} stopped: its {' and '.join(changed)} differ. "
            "Point dataset.path to the original, or start a new run."
        )
