"""Prefetching: chunks of steps are built and sent to the target while the device is busy."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from ropeway.devices.target import Program, Sent, send
from ropeway.pipelines.training.batches import Batches
from ropeway.pipelines.training.feeding import Feed


class Chunks:
    """A queue of chunks. While one runs, a thread sends the next and another builds a third."""

    def __init__(
        self,
        program: Program,
        batches: Batches,
        step: int,
        pauses: Sequence[int | None],
        batches_change_every: int | None = None,
        feed: Feed = Batches.chunk,
    ) -> None:
        """Starts to prefetch at `step`. A chunk ends at every multiple of each of `pauses`.

        A chunk that starts at a multiple of `batches_change_every` is not prefetched, so that the
        caller can still replace `batches` before asking for that chunk.
        """
        self.batches, self._batches_change_every = batches, batches_change_every
        self.wanted_length = 1  # in steps, for the chunks that are not queued yet
        self._program, self._next_step, self._last_length = program, step, 1
        self._feed = feed
        self._pauses = [batches.total_steps, *filter(None, pauses)]
        self._builder, self._sender = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._upcoming: deque[tuple[Future[Sent], int]] = deque()
        self._prefetch()
        self._prefetch()

    def next(self) -> tuple[Sent, int]:
        """Waits for the next chunk, and returns a function that runs it and its number of steps."""
        if not self._upcoming:
            self._enqueue()
            self._prefetch()
        sending, count = self._upcoming.popleft()
        self._prefetch()
        return sending.result(), count

    def close(self) -> None:
        """Drops the chunks that have not been asked for, and ends the threads."""
        for thread in self._builder, self._sender:
            thread.shutdown(cancel_futures=True)

    def _prefetch(self) -> None:
        every = self._batches_change_every
        batches_may_change = every and self._next_step % every == 0
        if self._next_step < self.batches.total_steps and not batches_may_change:
            self._enqueue()

    def _enqueue(self) -> None:
        capacity = self._program.capacity // self.batches.microbatches
        # Lengths at most double, or a chunk would not be ready when the shorter ones before it end.
        self._last_length = min(self.wanted_length, capacity, 2 * self._last_length)
        count = min(self._last_length, *(every - self._next_step % every for every in self._pauses))
        steps = self.batches.alike(range(self._next_step, self._next_step + count))
        self._next_step += len(steps)
        building = self._builder.submit(self._feed, self.batches, steps)
        sending = self._sender.submit(lambda: send(self._program, *building.result()))
        self._upcoming.append((sending, len(steps)))
