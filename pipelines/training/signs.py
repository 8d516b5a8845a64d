"""What a jaxpr shows of whether a function mixes the examples of a batch."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr

from ropeway.devices.jaxprs import CALLS, bodies_of, equations_in
from ropeway.devices.target import Tree
from ropeway.pipelines.data.splits import Batch
from ropeway.pipelines.training.gathering import GATHERED
from ropeway.pipelines.training.randomness import Randomness

# A batch of this many rows is traced. It is a prime, so an axis that it divides is the batch's.
_MARK = 509
# Operations that may move values along an axis, with the parameters that name it.
_ALONG = {
    **dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"), "axis"),
    **dict.fromkeys(("sort", "concatenate"), "dimension"),
    "rev": "dimensions",
}
_RESIZING = ("slice", "dynamic_slice", "dynamic_update_slice", "split", "pad", "reduce_window")
_THRESHOLDS = ("max", "min", "clamp", "abs", "sign", "lt", "le", "gt", "ge")
_CONTAINERS = (*CALLS, "cond", "while", "scan")


class Signs(NamedTuple):
    """What a jaxpr shows of how a function treats its batch."""

    may_mix: bool = False
    # It pairs the examples, or sets a threshold on a statistic of them. A trial would not always
    # show that, as such a term may be idle for the initial weights.
    mixes: bool = False
    gathers: bool = False
    draws: bool = False  # the model draws random numbers that differ from piece to piece


@dataclass(frozen=True)
class _MarkedRandomness(Randomness):
    """Randomness that leaves no trace of the batch's order in a jaxpr."""

    keys: Tree = None

    def example_keys(self, rows: int) -> jax.Array:
        return self.keys

    def dropout(self, layer: object, inputs: jax.Array, **options: object) -> jax.Array:
        # Its masks follow the rows only if those come first.
        return inputs + jnp.arange(_MARK).sum() if len(inputs) % _MARK else inputs


def signs_of(
    function: Callable[[Tree, Batch, Randomness], Tree], state: Tree, example: Batch
) -> Signs:
    """Traces `function(state, batch, randomness)`, and looks for operations across the rows."""

    def marked(piece: Tree, keys: Tree, state: Tree, batch: Batch) -> Tree:
        return function(state, batch, _MarkedRandomness(piece=piece, keys=keys))

    batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct((_MARK, *x.shape[1:]), x.dtype), example)
    keys = jax.eval_shape(lambda: Randomness().example_keys(_MARK))
    try:
        traced = jax.make_jaxpr(marked)(np.int32(0), keys, state, batch)
    except Exception:  # it needs another size of batch, perhaps to pair the examples
        return Signs(may_mix=True)
    jaxpr, is_used = dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals))
    equations = list(equations_in(jaxpr.eqns))
    made = (shape for equation in equations for shape in _shapes(equation.outvars))
    pairs = any(math.prod(shape) % _MARK**2 == 0 for shape in made if all(shape))
    gathers = any(equation.params.get("name") == GATHERED for equation in equations)
    has_positions = any(_is_marked(np.shape(x)) for x in traced.consts)
    may_mix = pairs or gathers or has_positions or any(map(_crosses_rows, equations))
    return Signs(may_mix, may_mix and (pairs or _has_threshold(jaxpr)), gathers, draws=is_used[0])


def _has_threshold(jaxpr: core.Jaxpr, given: Iterable[Any] = ()) -> bool:
    """Returns whether a statistic of the batch, such as those `given`, meets a threshold."""
    statistics = {*given}
    for equation in jaxpr.eqns:
        name, operands = equation.primitive.name, equation.invars
        are_statistics = [not isinstance(x, core.Literal) and x in statistics for x in operands]
        has_rows = any(map(_is_marked, _shapes(operands)))
        if any(are_statistics) and not has_rows and name in _THRESHOLDS:
            return True
        for body in bodies_of(equation):
            inside = zip(body.invars[::-1], are_statistics[::-1], strict=False)
            if _has_threshold(body, (x for x, is_one in inside if is_one)):
                return True
        if has_rows or any(are_statistics):
            statistics |= {x for x in equation.outvars if not any(map(_is_marked, _shapes([x])))}
    return False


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
