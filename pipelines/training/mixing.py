"""Finding out whether a task or a model mixes the examples of a batch.

If it does, a piece of the batch gives another result than its rows do within the whole. A jaxpr
shows which tasks cannot mix. Only the others are run on a few examples, whole and in two pieces.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr

from ropeway.devices.agreement import TOLERANCES, relative_error
from ropeway.devices.jaxprs import CALLS, equations_in
from ropeway.devices.replicas import AXIS, Replicas
from ropeway.devices.target import Tree, on_host
from ropeway.pipelines.data.splits import Batch
from ropeway.pipelines.tasks.task import Task
from ropeway.pipelines.training.gathering import GATHERED
from ropeway.pipelines.training.losses import arguments_of, compute_losses, ratio_of, reduce_terms
from ropeway.pipelines.training.network import Network
from ropeway.pipelines.training.randomness import Randomness
from ropeway.pipelines.training.state import Weights
from ropeway.pipelines.training.teachers import Lesson, held_arrays, held_shapes

# A batch of this many rows is traced. It is a prime, so an axis that it divides is the batch's.
_MARK = 509
_TRIED_STEPS = 12
_GRADIENT_TOLERANCE = 1e-2  # rounding alone can switch a ReLU
# Operations that may move values along an axis, with the parameters that name it.
_ALONG = {
    **dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"), "axis"),
    **dict.fromkeys(("sort", "concatenate"), "dimension"),
    "rev": "dimensions",
}
_RESIZING = ("slice", "dynamic_slice", "dynamic_update_slice", "split", "pad", "reduce_window")
_CONTAINERS = (*CALLS, "cond", "while", "scan")


class Signs(NamedTuple):
    """What a jaxpr shows of how a task treats its batch."""

    may_mix: bool = False
    pairs: bool = False  # it makes an array with an entry for each pair of examples
    gathers: bool = False
    draws: bool = False  # the model draws random numbers that differ from piece to piece


@dataclass(frozen=True)
class _MarkedRandomness(Randomness):
    """Randomness that leaves no trace of the batch's order in a jaxpr."""

    keys: Tree = None

    def example_keys(self, rows: int) -> jax.Array:
        return self.keys

    def dropout(self, layer: Any, inputs: jax.Array, **options: Any) -> jax.Array:
        # Its masks follow the rows only if those come first.
        return inputs + jnp.arange(_MARK).sum() if len(inputs) % _MARK else inputs


@dataclass(frozen=True, eq=False)
class Mixing:
    """The checks of one task and network, in training or in evaluation."""

    network: Network  # in fp32
    task: Task
    lesson: Lesson
    example: Batch  # any batch, for its types
    training: bool

    @cached_property
    def signs(self) -> Signs:
        """Traces the losses, and looks for operations that cross the batch's axis."""

        def results(piece: Tree, keys: Tree, weights: Weights, held: Tree, batch: Batch) -> Tree:
            randomness = _MarkedRandomness(piece=piece, keys=keys)
            return self._results(weights, batch, randomness, held=held)

        batch = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((_MARK, *x.shape[1:]), x.dtype), self.example
        )
        keys = jax.eval_shape(lambda: Randomness().example_keys(_MARK))
        held = held_shapes(self.lesson.teachers or {})
        try:
            traced = jax.make_jaxpr(results)(np.int32(0), keys, self.network.shapes, held, batch)
        except Exception:  # it needs another size of batch, perhaps to pair the examples
            return Signs(may_mix=True)
        jaxpr, is_used = dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals))
        equations = list(equations_in(jaxpr.eqns))
        made = (shape for equation in equations for shape in _shapes(equation.outvars))
        pairs = any(math.prod(shape) % _MARK**2 == 0 for shape in made if all(shape))
        gathers = any(equation.params.get("name") == GATHERED for equation in equations)
        has_positions = any(_is_marked(np.shape(x)) for x in traced.consts)
        may_mix = pairs or gathers or has_positions or any(map(_crosses_rows, equations))
        return Signs(may_mix, pairs, gathers, draws=is_used[0])

    def difference(self, weights: Weights, batch: Batch, division: Replicas) -> str | None:
        """Returns the name of a result that changes if a batch is cut in two, or None.

        `division` has two replicas or two microbatches.
        """
        held, weights = held_arrays(self.lesson.teachers or {}), _without_zeros(weights)

        def whole_and_cut(*arguments: Tree) -> Tree:
            return self._in_pieces(Replicas(1), *arguments), self._in_pieces(division, *arguments)

        run = jax.jit(whole_and_cut, compiler_options={"xla_backend_optimization_level": 0})
        steps = [self.lesson.step]
        if self.training and "step" in arguments_of(self.task):  # a term may count only for a time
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
                return "the gradients"
        return None

    def _in_pieces(self, replicas: Replicas, weights: Weights, batch: Batch, given: Tree) -> Tree:
        """Returns the gradients, and the results [pieces, ...] of each piece of a batch."""

        def of_piece(params: Tree, index: Tree, rows: Batch) -> Tree:
            index = index if replicas.microbatches > 1 else 0
            randomness = Randomness(replicas=replace(replicas, microbatch=index))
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


def _shapes(atoms: Sequence[Any]) -> list[tuple[int, ...]]:
    return [x.aval.shape for x in atoms if hasattr(x.aval, "shape")]


def _is_marked(shape: tuple[int, ...]) -> bool:
    return any(side and side % _MARK == 0 for side in shape)


def _crosses_rows(equation: core.JaxprEqn) -> bool:
    """Returns whether an operation may make an example's result depend on the rest of the batch."""
    name, params = equation.primitive.name, equation.params
    given, made = _shapes(equation.invars), _shapes(equation.outvars)
    if any(_is_the_batch_size(x.val) for x in equation.invars if isinstance(x, core.Literal)):
        return True
    if name in _CONTAINERS:  # what is inside is looked at too
        return _is_marked((params.get("length", 0),))
    if name == "iota":
        return _is_marked((params["shape"][params["dimension"]],))
    if name == "random_bits":  # drawn with one key for all rows
        return _is_marked(params["shape"])
    if not any(map(_is_marked, given)):
        return False
    if not all(map(_is_marked, made)):
        return True
    axes: Any = np.ravel(params[_ALONG[name]]) if name in _ALONG else ()
    if name == "gather":
        axes = params["dimension_numbers"].start_index_map
    elif name.startswith("scatter"):
        axes = params["dimension_numbers"].scatter_dims_to_operand_dims
    elif name.startswith(_RESIZING):
        axes = [n for n, side in enumerate(given[0]) if side != made[0][n]]
        axes += [n for n, side in enumerate(params.get("window_dimensions", ())) if side > 1]
    return _is_marked(tuple(given[0][axis] for axis in axes))


def _is_the_batch_size(value: Any) -> bool:
    if np.ndim(value) or not (size := abs(float(value))) or not math.isfinite(size):
        return bool(np.ndim(value)) and _is_marked(np.shape(value))
    multiple = max(size, 1 / size) / _MARK
    return 0.5 < multiple < 1e4 and math.isclose(multiple, round(multiple), rel_tol=1e-6)
