"""Finding out whether a task or a model mixes the examples of a batch.

If it does, a piece of the batch gives another result than its rows do within the whole. A jaxpr
shows which tasks cannot mix. Only the others are run on a few examples, whole and in two pieces.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np

from ropeway.arguments import asks_for
from ropeway.devices.agreement import TOLERANCES, relative_error
from ropeway.devices.replicas import AXIS, Replicas
from ropeway.devices.target import Tree, on_host
from ropeway.pipelines.data.splits import Batch
from ropeway.pipelines.tasks.task import Task
from ropeway.pipelines.training.losses import compute_losses, ratio_of, reduce_terms
from ropeway.pipelines.training.network import Network
from ropeway.pipelines.training.randomness import Randomness
from ropeway.pipelines.training.signs import Signs, signs_of
from ropeway.pipelines.training.state import Weights
from ropeway.pipelines.training.teachers import Lesson, held_arrays, held_shapes

_TRIED_STEPS = 12
_GRADIENT_TOLERANCE = 1e-2  # rounding alone can switch a ReLU


class WithoutDropout(Randomness):
    """Randomness with which a trial shows whether dropout alone makes the difference."""

    def dropout(self, layer: object, inputs: jax.Array, **options: object) -> jax.Array:
        return inputs


@dataclass(frozen=True, eq=False)
class Mixing:
    """The checks of one task and network, in training or in evaluation."""

    network: Network  # in fp32
    task: Task
    lesson: Lesson
    example: Batch  # any batch, for its types
    training: bool
    randomness: type[Randomness] = Randomness

    @cached_property
    def signs(self) -> Signs:
        """Traces the losses, and looks for operations that cross the batch's axis."""

        def results(state: Tree, batch: Batch, randomness: Randomness) -> Tree:
            return self._results(state[0], batch, randomness, held=state[1])

        state = self.network.shapes, held_shapes(self.lesson.teachers or {})
        return signs_of(results, state, self.example)

    def difference(self, weights: Weights, batch: Batch, division: Replicas) -> str | None:
        """Returns the name of a result that changes if a batch is cut in two, or None.

        `division` has two replicas or two microbatches.
        """
        held, weights = held_arrays(self.lesson.teachers or {}), _without_zeros(weights)

        def whole_and_cut(*arguments: Tree) -> Tree:
            return self._in_pieces(Replicas(1), *arguments), self._in_pieces(division, *arguments)

        run = jax.jit(whole_and_cut, compiler_options={"xla_backend_optimization_level": 0})
        steps = [self.lesson.step]
        if self.training and asks_for(self.task.losses, "step"):  # a term may count only for a time
            steps = [0, *np.unique(np.geomspace(1, self.lesson.total_steps, _TRIED_STEPS).round())]
        for step in steps:
            with on_host():
                found = run(weights, batch, {"held": held, "step": np.int32(step)})
            gradients, results = zip(*jax.device_get(found), strict=True)
            for (name, whole), (_, in_pieces) in zip(*map(self._by_name, results), strict=True):
                if _differ(whole, in_pieces, TOLERANCES["fp32"]):
                    return name
            whole, in_pieces = (np.hstack([0, *map(np.ravel, x.values())]) for x in gradients)
            if _differ(whole, in_pieces, _GRADIENT_TOLERANCE):
                return "gradients"
        return None

    def _in_pieces(self, replicas: Replicas, weights: Weights, batch: Batch, given: Tree) -> Tree:
        """Returns the gradients, and the results [pieces, ...] of each piece of a batch."""

        def of_piece(params: Tree, index: Tree, rows: Batch) -> Tree:
            index = index if replicas.microbatches > 1 else 0
            randomness = self.randomness(replicas=replace(replicas, microbatch=index))
            means, *rest = self._results(weights._replace(params=params), rows, randomness, **given)
            # In evaluation, even a mean over the batch counts, as padding would enter it.
            reduce = ratio_of if self.training else lambda term: term.values
            return {name: list(map(reduce, terms)) for name, terms in means.items()}, *rest

        def loss(params: Tree) -> Tree:
            pieces = jax.tree.map(lambda x: x.reshape(replicas.pieces, -1, *x.shape[1:]), batch)
            each = jax.vmap(partial(of_piece, params), axis_name=AXIS)
            results = each(jnp.arange(replicas.pieces), pieces)
            return sum(x.total.mean() for x in results[0]["loss"] if self.training), results

        if not self.training:
            return {}, loss(weights.params)[1]
        return jax.grad(loss, has_aux=True)(weights.params)

    def _results(self, weights: Weights, batch: Batch, random: Randomness, **given: Tree) -> Tree:
        """Returns the means, the other entries and the statistics. Batch norm has its own rules."""
        norms = self.network.batch_statistics
        forward = compute_losses(
            self.network,
            self.task,
            weights,
            batch,
            training=self.training,
            randomness=random,
            lesson=replace(self.lesson, **given),
            frozen=norms,
        )
        losses, statistics = forward.result, forward.statistics
        if self.training:
            return losses.means, {}, {k: x for k, x in statistics.items() if k not in norms}
        return losses.means, losses.totals | losses.per_example, {}

    def _by_name(self, results: Tree) -> Iterator[tuple[str, np.ndarray]]:
        """Yields each result of all pieces, as it would be for the whole batch."""
        means, others, statistics = results
        for name, terms in means.items():
            joined = np.concatenate(list(map(np.ravel, jax.tree.leaves(terms))))
            yield name, reduce_terms(terms, 1)[0] if self.training else joined
        yield from ((name, np.ravel(x)) for name, x in others.items())
        yield from statistics.items()  # [pieces, ...], each of which must equal the whole's


def _differ(whole: np.ndarray, in_pieces: np.ndarray, tolerance: float) -> bool:
    try:
        pair = np.broadcast_arrays(*(np.nan_to_num(np.float64(x)) for x in (whole, in_pieces)))
    except ValueError:
        return True
    return bool(relative_error(pair[1], pair[0]) > tolerance)


def _without_zeros(weights: Weights) -> Weights:
    """Disturbs parameters that start at zero, as they would hide what lies behind them."""
    random = np.random.RandomState(0)
    params = {
        name: x if np.any(x) else random.normal(0, 0.1, x.shape).astype(x.dtype)
        for name, x in weights.params.items()
    }
    return weights._replace(params=params)
