"""Evaluation and prediction over a whole split, on the target. Every example counts once."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ropeway.devices.replicas import Replicas
from ropeway.devices.target import Sent, Signature, Target, Tree, send
from ropeway.errors import UserError, shape_text
from ropeway.pipelines.data.packing import PackedSplit
from ropeway.pipelines.data.splits import Batch, HostRows, Split
from ropeway.pipelines.tasks.task import Evaluation, Predictions, Task
from ropeway.pipelines.training.losses import Term, compute_losses, ratio_of, reduce_terms
from ropeway.pipelines.training.network import Network
from ropeway.pipelines.training.programs import LoadedProgram
from ropeway.pipelines.training.randomness import Randomness
from ropeway.pipelines.training.signs import signs_of
from ropeway.pipelines.training.state import Arrays, Weights
from ropeway.pipelines.training.teachers import Lesson, held_arrays, held_shapes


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
    ) -> None:
        replicas = Replicas(1 if is_whole else target.info.replicas)
        self._is_whole, self._reads_labels = is_whole, reads_labels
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
        window, batch = jax.tree.map(lambda x: x[0], self.chunk(sample, range(1)))
        super().__init__(target.load(step, Signature.of(state, window, batch, max_steps)))

    def chunk(self, split: Split, batches: range, start: int = 0) -> tuple[Window, Batch]:
        """Returns the windows [batches] and the examples [batches, batch, ...] of some batches."""
        first = np.int32(start) + np.array(batches, np.int32) * np.int32(self.batch_size)
        positions = (first[:, None] + np.arange(self.batch_size)) % len(split)
        window = Window(first, np.full_like(first, len(split)))
        batch = split.take(np.tile(positions, self._copies), self._host_rows)
        return window, batch if self._reads_labels else {"inputs": batch["inputs"]}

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
        batches = range(math.ceil((len(split) - start) / self.batch_size))
        capacity = self.program.capacity

        def send_chunk(first: int) -> Sent:
            return send(self.program, *self.chunk(split, batches[first:][:capacity], start))

        with ThreadPoolExecutor(1) as thread:
            upcoming = None
            for first in batches[::capacity]:
                run_chunk = upcoming.result() if upcoming else send_chunk(first)
                if first + capacity < len(batches):
                    upcoming = thread.submit(send_chunk, first + capacity)
                outputs = jax.tree.map(lambda x: x[:, : self._pieces], run_chunk())
                yield outputs, len(split) - start - first * self.batch_size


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
        super().__init__(reduce, target, state, self._rows(sample), batch_size, max_steps, is_whole)

    def _rows(self, split: Split) -> Any:
        return PackedSplit(split, self._packed_length) if self._packed_length else split

    def outputs(self, state: Tree, split: Split) -> Iterator[tuple[Tree, int]]:
        return super().outputs(state, self._rows(split))

    def __call__(self, weights: Weights, split: Split) -> Evaluation:
        sums, per_example_chunks, state = None, [], (weights, held_arrays(self._teachers))
        for (*reduced, per_example), remaining in self.outputs(state, split):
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
        return Evaluation(split, means, totals, _concatenate(per_example_chunks))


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
    ) -> None:
        def predicted(weights: Weights, batch: Batch, randomness: Randomness, *_: Tree) -> Tree:
            return predict(network, task, weights, batch["inputs"], randomness)

        is_whole, state = False, network.shapes
        if not all(type(x).__module__.startswith("ropeway.") for x in (task, network.structure)):
            signs = signs_of(predicted, state, sample.take(np.zeros(1, int)))
            is_whole = signs.may_mix or signs.draws
        super().__init__(predicted, target, state, sample, batch_size, max_steps, is_whole, False)

    def stream(self, weights: Weights, split: Split) -> Iterator[Predictions]:
        """Yields the predictions in order, a chunk at a time, so they need not fit in memory."""
        return (_by_example(*chunk) for chunk in self.outputs(weights, split))

    def __call__(self, weights: Weights, split: Split) -> Predictions:
        return _concatenate(list(self.stream(weights, split)))


def predict(
    network: Network,
    task: Task,
    weights: Weights,
    inputs: Tree,
    randomness: Randomness | None = None,
) -> Arrays:
    """Returns a task's predictions [rows, ...] for raw inputs [rows, ...]. It is pure."""
    origin, rows = f"{type(task).__name__}.predict", len(jax.tree.leaves(inputs)[0])
    try:
        outputs = network.call(task.predict, weights, inputs, randomness=randomness).result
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


def _concatenate(chunks: list[Arrays]) -> Arrays:
    return jax.tree.map(lambda *x: np.concatenate(x), *chunks)
