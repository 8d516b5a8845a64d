"""Rare primitives as JAX functions of common ones, so that no back end has to lower them.

A rewrite takes its primitive's operands and parameters. The primitives that it uses are rewritten
in turn. The longer rewrites are in `convolution`, `pooling`, `indexing` and `control`.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ropeway.devices.graph import control, convolution, indexing, pooling
from ropeway.devices.graph.rules import Unsupported, operator
from ropeway.devices.replicas import AXIS

Axes = Sequence[int]


def _integer_pow(x: Array, *, y: int) -> Array:
    if y <= 0:
        return 1 / x**-y if y else jnp.ones_like(x)
    return functools.reduce(lax.mul, [x] * y)


def _select_n(which: Array, *cases: Array) -> Array:
    def select(condition: Array, if_true: Array, if_false: Array) -> Array:
        condition = jnp.broadcast_to(condition, if_true.shape)
        if if_true.dtype == bool:
            return (condition & if_true) | (~condition & if_false)
        return operator("select", condition, if_true, if_false, shape=if_true.shape)

    if which.dtype == bool:
        return select(which, cases[1], cases[0])
    chosen = cases[0]
    for index, case in enumerate(cases[1:], 1):
        chosen = select(which == index, case, chosen)
    return chosen


def _argmax(x: Array, *, axes: Axes, index_dtype: np.dtype) -> Array:
    """Returns the first of equal maxima, which not every back end's own argmax promises."""
    (axis,) = axes
    size = x.shape[axis]
    countdown = np.arange(size, 0, -1, dtype=np.float32).reshape(-1, *[1] * (x.ndim - 1 - axis))
    is_largest = ((x == x.max(axis, keepdims=True)) | (x != x)).astype(np.float32)
    return (size - (is_largest * countdown).max(axis)).astype(index_dtype)


def _order_reversed(x: Array) -> Array:
    """Maps values so that their order is reversed, and the smallest becomes the largest."""
    if jnp.issubdtype(x.dtype, jnp.unsignedinteger):
        return x.dtype.type(jnp.iinfo(x.dtype).max) - x
    return -x


def _rem(x: Array, y: Array) -> Array:
    """Computes the remainder of int32 values, in two rounds, as a float32 quotient is inexact."""
    if x.dtype != np.int32:
        raise Unsupported(f"on {x.dtype}")
    rest, divisor = abs(x), abs(y)
    for shrink in 1 - 2**-20, 1:  # the first quotient must not be too large, or it may overflow
        quotient = rest.astype(np.float32) * shrink / divisor.astype(np.float32)
        rest -= quotient.astype(np.int32) * divisor
    rest = jnp.where(rest < 0, rest + divisor, jnp.where(rest < divisor, rest, rest - divisor))
    return jnp.where(x < 0, -rest, rest)


def _near_zero(x: Array, series: Array, formula: Array) -> Array:
    """Chooses the series for a small x, where the formula would lose x's digits beside 1."""
    return jnp.where(abs(x) < float(jnp.finfo(x.dtype).eps) ** (1 / 3), series, formula)


def _dot_general(
    a: Array,
    b: Array,
    *,
    dimension_numbers: lax.DotDimensionNumbers,
    preferred_element_type: np.dtype | None,
    **_: object,
) -> Array:
    (a_summed, b_summed), (a_batch, b_batch) = dimension_numbers
    dtype = preferred_element_type or a.dtype
    stack = [a.shape[axis] for axis in a_batch]

    def matrices(x: Array, batch: Axes, summed: Axes) -> tuple[Array, list[int], bool]:
        """Returns x as a matrix or a stack of them, the free axes' sizes, and their position.

        The last result says whether the free axes come last. They do if x's last axis is free.
        """
        free = [axis for axis in range(x.ndim) if axis not in (*batch, *summed)]
        free_last = x.ndim - 1 in free
        groups = ([batch] if batch else []) + ([summed, free] if free_last else [free, summed])
        shape = [math.prod(x.shape[axis] for axis in group) for group in groups]
        order = [axis for group in groups for axis in group]
        x_as_float = x.astype(dtype if jnp.issubdtype(dtype, jnp.floating) else np.float32)
        free_sizes = [x.shape[axis] for axis in free]
        return x_as_float.transpose(order).reshape(shape), free_sizes, free_last

    a, rows, a_free_last = matrices(a, a_batch, a_summed)
    b, columns, b_free_last = matrices(b, b_batch, b_summed)
    shape = (*a.shape[:-2], math.prod(rows), math.prod(columns))
    product = operator(
        "matmul", a, b, shape=shape, transpose_a=a_free_last, transpose_b=not b_free_last
    )
    return product.reshape([*stack, *rows, *columns]).astype(dtype)


def _pad(x: Array, fill: Array, *, padding_config: Sequence[tuple[int, int, int]]) -> Array:
    def block(like: Array, axis: int, size: int) -> list[Array]:
        shape = (*like.shape[:axis], size, *like.shape[axis + 1 :])
        return [lax.broadcast(fill, shape)] if size > 0 else []

    for axis, (before, after, between) in enumerate(padding_config):
        size = x.shape[axis]
        if between and size > 1:
            # Each entry is followed by its gap, so the last gap counts towards `after`.
            column = x.reshape(-1, 1, math.prod(x.shape[axis + 1 :]))
            spaced = jnp.concatenate([column, *block(column, 1, between)], 1)
            x = spaced.reshape(*x.shape[:axis], -1, *x.shape[axis + 1 :])
            after -= between
        x = lax.concatenate([*block(x, axis, before), x, *block(x, axis, after)], axis)
        x = lax.slice_in_dim(x, max(-before, 0), x.shape[axis] + min(after, 0), axis=axis)
    return x


def _split(x: Array, *, sizes: Sequence[int], axis: int) -> list[Array]:
    ends = np.cumsum(sizes).tolist()
    return [
        lax.slice_in_dim(x, end - size, end, axis=axis)
        for end, size in zip(ends, sizes, strict=True)
    ]


def _tile(x: Array, *, reps: Sequence[int]) -> Array:
    for axis, count in enumerate(reps):
        x = lax.concatenate([x] * count, axis)
    return x


def is_along_first_axis(**params: object) -> bool:
    """Returns whether a collective with these parameters joins or cuts the first axis."""
    axis = params.get("all_gather_dimension", params.get("scatter_dimension"))
    return bool(params["tiled"]) and not axis


def _all_gather(x: Array, *, axis_size: int, **params: object) -> Array:
    """Rewrites `all_gather` as an all-reduce of each replica's shard, padded with zeros."""
    own = jnp.where(_is_own(x, axis_size, **params), x, 0).astype(jnp.float32)
    return lax.psum(own, AXIS).astype(x.dtype).reshape(-1, *x.shape[1:])


def _reduce_scatter(x: Array, *, axis_size: int, **params: object) -> Array:
    """Rewrites `reduce_scatter` as an all-reduce, of which each replica keeps its shard."""
    shards = lax.psum(x, AXIS).reshape(axis_size, -1, *x.shape[1:])
    return jnp.where(_is_own(x, axis_size, **params), shards, 0).sum(axis=0)


def _is_own(x: Array, count: int, /, **params: object) -> Array:
    if not (is_along_first_axis(**params) and jnp.issubdtype(x.dtype, jnp.floating)):
        raise Unsupported("other than on floats, tiled along the first axis")
    return (jnp.arange(count) == lax.axis_index(AXIS)).reshape(-1, *[1] * x.ndim)


def _same(x: Array, **_: object) -> Array:
    return x


REWRITES: dict[str, Callable[..., Array | list[Array]]] = {
    **dict.fromkeys(("copy", "stop_gradient", "name", "reshard", "sharding_constraint"), _same),
    "add_any": lambda x, y: x + y,
    "ne": lambda x, y: ~(x == y),
    "gt": lambda x, y: y < x,
    "ge": lambda x, y: y <= x,
    "square": lambda x: x * x,
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "integer_pow": _integer_pow,
    "rsqrt": lambda x, **_: 1 / lax.sqrt(x),
    "exp2": lambda x, **_: lax.exp(x * math.log(2)),
    "expm1": lambda x, **_: _near_zero(x, x + x * x / 2, lax.exp(x) - 1),
    "log1p": lambda x, **_: _near_zero(x, x - x * x / 2, lax.log(1 + x)),
    "log2": lambda x, **_: lax.log(x) / math.log(2),
    "erfc": lambda x, **_: 1 - lax.erf(x),
    "ceil": lambda x: -lax.floor(-x),
    "sign": lambda x: (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype),
    "is_finite": lambda x: abs(x) < np.inf,
    "clamp": lambda low, x, high: lax.min(lax.max(x, low), high),
    "rem": _rem,
    "select_n": _select_n,
    "reduce_min": lambda x, *, axes, **_: _order_reversed(_order_reversed(x).max(axes)),
    "reduce_or": lambda x, *, axes, **_: x.astype(np.float32).max(axes) > 0,
    "reduce_and": lambda x, *, axes, **_: ~(~x).any(axes),
    "argmax": _argmax,
    "argmin": lambda x, **params: _argmax(_order_reversed(x), **params),
    "squeeze": lambda x, *, dimensions: x.reshape(np.delete(x.shape, list(dimensions)).tolist()),
    "stack": lambda *xs, axis: lax.concatenate([lax.expand_dims(x, [axis]) for x in xs], axis),
    "unstack": lambda x, *, axis: [
        lax.index_in_dim(x, i, axis, False) for i in range(x.shape[axis])
    ],
    "split": _split,
    "tile": _tile,
    "pad": _pad,
    "dot_general": _dot_general,
    "conv_general_dilated": convolution.convolve,
    "reduce_window_max": functools.partial(pooling.pool, lax.max, -np.inf),
    "reduce_window_min": functools.partial(pooling.pool, lax.min, np.inf),
    "reduce_window_sum": functools.partial(pooling.pool, lax.add, 0),
    "select_and_scatter_add": pooling.max_pool_gradient,
    "gather": indexing.gather,
    "scatter-add": indexing.scatter_add,
    "dynamic_slice": indexing.dynamic_slice,
    "dynamic_update_slice": indexing.dynamic_update_slice,
    "scan": control.scan,
    "cond": control.cond,
    "cumsum": control.cumsum,
    "optimization_barrier": control.barrier,
    "all_gather": _all_gather,
    "reduce_scatter": _reduce_scatter,
}


# Plain versions, by name, of JAX functions that gain their last digits by operations on bits.
PLAIN_BODIES: dict[str, Callable[[Array], Array]] = {"exp_neg_sq": lambda x: lax.exp(-x * x)}
