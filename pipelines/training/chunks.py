"""Cutting a run's steps into chunks, which are made and sent while the device is busy."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from ropeway.devices.target import Program, Sent, send
from ropeway.pipelines.training.batches import Batches


class Chunks:
    """The chunks of a run from some step on. While one runs, the next is sent and a third made."""

    def __init__(
        self, program: Program, batches: Batches, step: int, pauses: Sequence[int | None]
    ) -> None:
        """A chunk ends at every multiple of each of `pauses`."""
        self.length = 1  # wanted for the chunks that are not yet being made
        self._program, self._batches, self._step, self._last_length = program, batches, step, 1
        self._pauses = [batches.total_steps, *filter(None, pauses)]
        self._maker, self._sender = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._upcoming: deque[tuple[Future[Sent], int]] = deque()
        self._prefetch()
        self._prefetch()

    def next(self) -> tuple[Sent, int]:
        """The next chunk once it is on the target, and its number of steps."""
        sending, count = self._upcoming.popleft()
        self._prefetch()
        return sending.result(), count

    def close(self) -> None:
        """Drops the chunks that have not been asked for, and ends the threads."""
        for thread in self._maker, self._sender:
            thread.shutdown(cancel_futures=True)

    def _prefetch(self) -> None:
        if self._step >= self._batches.total_steps:
            return
        capacity = self._program.capacity // self._batches.microbatches
        # A chunk that is much longer than those before it could not be ready when they end.
        self._last_length = min(self.length, capacity, 2 * self._last_length)
        count = min(self._last_length, *(every - self._step % every for every in self._pauses))
        self._step += count
        making = self._maker.submit(self._batches.chunk, range(self._step - count, self._step))
        sending = self._sender.submit(lambda: send(self._program, *making.result()))
        self._upcoming.append((sending, count))
