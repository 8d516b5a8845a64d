"""A program that applies a function to a whole split on the target. Every example counts once."""

import itertools
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import NamedTuple

import jax
import numpy as np

from ropeway.devices.replicas import Replicas
from ropeway.devices.shapes import ForAnyShape
from ropeway.devices.target import Sent, Signature, Target, Tree, send
from ropeway.pipelines.data.splits import Batch, HostRows, Split
from ropeway.pipelines.data.trimming import Trimming
from ropeway.pipelines.training.programs import LoadedProgram
from ropeway.pipelines.training.randomness import Randomness


class Window(NamedTuple):
    """The position of a batch in its split. The last batch is padded with repeated examples."""

    first: Tree  # the index of the batch's first example
    end: Tree  # the number of examples in the split


# (state, a piece [rows, ...], its randomness, a mask [rows] that is False for padding) -> outputs
Function = Callable[[Tree, Batch, Randomness, jax.Array], Tree]


class Inference(LoadedProgram):
    """A program that applies a function to each batch of a split, in order.

    `state` and the split `sample` give only shapes and types. With `is_whole`, which is for a
    function that mixes its examples, a batch is neither divided among the replicas nor padded.
    With a `trimming`, a batch of texts loses its padding.
    """

    def __init__(
        self,
        function: Function,
        target: Target,
        state: Tree,
        sample: Split,
        batch_size: int,
        max_steps: int | None = None,
        is_whole: bool = False,
        reads_labels: bool = True,
        trimming: Trimming | None = None,
    ) -> None:
        replicas = Replicas(1 if is_whole else target.info.replicas)
        self._is_whole, self._reads_labels = is_whole, reads_labels
        self._trimming = None if is_whole else trimming
        self._for_the_rest = cache(
            lambda rows: Inference(function, target, state, sample, rows, 1, True, reads_labels)
        )

        def step(state: Tree, window: Window, batch: Batch) -> tuple[Tree, Tree]:
            piece = window.first + replicas.piece
            randomness = Randomness(replicas=replicas, first_index=window.first, piece=piece)
            rows = len(jax.tree.leaves(batch)[0])
            mask = randomness.example_indices(rows) < window.end
            return state, target.info.rewrite(lambda: function(state, batch, randomness, mask))

        self._host_rows = HostRows(target.info.own_replicas, target.info.replicas)
        self._pieces, self._copies = replicas.count, target.info.replicas // replicas.count
        self.batch_size = math.ceil(batch_size / replicas.count) * replicas.count
        if self._trimming:  # the first program stands for all, so it gets the longest text
            sample = sample.select(np.array([sample.lengths.argmax()]))
        window, batch = jax.tree.map(lambda x: x[0], self.chunk(sample, range(1)))
        load = partial(ForAnyShape, target) if self._trimming else target.load
        super().__init__(load(step, Signature.of(state, window, batch, max_steps)))

    def chunk(self, split: Split, batches: range, start: int = 0) -> tuple[Window, Batch]:
        """Returns the windows [batches] and the examples [batches, batch, ...] of some batches."""
        first, positions = self._positions(split, batches, start)
        window = Window(first, np.full_like(first, len(split)))
        batch = split.take(np.tile(positions, self._copies), self._host_rows)
        if self._trimming:
            batch = self._trimming(batch, self._trimming.shape_of(split, positions))
        return window, {k: x for k, x in batch.items() if self._reads_labels or k != "labels"}

    def _positions(self, split: Split, batches: range, start: int) -> tuple[np.ndarray, np.ndarray]:
        first = np.int32(start) + np.array(batches, np.int32) * np.int32(self.batch_size)
        return first, (first[:, None] + np.arange(self.batch_size)) % len(split)

    def _chunks(self, split: Split, start: int) -> Iterator[range]:
        """Yields the batches from the example `start` on, in runs that one call can take."""

        def shape(batch: int) -> int | None:
            positions = self._positions(split, range(batch, batch + 1), start)[1]
            return self._trimming.shape_of(split, positions) if self._trimming else None

        batches = range(math.ceil((len(split) - start) / self.batch_size))
        runs = ([*x] for _, x in itertools.groupby(batches, shape)) if self._trimming else [batches]
        for run in runs:
            for first in run[:: self.program.capacity]:
                yield range(first, min(first + self.program.capacity, run[-1] + 1))

    def _sorted(self, split: Split) -> tuple[Split, np.ndarray | slice]:
        """Returns a split with texts of one length together, and the index that undoes that."""
        if not self._trimming:
            return split, slice(None)
        order = np.argsort(split.lengths, kind="stable")
        return split.select(order), np.argsort(order)

    def outputs(self, state: Tree, split: Split) -> Iterator[tuple[Tree, int]]:
        """Yields each chunk's outputs [batches, pieces, ...], and how many examples remain.

        That number includes the chunk's own examples, so any rows beyond it are padding.
        """
        rest = len(split) % self.batch_size if self._is_whole else 0
        if end := len(split) - rest:
            yield from self._outputs(state, split.select(slice(end)) if rest else split, 0)
        if rest:
            yield from self._for_the_rest(rest)._outputs(state, split, end)

    def _outputs(self, state: Tree, split: Split, start: int) -> Iterator[tuple[Tree, int]]:
        """Runs the examples from `start` on. The next chunk is sent while one runs."""
        self.compile()
        self.program.write(state)
        chunks = list(self._chunks(split, start))

        def send_chunk(batches: range) -> Sent:
            return send(self.program, *self.chunk(split, batches, start))

        with ThreadPoolExecutor(1) as thread:
            upcoming = None
            for batches, following in itertools.zip_longest(chunks, chunks[1:]):
                run_chunk = upcoming.result() if upcoming else send_chunk(batches)
                if following:
                    upcoming = thread.submit(send_chunk, following)
                outputs = jax.tree.map(lambda x: x[:, : self._pieces], run_chunk())
                yield outputs, len(split) - start - batches[0] * self.batch_size
