"""The operators that make, reshape, slice and index tensors."""

import math
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from ropeway.models.pytorch.layout import ChannelsLast, Tensor, permute
from ropeway.models.pytorch.operators.table import Table, along_axis, in_order, table


def _filled(shape: Sequence[int], value: ArrayLike, dtype: str | None = None) -> Array:
    return jnp.full(shape, value, dtype or np.dtype(jnp.result_type(value)))


def sliced(x: Array, axis: int, start: int | None, end: int | None, step: int = 1) -> Array:
    """Returns a slice along one axis, with the bounds that Python takes."""
    start, end, step = slice(start, end, step).indices(x.shape[axis])
    if (start, end, step) == (0, x.shape[axis], 1):
        return x
    return lax.slice_in_dim(x, start, max(start, end), step, axis % x.ndim)


def _at(axis: int, rank: int, index: slice | None) -> tuple[slice | None, ...]:
    return (slice(None),) * (axis % rank) + (index,)


def _with_slice(
    x: Array, new: Array, axis: int, start: int | None, end: int | None, step: int
) -> Array:
    if step != 1:
        return x.at[_at(axis, x.ndim, slice(start, end, step))].set(new)
    start, end, _ = slice(start, end).indices(x.shape[axis])
    parts = sliced(x, axis, 0, start), new.astype(x.dtype), sliced(x, axis, max(start, end), None)
    return jnp.concatenate(parts, axis)


def _indices(indices: Sequence[Array | None]) -> tuple[Array | slice, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


def _range(start: float, end: float, step: float, dtype: str | None = None) -> Array | np.ndarray:
    if np.dtype(dtype or type(start + end + step)).kind == "i":
        return np.arange(start, end, step, dtype=np.int32)  # see ON_RANGES
    return jnp.arange(start, end, step, dtype)


def _index(x: Array, indices: Sequence[Any]) -> Array:
    """Indexes a tensor. Numbering the examples moves none of them, which a gather would hide."""
    x, sides = jnp.asarray(x), x.shape[: len(indices)]
    if all(isinstance(index, np.ndarray) for index in indices):
        places = np.ravel_multi_index(indices, sides, "wrap")
        if np.array_equal(places.ravel(), np.arange(math.prod(sides))):
            return x.reshape(places.shape + x.shape[len(indices) :])
    rows, *others = indices
    is_each_row = isinstance(rows, np.ndarray) and np.array_equal(rows, np.arange(len(x)))
    if is_each_row and len(others) == 1 and getattr(others[0], "shape", ()) == rows.shape:
        is_chosen = others[0][:, None] % sides[1] == np.arange(sides[1])
        return jnp.where(jnp.expand_dims(is_chosen, range(2, x.ndim)), x, 0).sum(1).astype(x.dtype)
    return x[_indices(indices)]


def _with_indices(x: Array, indices: Sequence[Any], new: Array, adds: bool) -> Array:
    """Writes into a tensor. One number under a mask is a choice, as its count is not known."""
    if (mask := indices[-1]).dtype == bool and not (new.ndim or any(indices[:-1])):
        after = x.ndim - len(indices) + 1 - mask.ndim
        return jnp.where(mask.reshape(mask.shape + (1,) * after), x + new if adds else new, x)
    at = x.at[_indices(indices)]
    return at.add(new) if adds else at.set(new)


def _scatter(method: str, x: Array, axis: int, index: Array, new: Any) -> Array:
    places: list[Any] = [*np.indices(index.shape, sparse=True)]
    places[axis] = index
    new = new[*map(slice, index.shape)] if getattr(new, "ndim", 0) else new
    return getattr(x.at[*places], method)(new)


def _gather(x: Array, axis: int, index: Array, sparse_grad: bool = False) -> Array:
    others = [slice(None if n == axis % x.ndim else size) for n, size in enumerate(index.shape)]
    return jnp.take_along_axis(x[*others], index, axis, mode="clip")


def _embedding(table: Array, ids: Array, padding_id: int, *_: object) -> Array:
    rows = jnp.take(table, ids, axis=0)
    if padding_id < 0:
        return rows
    return jnp.where((ids == padding_id)[..., None], lax.stop_gradient(rows), rows)


def _expand(x: Array, shape: Sequence[int], implicit: bool = False) -> Array:
    own = (1,) * (len(shape) - x.ndim) + x.shape
    return jnp.broadcast_to(
        x, [old if new == -1 else new for old, new in zip(own, shape, strict=True)]
    )


def _squeeze(x: Array, axes: int | Sequence[int]) -> Array:
    return x.squeeze([axis for axis in jax.tree.leaves(axes) if x.ndim and x.shape[axis] == 1])


def _pad(x: Tensor, widths: Sequence[int], value: float) -> Tensor:
    """Pads, or cuts for a negative width. PyTorch lists the last axis first."""
    edges = [(*pair, 0) for pair in zip(widths[::2], widths[1::2], strict=True)]
    edges = [(0, 0, 0)] * (len(x.shape) - len(edges)) + edges[::-1]
    if isinstance(x, ChannelsLast):
        batch, channels, *sides = edges
        return ChannelsLast(lax.pad(x.held, x.held.dtype.type(value), [batch, *sides, channels]))
    return lax.pad(x, np.array(value, x.dtype), edges)


def _join(parts: Sequence[Array], axis: int) -> Array:
    return jnp.concatenate([x for x in parts if x.shape != (0,)] or parts, axis)


def _unfold(x: Array, axis: int, size: int, step: int) -> Array:
    starts = np.arange(0, x.shape[axis] - size + 1, step)
    return jnp.moveaxis(jnp.take(x, starts[:, None] + np.arange(size), axis), axis % x.ndim + 1, -1)


_IN_ORDER: Table = {
    "view _unsafe_view": lambda x, shape: x.reshape(shape),
    "unsqueeze": lambda x, axis: x[_at(axis, x.ndim + 1, None)],
    "squeeze.dim squeeze.dims": _squeeze,
    "expand": _expand,
    "repeat": jnp.tile,
    "flip": jnp.flip,
    "roll": lambda x, shifts, axes: jnp.roll(x, shifts, axes or None),
    "diagonal": jnp.diagonal,
    "unfold": _unfold,
    "select.int": lambda x, axis, index: lax.index_in_dim(x, index, axis % x.ndim, False),
    "slice_scatter": _with_slice,
    "select_scatter": lambda x, new, axis, index: _with_slice(
        x, jnp.expand_dims(new, axis), axis, index, index + 1 or None, 1
    ),
    "index.Tensor": _index,
    "index_put": _with_indices,
    "index_select": lambda x, axis, index: jnp.take(x, index.reshape(-1), axis),
    "gather": _gather,
    "scatter.src scatter.value": partial(_scatter, "set"),
    "scatter_add": partial(_scatter, "add"),
    "embedding": _embedding,
    "full": _filled,
    "scalar_tensor": partial(_filled, ()),
    "empty.memory_format": lambda shape, dtype="float32": jnp.zeros(shape, dtype),
    "empty_permuted empty_strided": lambda shape, _, dtype="float32": jnp.zeros(shape, dtype),
    "arange.start_step": _range,
}
_IN_EITHER_LAYOUT: Table = {
    "python.getitem": operator.getitem,
    "permute": permute,
    "slice.Tensor": along_axis(sliced),
    "cat": along_axis(_join),
    "split_with_sizes": along_axis(
        lambda x, sizes, axis: tuple(jnp.split(x, np.cumsum(sizes)[:-1], axis)), position=2
    ),
    "constant_pad_nd": _pad,
}
TABLE = table(_IN_ORDER, in_order) | table(_IN_EITHER_LAYOUT)
