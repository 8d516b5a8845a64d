"""When checkpoints are taken, and finding the one to resume from."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from types import TracebackType
from typing import Self

import optax

from ropeway.conf.schema import ScheduleConfig, TrainConfig
from ropeway.errors import Interrupted, UserError
from ropeway.pipelines import terminal
from ropeway.pipelines.data.splits import Dataset
from ropeway.pipelines.identity import differences, digest
from ropeway.pipelines.tracking.run import Run
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.tracking.stored import StoredRun
from ropeway.pipelines.training.loop import Progress
from ropeway.pipelines.training.programs import Trainer
from ropeway.pipelines.training.state import TrainState
from ropeway.pipelines.weights import checkpoints
from ropeway.pipelines.weights.base import Base
from ropeway.pipelines.weights.checkpoints import Checkpoint


class Saver:
    """Copies the state between two chunks, and writes it while training goes on."""

    def __init__(
        self,
        run: Run,
        trainer: Trainer,
        progress: Progress,
        train: TrainConfig,
        base: Base,
        *,
        writes: bool,
    ) -> None:
        """Of a job's processes one `writes`, and all decide together when."""
        self._writes, self._base = writes, base
        self._run, self._trainer, self._progress, self._train = run, trainer, progress, train
        self._saved, self._saved_at = (progress.step, progress.validated), time.monotonic()
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] = self._thread.submit(lambda: None)

    def save_if_due(self, signal_number: int) -> None:
        """After a signal, it saves and then raises."""
        step, train = self._progress.step, self._train
        is_time = (
            self._writes
            and time.monotonic() - self._saved_at >= train.checkpoint_seconds
            and self._writing.done()
        )
        by_time, signal_number = self._trainer.program.agree(is_time, signal_number)
        by_step = train.checkpoint_every and step % train.checkpoint_every == 0
        if by_time or by_step or signal_number:
            self.save()
        if signal_number or self._writing.done():
            self._writing.result()
        if signal_number:
            self._trainer.program.agree(
                0
            )  # a launcher may kill the writer once another process exits
            raise Interrupted(signal_number, f"Step {step:,} is saved.")

    def save(self) -> None:
        progress = self._progress
        if (progress.step, progress.validated) == self._saved or not self._writes:
            return
        self._writing.result()
        copy = Checkpoint(self._trainer.read(), replace(progress, unlogged=list(progress.unlogged)))
        self._writing = self._thread.submit(self._write, copy)
        self._saved, self._saved_at = (progress.step, progress.validated), time.monotonic()

    def _write(self, checkpoint: Checkpoint) -> None:
        name = checkpoints.file_name(checkpoint.progress.step)
        with self._run.artifact(name, keep=self._train.checkpoints_kept) as file:
            checkpoints.save(file, checkpoint, self._run.journal.folder, self._base)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, _error: object, _traceback: TracebackType | None) -> None:
        self._thread.shutdown()
        if kind is None:
            self._writing.result()


def checkpoint_to_resume(
    store: Store, run: StoredRun, like: TrainState, base: Base, data: Dataset, total_steps: int
) -> Checkpoint | None:
    """Where a run goes on from. It is refused if its data has changed or it has no step left."""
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
    """The newest whole one, or None if the run stopped before its first."""
    names = sorted(store.artifact_names(run, checkpoints.FOLDER), reverse=True)
    for name in names:
        with store.artifact(run, name) as file:
            try:
                return checkpoints.load(file, like, base)
            except checkpoints.Damaged as error:
                terminal.warn(f"{name} of {run} is damaged ({error}). Going back to before it.")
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
