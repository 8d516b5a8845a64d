"""Evaluation and prediction over a whole split, on the target. Every example counts once."""

import itertools
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ropeway.devices.replicas import Replicas
from ropeway.devices.shapes import ForAnyShape
from ropeway.devices.target import Sent, Signature, Target, Tree, send
from ropeway.errors import UserError, shape_text
from ropeway.pipelines.data.packing import PackedSplit
from ropeway.pipelines.data.splits import Batch, HostRows, Split
from ropeway.pipelines.data.trimming import Trimming
from ropeway.pipelines.tasks.task import Evaluation, Predictions, Task
from ropeway.pipelines.training.losses import Term, compute_losses, ratio_of, reduce_terms
from ropeway.pipelines.training.network import Network
from ropeway.pipelines.training.programs import LoadedProgram
from ropeway.pipelines.training.randomness import Randomness
from ropeway.pipelines.training.signs import signs_of
from ropeway.pipelines.training.state import Arrays, Weights
from ropeway.pipelines.training.teachers import Lesson, held_arrays, held_shapes

_SORTED_AT_ONCE = 8192  # texts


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


class Evaluator(Inference):
    """Evaluates a task's losses on a split.

    The losses are reduced on the target. Only sums and `PerExample` entries reach the host. With a
    `packed_length`, texts are packed into rows of that length, and `batch_size` counts those.
    """

    def __init__(
        self,
        task: Task,
        target: Target,
        network: Network,
        sample: Split,
        batch_size: int,
        max_steps: int | None = None,
        *,
        lesson: Lesson | None = None,
        is_whole: bool = False,
        packed_length: int | None = None,
        trimming: Trimming | None = None,
    ) -> None:
        taught, self._packed_length = lesson or Lesson(), packed_length

        def reduce(state: Tree, batch: Batch, randomness: Randomness, mask: Tree) -> Tree:
            weights, held = state
            losses = compute_losses(
                network,
                task,
                weights,
                batch,
                randomness=randomness,
                lesson=replace(taught, held=held),
            ).result

            def masked(x: jax.Array) -> jax.Array:
                return x.astype(jnp.float32) * mask.reshape(-1, *[1] * (x.ndim - 1))

            def summed(term: Term) -> Tree:
                unmasked = jnp.ones_like(term.values) if term.weights is None else term.weights
                return ratio_of(Term(term.values, masked(unmasked)), jnp.sum)

            means = {name: list(map(summed, terms)) for name, terms in losses.means.items()}
            totals = {name: masked(x).sum(axis=0) for name, x in losses.totals.items()}
            return means, totals, losses.per_example

        self._teachers = taught.teachers or {}
        state = network.shapes, held_shapes(self._teachers)
        given = reduce, target, state, self._rows(sample), batch_size, max_steps
        super().__init__(*given, is_whole, trimming=trimming)

    def _rows(self, split: Split) -> Any:
        return PackedSplit(split, self._packed_length) if self._packed_length else split

    def outputs(self, state: Tree, split: Split) -> Iterator[tuple[Tree, int]]:
        return super().outputs(state, self._rows(split))

    def __call__(self, weights: Weights, split: Split) -> Evaluation:
        sums, per_example_chunks, state = None, [], (weights, held_arrays(self._teachers))
        in_order, back = self._sorted(split)
        for (*reduced, per_example), remaining in self.outputs(state, in_order):
            chunk_sums = jax.tree.map(lambda x: x.sum(axis=(0, 1), dtype=np.float64), reduced)
            sums = chunk_sums if sums is None else jax.tree.map(np.add, sums, chunk_sums)
            per_example_chunks.append(_by_example(per_example, remaining))
        means, totals = sums or ({}, {})
        scores = {name: reduce_terms(terms, 1) for name, terms in means.items()}
        _, loss_has_weight = scores["loss"]
        if not loss_has_weight:
            raise UserError(
                f"The loss has no weight in any of {len(split):,} examples that are to be scored. "
                "Check their masks, or give the split more examples."
            )
        means = {
            k: float(x[0]) if has_weight else math.nan for k, (x, has_weight) in scores.items()
        }
        return Evaluation(split, means, totals, _concatenate(per_example_chunks, back))


class Predictor(Inference):
    """Computes a task's predictions [examples, ...] for a split."""

    def __init__(
        self,
        task: Task,
        target: Target,
        network: Network,
        sample: Split,
        batch_size: int,
        max_steps: int | None = None,
        *,
        trimming: Trimming | None = None,
    ) -> None:
        def predicted(weights: Weights, batch: Batch, randomness: Randomness, *_: Tree) -> Tree:
            return predict(network, task, weights, batch["inputs"], randomness, batch.get("known"))

        is_whole, state = False, network.shapes
        if not all(type(x).__module__.startswith("ropeway.") for x in (task, network.structure)):
            signs = signs_of(predicted, state, sample.take(np.zeros(1, int)))
            is_whole = signs.may_mix or signs.draws
        given = predicted, target, state, sample, batch_size, max_steps
        super().__init__(*given, is_whole, reads_labels=False, trimming=trimming)

    def stream(self, weights: Weights, split: Split) -> Iterator[Predictions]:
        """Yields the predictions in order, a chunk at a time, so they need not fit in memory."""
        if not self._trimming:
            yield from itertools.starmap(_by_example, self.outputs(weights, split))
            return
        for start in range(0, len(split), _SORTED_AT_ONCE):
            part, back = self._sorted(split.select(slice(start, start + _SORTED_AT_ONCE)))
            yield _concatenate([_by_example(*x) for x in self.outputs(weights, part)], back)

    def __call__(self, weights: Weights, split: Split) -> Predictions:
        return _concatenate(list(self.stream(weights, split)))


def predict(
    network: Network,
    task: Task,
    weights: Weights,
    inputs: Tree,
    randomness: Randomness | None = None,
    known: Arrays | None = None,
) -> Arrays:
    """Returns a task's predictions [rows, ...] for raw inputs [rows, ...]. It is pure."""
    origin, rows = f"{type(task).__name__}.predict", len(jax.tree.leaves(inputs)[0])
    try:
        outputs = network.call(
            task.predict, weights, inputs, randomness=randomness, known=known
        ).result
    except TypeError as error:
        if type(task).predict is not Task.predict:
            raise
        raise UserError(
            f"The model cannot be called with the inputs alone ({str(error).splitlines()[0]}). "
            f"Give {type(task).__name__} a method predict(self, model, inputs)."
        ) from error
    if not isinstance(outputs, dict) or not outputs:
        raise UserError(f"{origin} must return a dict of arrays.")
    for name, x in outputs.items():
        if jnp.shape(x)[:1] != (rows,):
            raise UserError(
                f"{origin} gives {name} as {shape_text(jnp.shape(x)) or 'one number'} for a batch "
                f"of {rows}. Write a predict method that gives a row for each example."
            )
    return outputs


def _by_example(outputs: Arrays, count: int) -> Arrays:
    """Flattens [batches, replicas, rows, ...] to [examples, ...], and keeps the first `count`."""
    return {name: x.reshape(-1, *x.shape[3:])[:count] for name, x in outputs.items()}


def _concatenate(chunks: list[Arrays], order: np.ndarray | slice = slice(None)) -> Arrays:
    return jax.tree.map(lambda *x: np.concatenate(x)[order], *chunks)
