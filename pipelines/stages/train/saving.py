"""Decides when checkpoints are taken, and which process writes what."""

import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from types import TracebackType
from typing import Any, Self

import jax
import numpy as np

from ropeway.conf.schema import TrackingConfig, TrainConfig
from ropeway.devices.sharding.layout import LocalShards, Resident
from ropeway.devices.target import TargetInfo, Tree, state_in_place
from ropeway.errors import Interrupted
from ropeway.pipelines.system.array_files import Staging
from ropeway.pipelines.tracking import shards
from ropeway.pipelines.tracking.attachment import shared_run
from ropeway.pipelines.tracking.run import Run
from ropeway.pipelines.trained import checkpoints
from ropeway.pipelines.trained.base import Base
from ropeway.pipelines.trained.checkpoints import Checkpoint
from ropeway.pipelines.training.loop import Progress
from ropeway.pipelines.training.programs import Trainer


@dataclass(frozen=True)
class Writer:
    """Writes this process's checkpoints: whole ones, or its shards if the state spans hosts."""

    run: Run
    info: TargetInfo
    base: Base
    attempt: str | None = None  # set if hosts write shards, and put in their files' names

    def copy(self, trainer: Trainer, progress: Progress) -> Checkpoint:
        """Returns a copy on the host of what this process must write."""
        progress = replace(progress, unlogged=list(progress.unlogged))
        if not self.attempt:
            return Checkpoint(trainer.read(), progress)
        state = state_in_place(trainer.program)._replace(gradients=None, teachers=None)
        local = partial(self._local_shards, trainer.staging)
        if best := progress.best:
            progress.best = replace(best, weights=local(best.weights))
        return Checkpoint(local(state), progress)

    def write(self, checkpoint: Checkpoint, keep: int) -> None:
        """Writes a checkpoint to the run, which keeps only the newest `keep` checkpoints."""
        name = checkpoints.file_name(checkpoint.progress.step)
        if self.attempt:
            name = shards.shard_file_name(
                name, self.attempt, self.info.own_replicas, self.info.replicas
            )
        with self.run.artifact(name, keep=keep) as file:
            checkpoints.save(file, checkpoint, self.run.journal.folder, self.base)

    def _local_shards(self, staging: Staging, tree: Tree) -> Tree:
        """Returns the tree with this process's shards of each array, and without the base."""
        own, sharding = self.base.removed_from(tree), self.info.sharding

        def piece(x: Any) -> Any:
            return sharding.piece(x, self.info.own_replicas)

        def values(x: Any) -> np.ndarray:
            found = x.fetch_own() if isinstance(x, Resident) else piece(np.asarray(x))
            return np.array(found.values if isinstance(found, LocalShards) else found)

        # Arrays without memory of their own give the pieces' shapes.
        like = jax.tree.map(lambda x: piece(np.broadcast_to(x.dtype.type(0), x.shape)), own)
        shapes = jax.tree.map(lambda x: x.values if isinstance(x, LocalShards) else x, like)
        kept = staging.kept(shapes, map(values, jax.tree.leaves(own)))
        return jax.tree.map(
            lambda x, found: replace(x, values=found) if isinstance(x, LocalShards) else found,
            like,
            kept,
        )


@contextmanager
def writer_for(
    run: Run, tracking: TrackingConfig, trainer: Trainer, info: TargetInfo, base: Base
) -> Iterator[Writer | None]:
    """Yields this process's writer, or None if it writes nothing.

    Only a job's first process writes, unless the processes hold different shards.
    """
    if not info.sharding or len(info.own_replicas) == info.replicas:
        yield Writer(run, info, base) if info.leads else None
        return
    with shared_run(run, tracking, trainer.program.agree, leads=info.leads) as (local, attempt):
        yield Writer(local, info, base, attempt)


class Saver:
    """Copies the state between two chunks, and writes it in a thread while training goes on.

    All of a job's processes decide together when to save.
    """

    def __init__(
        self, writer: Writer | None, trainer: Trainer, progress: Progress, train: TrainConfig
    ) -> None:
        self._writer, self._trainer, self._progress, self._train = writer, trainer, progress, train
        self._saved, self._saved_at = (progress.step, progress.validated), time.monotonic()
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] = self._thread.submit(lambda: None)
        self._writing.result()

    def save_if_due(self, signal_number: int) -> None:
        """Saves if enough time or steps have passed. After a signal, it saves and then raises."""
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
            # This is a barrier, as a launcher may kill a writer once another process exits.
            self._trainer.program.agree(0)
            raise Interrupted(signal_number, f"Step {step:,} is saved.")

    def save(self) -> None:
        """Starts writing a checkpoint, unless nothing has changed since the last one."""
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
