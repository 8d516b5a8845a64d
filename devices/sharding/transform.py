"""Turning a step on whole arrays into the same step on a sharded state.

The step is traced as it is, backward pass and optimizer included, and then replayed:

- Elementwise operations and sums stay on the shards. That covers most optimizers, and clipping.
- A large array that is only going to be averaged over the replicas is reduce-scattered at once.
- Every other operation gathers its operands, at each use. So an unknown operation can cost
  memory, but never gives a wrong result.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core, source_info_util

from ropeway.devices.jaxprs import (
    CALLS,
    Atom,
    Body,
    aval_of,
    called_jaxpr,
    equations_in,
    interpret,
    is_float,
    is_recomputation,
    scan_counts,
    shape_of,
    unclosed,
)
from ropeway.devices.replicas import AXIS, is_mean, mean_over_replicas
from ropeway.devices.sharding.layout import Shaped, Sharding
from ropeway.devices.sharding.values import (
    Addend,
    Shard,
    Value,
    Whole,
    operands_of,
    own_shard,
    shard_of_sum,
    whole,
    with_array,
    with_barrier,
    without_padding,
)
from ropeway.devices.target import Step, Tree

_ELEMENTWISE = frozenset(
    """abs add add_any and clamp convert_element_type copy div eq exp expm1 ge gt integer_pow
    is_finite le log log1p logistic lt max min mul name ne neg not or pow rsqrt select_n sign sqrt
    square stop_gradient sub tanh""".split()  # noqa: SIM905
)
_REARRANGING = (
    "broadcast_in_dim",
    "convert_element_type",
    "reshape",
    "rev",
    "squeeze",
    "transpose",
)

# For each result: its shard axis if only its mean over the replicas is used, and otherwise None.
Axes = Sequence[int | None]


def on_shards(step: Step, state_shapes: Tree, sharding: Sharding) -> Step:
    """Returns a step that takes and returns one replica's shards of the state."""
    if not sharding:
        return step
    replay, shapes = _Replay(sharding), jax.tree.leaves(state_shapes)

    def sharded_step(state: Tree, shared: Tree, rows: Tree) -> tuple[Tree, Tree]:
        jaxpr, (_, outputs) = jax.make_jaxpr(step, return_shape=True)(state_shapes, shared, rows)
        arguments = [
            *map(replay.from_state, jax.tree.leaves(state), shapes),
            *(Whole(x, varies=False) for x in jax.tree.leaves(shared)),
            *(Whole(x, varies=True) for x in jax.tree.leaves(rows)),
        ]
        results = replay.run(jaxpr, arguments)
        return (
            jax.tree.unflatten(jax.tree.structure(state), map(replay.to_state, results, shapes)),
            jax.tree.unflatten(jax.tree.structure(outputs), map(whole, results[len(shapes) :])),
        )

    return sharded_step


@dataclass(frozen=True)
class _Replay:
    """An interpreter of jaxprs whose values may be shards.

    A rule, such as `_elementwise` or `_sum`, returns None for an equation that it cannot handle.
    """

    sharding: Sharding

    def from_state(self, array: Array, like: Shaped) -> Value:
        """Returns the value of an array that is sharded as the state's array `like` is."""
        axis = self.sharding.axis_of(like)
        return Whole(array, varies=False) if axis is None else Shard(array, axis, like.shape[axis])

    def to_state(self, value: Value, like: Shaped) -> Array:
        """Reverses `from_state`. A value that varies gets its shard from the first replica."""
        if (axis := self.sharding.axis_of(like)) is None:
            return whole(value)
        if value.varies:
            first = jnp.where(lax.axis_index(AXIS) == 0, value.array, 0)
            return shard_of_sum(first, axis, self.sharding).array.astype(like.dtype)
        return own_shard(value, axis, self.sharding).array

    def run(self, body: Body, arguments: Sequence[Value], averaged: Axes = ()) -> list[Value]:
        """Replays a jaxpr on these arguments, and returns its results."""
        wanted = self._only_averaged(unclosed(body), averaged)

        def apply(equation: core.JaxprEqn, inputs: list[Value]) -> list[Value]:
            where, axes = equation.source_info, list(map(wanted.get, equation.outvars))
            scope = source_info_util.current_name_stack() + where.name_stack
            with source_info_util.user_context(where.traceback, name_stack=scope):
                return list(map(self._mean, self._results(equation, inputs, axes), axes))

        return interpret(body, arguments, lambda _, array: Whole(array, varies=False), apply)

    def _only_averaged(self, jaxpr: core.Jaxpr, results: Axes) -> dict[core.Var, int]:
        """Finds the large variables of which only the mean over the replicas is used.

        It returns the axis along which each is sharded.
        """
        operands = [*jaxpr.outvars, *(x for equation in jaxpr.eqns for x in equation.invars)]
        uses = Counter(x for x in operands if isinstance(x, core.Var))
        found: dict[core.Var, int] = {}

        def note(atoms: Sequence[Atom], axes: Axes) -> None:
            for x, axis in zip(atoms, axes, strict=False):
                if axis is not None and isinstance(x, core.Var) and uses[x] == 1:
                    found[x] = axis

        note(jaxpr.outvars, results)
        for equation in reversed(jaxpr.eqns):
            if is_mean(equation):
                note(equation.invars, [self.sharding.axis_of(aval_of(x)) for x in equation.invars])
            elif _widens_floats(equation):
                note(equation.invars, [found.get(equation.outvars[0])])
        return found

    def _mean(self, value: Value, axis: int | None) -> Value:
        if axis is None or not value.varies:
            return value
        total = shard_of_sum(value.array, axis, self.sharding)
        return replace(total, array=total.array / self.sharding.count)

    def _results(self, equation: core.JaxprEqn, inputs: list[Value], axes: Axes) -> list[Value]:
        name, results = equation.primitive.name, None
        all_whole = all(isinstance(x, Whole) for x in inputs)
        if is_mean(equation):
            results = self._means(equation, inputs)
        elif name in CALLS and not (all_whole and set(axes) <= {None}):
            results = self._call(equation, inputs, axes)
        elif name == "scan" and not all_whole:
            results = self._scan(equation, inputs, axes)
        elif not all_whole:
            rule = {"cond": self._cond, "reduce_sum": self._sum}.get(name, self._elementwise)
            results = (
                rule(equation, inputs)
                or self._added(equation, inputs)
                or _deferred(equation, inputs)
            )
        return results or _on_gathered_operands(equation, inputs)

    def _means(self, equation: core.JaxprEqn, inputs: list[Value]) -> list[Value]:
        """Averages over the replicas, by a reduce-scatter for each large array.

        The small arrays share one all-reduce.
        """
        axes = [self.sharding.axis_of(aval_of(x)) for x in equation.invars]
        values = list(map(self._mean, inputs, axes))
        small = [x for x in values if x.varies]
        means = iter(mean_over_replicas(*map(whole, small)) if small else ())
        values = [Whole(next(means), False) if x.varies else x for x in values]
        return [
            with_array(x, x.array.astype(aval_of(atom).dtype)) if _is_plain_shard(x) else x
            for x, atom in zip(values, equation.outvars, strict=True)
        ]

    def _call(self, equation: core.JaxprEqn, inputs: list[Value], axes: Axes) -> list[Value]:
        if is_recomputation(equation):  # as JAX compiles `remat`
            inputs = with_barrier(inputs)
        return self.run(called_jaxpr(equation), inputs, axes)

    def _elementwise(self, equation: core.JaxprEqn, inputs: list[Value]) -> list[Value] | None:
        shards = [x for x in inputs if isinstance(x, Shard)]
        if equation.primitive.name not in _ELEMENTWISE or not shards:
            return None
        shape, axis = shape_of(equation.outvars[0]), shards[0].axis
        if any(x.deferred for x in shards) or any(x.varies for x in inputs):
            return None

        def own(value: Value, atom: Atom) -> Array:
            is_repeated = shape_of(atom)[axis : axis + 1] != (shape[axis],)
            return whole(value) if is_repeated else own_shard(value, axis, self.sharding).array

        (result,) = _evaluate(equation, list(map(own, inputs, equation.invars)))
        return [Shard(result, axis, shape[axis])]

    def _sum(self, equation: core.JaxprEqn, inputs: list[Value]) -> list[Value] | None:
        (x,) = inputs
        if not isinstance(x, Shard) or x.deferred or x.axis not in equation.params["axes"]:
            return None
        return list(map(Addend, _evaluate(equation, [without_padding(x, self.sharding)])))

    def _added(self, equation: core.JaxprEqn, inputs: list[Value]) -> list[Value] | None:
        """Adds addends before their all-reduce, so that a global norm needs only one."""
        if equation.primitive.name != "add" or not is_float(equation.outvars[0]):
            return None
        if any(x.varies or isinstance(x, Shard) for x in inputs):
            return None
        count = self.sharding.count
        terms = [x.array if isinstance(x, Addend) else jnp.divide(x.array, count) for x in inputs]
        return list(map(Addend, _evaluate(equation, terms)))

    def _scan(self, equation: core.JaxprEqn, inputs: list[Value], axes: Axes) -> list[Value]:
        """Replays a scan, gathering each stacked layer and scattering its gradient in the loop."""
        params = equation.params
        first, carried = scan_counts(params)
        end = first + carried
        stays_sharded = [
            n >= end and _is_plain_shard(x) and x.axis > 0 for n, x in enumerate(inputs)
        ]
        gathered = iter(
            operands_of([x for x, s in zip(inputs, stays_sharded, strict=True) if not s])
        )
        values = [
            x if s else Whole(next(gathered), x.varies)
            for x, s in zip(inputs, stays_sharded, strict=True)
        ]
        averaged = [axis - 1 if axis and n >= carried else None for n, axis in enumerate(axes)]
        stacked: list[Value] = []
        varies = _varies(equation, inputs)

        def body(carry: list[Array], rows: list[Array]) -> tuple[list[Array], list[Array]]:
            arguments = [*values[:first], *(Whole(x, varies) for x in carry)]
            arguments += [
                _with_shifted_axis(x, row, -1) for x, row in zip(values[end:], rows, strict=True)
            ]
            results = self.run(params["jaxpr"], arguments, averaged)
            stacked[:] = [
                x if _is_plain_shard(x) else Whole(whole(x), varies) for x in results[carried:]
            ]
            return list(map(whole, results[:carried])), [x.array for x in stacked]

        options = {key: params[key] for key in ("length", "reverse", "unroll")}
        arrays = [x.array for x in values]
        carry, stacks = lax.scan(body, arrays[first:end], arrays[end:], **options)
        return [
            *(Whole(x, varies) for x in carry),
            *(_with_shifted_axis(x, stack, 1) for x, stack in zip(stacked, stacks, strict=True)),
        ]

    def _cond(self, equation: core.JaxprEqn, inputs: list[Value]) -> list[Value] | None:
        """Replays a branch that all replicas take alike, as in `optax.apply_if_finite`."""
        if _varies(equation, inputs):
            return None
        index, *operands = (Whole(x.total, False) if isinstance(x, Addend) else x for x in inputs)
        shapes = list(map(aval_of, equation.outvars))

        def branch(jaxpr: Body) -> Callable[[], list[Array]]:
            return lambda: list(map(self.to_state, self.run(jaxpr, operands), shapes))

        chosen = lax.switch(whole(index), list(map(branch, equation.params["branches"])))
        return list(map(self.from_state, chosen, shapes))


def _on_gathered_operands(equation: core.JaxprEqn, inputs: list[Value]) -> list[Value]:
    """Evaluates an equation on its whole operands, which is right for any primitive."""
    operands, name = operands_of(inputs), equation.primitive.name
    is_total = name == "psum" and AXIS in equation.params["axes"]
    varies = not is_total and _varies(equation, inputs)
    fill = operands[0] if name == "broadcast_in_dim" and not np.ndim(operands[0]) else None
    return [Whole(x, varies, fill) for x in _evaluate(equation, operands)]


def _deferred(equation: core.JaxprEqn, inputs: list[Value]) -> list[Value] | None:
    """Postpones a reshape, cast or similar operation on a shard until the shard is gathered."""
    if equation.primitive.name not in _REARRANGING or not isinstance(x := inputs[0], Shard):
        return None
    return [replace(x, deferred=(*x.deferred, lambda array: _evaluate(equation, [array])[0]))]


def _with_shifted_axis(like: Value, array: Array, by: int) -> Value:
    """Returns `array` in the form of `like`, with `by` more leading axes."""
    if isinstance(like, Shard):
        return Shard(array, like.axis + by, like.size)
    return with_array(like, array)


def _varies(equation: core.JaxprEqn, inputs: list[Value]) -> bool:
    reads_axis_index = (x.primitive is lax.axis_index_p for x in equations_in([equation]))
    return any(x.varies for x in inputs) or any(reads_axis_index)


def _widens_floats(equation: core.JaxprEqn) -> bool:
    if equation.primitive is not lax.convert_element_type_p:
        return False
    return is_float(equation.invars[0]) and equation.params["new_dtype"] == np.float32


def _is_plain_shard(value: Value) -> TypeGuard[Shard]:
    return isinstance(value, Shard) and not value.deferred


def _evaluate(equation: core.JaxprEqn, operands: Sequence[Array]) -> list[Array]:
    """Evaluates one equation as a jaxpr, since JAX's versions bind primitives differently."""
    empty = jax.make_jaxpr(lambda *_: ())(*operands).jaxpr
    unscoped = equation.source_info.replace(name_stack=source_info_util.NameStack())
    alone = equation.replace(invars=empty.invars, source_info=unscoped)  # `run` opens its scope
    jaxpr = empty.replace(eqns=[alone], outvars=equation.outvars)
    return core.jaxpr_as_fun(core.ClosedJaxpr(jaxpr, ()))(*operands)
