"""A task's losses, predictions and scores for a whole split."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ropeway.devices.target import Target, Tree
from ropeway.errors import UserError, shape_text
from ropeway.pipelines.data.packing import PackedSplit
from ropeway.pipelines.data.splits import Batch, Split
from ropeway.pipelines.data.trimming import Trimming
from ropeway.pipelines.tasks.task import Evaluation, Predictions, Task
from ropeway.pipelines.training.inference import Inference
from ropeway.pipelines.training.losses import Term, compute_losses, ratio_of, reduce_terms
from ropeway.pipelines.training.network import Network
from ropeway.pipelines.training.randomness import Randomness
from ropeway.pipelines.training.signs import signs_of
from ropeway.pipelines.training.state import Arrays, Weights
from ropeway.pipelines.training.teachers import Lesson, held_arrays, held_shapes

_SORTED_AT_ONCE = 8192  # texts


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

        def reduce(state: Tree, batch: Batch, randomness: Randomness, mask: jax.Array) -> Tree:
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


@dataclass(frozen=True, eq=False)
class Scorer:
    """Scores weights on a split. It makes predictions only if there are `user_metrics`."""

    task: Task
    evaluator: Evaluator
    predictor: Callable[[], Predictor]
    user_metrics: Mapping[str, Callable[..., float]] = field(default_factory=dict)

    def __call__(self, weights: Weights, split: Split) -> dict[str, float]:
        return self.scores(weights, self.evaluate(weights, split))

    def evaluate(self, weights: Weights, split: Split) -> Evaluation:
        """Returns what the task's losses give for a split, with any correction of the task's."""
        evaluation = self.evaluator(weights, split)
        return self.task.refined(evaluation, lambda: self.predictor().stream(weights, split))

    def scores(self, weights: Weights, evaluation: Evaluation) -> dict[str, float]:
        """Returns an evaluation's scores: the loss first, then the task's metrics in order."""
        unordered, split = evaluation.means | self.task.scores(evaluation), evaluation.split
        order = ("loss", *self.task.directions, *unordered)
        scores = {name: unordered[name] for name in order if name in unordered}
        if self.user_metrics:
            arguments = self.task.metric_arguments(split, self.predictor()(weights, split))
            named = {} if split.examples.weights is None else {"sample_weight": split.weights}
            scores |= {name: x(*arguments, **named) for name, x in self.user_metrics.items()}
        return {name: float(score) for name, score in scores.items()}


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
