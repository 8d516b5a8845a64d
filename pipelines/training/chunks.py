"""Cutting a run's steps into chunks, which are made and sent while the device is busy."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from ropeway.devices.target import Program, Sent, send
from ropeway.pipelines.training.batches import Batches


class Chunks:
    """The chunks of a run from some step on. While one runs, the next is sent and a third made."""

    def __init__(
        self,
        program: Program,
        batches: Batches,
        step: int,
        pauses: Sequence[int | None],
        waits_every: int | None = None,
    ) -> None:
        """A chunk ends at every multiple of each of `pauses`.

        One that starts at a multiple of `waits_every` is not made before it is asked for, so that
        `batches` can still be replaced.
        """
        self.batches, self._waits_every = batches, waits_every
        self.length = 1  # wanted for the chunks that are not yet being made
        self._program, self._step, self._last_length = program, step, 1
        self._pauses = [batches.total_steps, *filter(None, pauses)]
        self._maker, self._sender = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._upcoming: deque[tuple[Future[Sent], int]] = deque()
        self._prefetch()
        self._prefetch()

    def next(self) -> tuple[Sent, int]:
        """The next chunk once it is on the target, and its number of steps."""
        if not self._upcoming:
            self._make()
            self._prefetch()
        sending, count = self._upcoming.popleft()
        self._prefetch()
        return sending.result(), count

    def close(self) -> None:
        """Drops the chunks that have not been asked for, and ends the threads."""
        for thread in self._maker, self._sender:
            thread.shutdown(cancel_futures=True)

    def _prefetch(self) -> None:
        must_wait = self._waits_every and self._step % self._waits_every == 0
        if self._step < self.batches.total_steps and not must_wait:
            self._make()

    def _make(self) -> None:
        capacity = self._program.capacity // self.batches.microbatches
        # A chunk that is much longer than those before it could not be ready when they end.
        self._last_length = min(self.length, capacity, 2 * self._last_length)
        count = min(self._last_length, *(every - self._step % every for every in self._pauses))
        self._step += count
        making = self._maker.submit(self.batches.chunk, range(self._step - count, self._step))
        sending = self._sender.submit(lambda: send(self._program, *making.result()))
        self._upcoming.append((sending, count))
