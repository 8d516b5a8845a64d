"""The operators that sum up, rank or normalise a tensor along some axes."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from ropeway.models.pytorch.layout import Tensor, plain
from ropeway.models.pytorch.operators.arithmetic import power
from ropeway.models.pytorch.operators.indexing import sliced
from ropeway.models.pytorch.operators.table import Operator, Table, along_axis, in_order, table

Axes = int | Sequence[int] | None  # None and an empty list both stand for all


def _reduction(function: Callable[..., Array]) -> Operator:
    """Adapts a reduction with NumPy's `axis` and `keepdims`."""
    keeping = along_axis(partial(function, keepdims=True))

    def call(x: Tensor, axes: Axes = None, keepdim: bool = False, **options: object) -> Tensor:
        axes = tuple(jax.tree.leaves(axes) or range(len(x.shape)))
        y = keeping(x, axes, **options)
        return y if keepdim else jnp.squeeze(plain(y), axes)

    return call


def _variance(
    x: Array, axes: Sequence[int], keepdims: bool, correction: float | None = None
) -> Array:
    return jnp.var(x, axes, keepdims=keepdims, correction=1 if correction is None else correction)


def _norm(x: Tensor, order: float, axes: Axes, keepdim: bool, dtype: str | None = None) -> Tensor:
    def norm(x: Array, axes: Sequence[int], keepdims: bool) -> Array:
        if math.isinf(order):
            return (jnp.max if order > 0 else jnp.min)(abs(x), axes, keepdims=keepdims)
        total = power(x if order == 2 else x * jnp.sign(x), order).sum(axes, keepdims=keepdims)
        # The root's slope at 0 is infinite, where PyTorch gives the norm a gradient of 0.
        return jnp.where(total > 0, jnp.where(total > 0, total, 1) ** (1 / order), 0)

    return _reduction(norm)(x, axes, keepdim)


def _with_index(
    value: Operator, index: Operator, x: Array, axis: int, keepdim: bool
) -> tuple[Array, Array]:
    return value(x, axis, keepdims=keepdim), index(x, axis, keepdims=keepdim)


def _top(x: Array, count: int | None, axis: int, largest: bool, *_: object) -> tuple[Array, Array]:
    order = sliced(jnp.argsort(x, axis, descending=largest), axis, 0, count)
    return jnp.take_along_axis(x, order, axis), order


_OVER_AXES: Table = {
    "sum sum.dim_IntList": jnp.sum,
    "mean mean.dim": jnp.mean,
    "prod prod.dim_int": jnp.prod,
    "amax max": jnp.max,
    "amin min": jnp.min,
    "any any.dim any.dims": jnp.any,
    "all all.dim all.dims": jnp.all,
    "var.correction": _variance,
}
_IN_ORDER: Table = {
    "cumsum": jnp.cumsum,
    "argmax": lambda x, axis, keepdim: jnp.argmax(x, axis, keepdims=keepdim),
    "argmin": lambda x, axis, keepdim: jnp.argmin(x, axis, keepdims=keepdim),
    "max.dim": partial(_with_index, jnp.max, jnp.argmax),
    "min.dim": partial(_with_index, jnp.min, jnp.argmin),
    "topk": _top,
    "sort": lambda x, axis, descending: _top(x, None, axis, descending),
    "_softmax": lambda x, axis, _: jax.nn.softmax(x, axis),
    "_log_softmax": lambda x, axis, _: jax.nn.log_softmax(x, axis),
}
TABLE = (
    table(_OVER_AXES, _reduction)
    | table(_IN_ORDER, in_order)
    | table({"linalg_vector_norm": _norm})
)
