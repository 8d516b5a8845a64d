"""When checkpoints are taken, and which process writes what."""

import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import TracebackType
from typing import Any, Self

import jax
import numpy as np

from ropeway.conf.schema import TrackingConfig, TrainConfig
from ropeway.devices.sharding.layout import Piece, Resident
from ropeway.devices.target import TargetInfo, Tree, state_in_place
from ropeway.errors import Interrupted
from ropeway.pipelines.tracking import parts
from ropeway.pipelines.tracking.attachment import shared_run
from ropeway.pipelines.tracking.run import Run
from ropeway.pipelines.training.loop import Progress
from ropeway.pipelines.training.programs import Trainer
from ropeway.pipelines.weights import checkpoints
from ropeway.pipelines.weights.base import Base
from ropeway.pipelines.weights.checkpoints import Checkpoint


@dataclass(frozen=True)
class Writer:
    """Writes this process's checkpoints: whole ones, or its part of each if hosts share them."""

    run: Run
    info: TargetInfo
    base: Base
    attempt: str | None = None  # which the parts have in their names

    def copy(self, trainer: Trainer, progress: Progress) -> Checkpoint:
        """What is to be written, on the host."""
        progress = replace(progress, unlogged=list(progress.unlogged))
        if not self.attempt:
            return Checkpoint(trainer.read(), progress)
        state = state_in_place(trainer.program)._replace(gradients=None)
        if best := progress.best:
            progress.best = replace(best, weights=self._own(best.weights))
        return Checkpoint(self._own(state), progress)

    def write(self, checkpoint: Checkpoint, keep: int) -> None:
        name = checkpoints.file_name(checkpoint.progress.step)
        if self.attempt:
            name = parts.part_name(name, self.attempt, self.info.own_replicas, self.info.replicas)
        save = checkpoints.save if self.info.leads else checkpoints.save_shards
        with self.run.artifact(name, keep=keep) as file:
            save(file, checkpoint, self.run.journal.folder, self.base)

    def _own(self, tree: Tree) -> Tree:
        def own(x: Any) -> Piece | np.ndarray:
            if isinstance(x, Resident):
                return x.fetch_own()
            lasting = x if isinstance(x, np.ndarray) else np.array(x)
            return self.info.sharding.piece(lasting, self.info.own_replicas)

        return jax.tree.map(own, self.base.taken_from(tree))


@contextmanager
def writer_for(
    run: Run, tracking: TrackingConfig, trainer: Trainer, info: TargetInfo, base: Base
) -> Iterator[Writer | None]:
    """Of a job's processes the first writes, unless each holds other shards."""
    if not info.sharding or len(info.own_replicas) == info.replicas:
        yield Writer(run, info, base) if info.leads else None
        return
    with shared_run(run, tracking, trainer.program.agree, leads=info.leads) as (own, attempt):
        yield Writer(own, info, base, attempt)


class Saver:
    """Copies the state between two chunks, and writes it while training goes on."""

    def __init__(
        self, writer: Writer | None, trainer: Trainer, progress: Progress, train: TrainConfig
    ) -> None:
        """All of a job's processes decide together when."""
        self._writer, self._trainer, self._progress, self._train = writer, trainer, progress, train
        self._saved, self._saved_at = (progress.step, progress.validated), time.monotonic()
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] = self._thread.submit(lambda: None)
        self._writing.result()
        if writer:
            self._thread.submit(checkpoints.orbax)  # its import then overlaps with training

    def save_if_due(self, signal_number: int) -> None:
        """After a signal, it saves and then raises."""
        step, train = self._progress.step, self._train
        is_time = (
            self._writer is not None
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
            # A launcher may kill a writer once another process exits.
            self._trainer.program.agree(0)
            raise Interrupted(signal_number, f"Step {step:,} is saved.")

    def save(self) -> None:
        progress = self._progress
        if (progress.step, progress.validated) == self._saved or not self._writer:
            return
        self._writing.result()
        copy = self._writer.copy(self._trainer, progress)
        self._writing = self._thread.submit(self._writer.write, copy, self._train.checkpoints_kept)
        self._saved, self._saved_at = (progress.step, progress.validated), time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, _error: object, _traceback: TracebackType | None) -> None:
        self._thread.shutdown()
        if kind is None:
            self._writing.result()
