"""Cutting a run's steps into chunks, and making the next one while the device is busy."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from ropeway.pipelines.data.splits import Batch
from ropeway.pipelines.training.batches import Batches
from ropeway.pipelines.training.state import StepInputs


class Chunks:
    """The chunks of a run from some step on, each made on a thread before it is asked for."""

    def __init__(
        self, batches: Batches, capacity: int, step: int, pauses: Sequence[int | None]
    ) -> None:
        """A chunk ends at every multiple of each of `pauses`."""
        self.length = 1  # wanted for the chunks that are not yet being made
        self._batches, self._capacity, self._step = batches, capacity, step
        self._pauses = [batches.total_steps, *filter(None, pauses)]
        self._thread = ThreadPoolExecutor(1)  # which ends once this object is gone
        if step < batches.total_steps:
            self._upcoming = self._prefetch()

    def next(self) -> tuple[StepInputs, Batch]:
        chunk = self._upcoming.result()
        if self._step < self._batches.total_steps:
            self._upcoming = self._prefetch()
        return chunk

    def _prefetch(self) -> Future[tuple[StepInputs, Batch]]:
        count = min(
            self.length, self._capacity, *(every - self._step % every for every in self._pauses)
        )
        self._step += count
        return self._thread.submit(self._batches.chunk, range(self._step - count, self._step))
