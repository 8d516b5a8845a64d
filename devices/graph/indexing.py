"""Indexing by computed positions, as reads from and sums into a flat vector."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ropeway.devices.graph.rules import operator

Mode = lax.GatherScatterMode


def gather(
    x: Array,
    indices: Array,
    *,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: Sequence[int],
    mode: Mode,
    fill_value: float | None,
    **_: object,
) -> Array:
    """Rewrites `gather` as a `take` from the flattened operand."""
    positions, in_range = _positions(x.shape, indices, dimension_numbers, slice_sizes)
    taken = operator("take", positions, x.ravel(), shape=positions.shape)
    if mode == Mode.FILL_OR_DROP:
        return jnp.where(in_range, taken, x.dtype.type(fill_value))
    return taken


def scatter_add(
    x: Array,
    indices: Array,
    updates: Array,
    *,
    dimension_numbers: lax.ScatterDimensionNumbers,
    mode: Mode,
    **_: object,
) -> Array:
    """Rewrites `scatter-add` as a `segment_sum` at the positions that a gather would read."""
    numbers = dimension_numbers
    windows = iter(updates.shape[axis] for axis in numbers.update_window_dims)
    single = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    sizes = [1 if axis in single else next(windows) for axis in range(x.ndim)]
    positions, in_range = _positions(
        x.shape, indices, lax.GatherDimensionNumbers(*map(tuple, numbers)), sizes
    )
    if mode != Mode.CLIP:
        updates = jnp.where(in_range, updates, 0)
    sums = operator("segment_sum", positions.ravel(), updates.ravel(), shape=(x.size,))
    return x + sums.reshape(x.shape)


def dynamic_slice(x: Array, *starts: Array, slice_sizes: Sequence[int]) -> Array:
    """Rewrites `dynamic_slice` as a gather whose start is clipped to the operand."""
    axes = tuple(range(x.ndim))
    numbers = lax.GatherDimensionNumbers(axes, (), axes)
    return lax.gather(x, jnp.stack(starts), numbers, slice_sizes, mode=Mode.CLIP)


def dynamic_update_slice(x: Array, update: Array, *starts: Array) -> Array:
    """Rewrites `dynamic_update_slice` as a choice between x and the update, moved into place."""
    is_inside = jnp.ones((), bool)
    for axis, (start, size, update_size) in enumerate(
        zip(starts, x.shape, update.shape, strict=True)
    ):
        if update_size < size:
            places = jnp.arange(size) - jnp.clip(start.astype(np.int32), 0, size - update_size)
            update = jnp.take(update, places, axis, mode="clip")
            is_inside &= ((places >= 0) & (places < update_size)).reshape(
                -1, *[1] * (x.ndim - 1 - axis)
            )
    return jnp.where(is_inside, update, x)


def _positions(
    shape: Sequence[int], indices: Array, numbers: lax.GatherDimensionNumbers, sizes: Sequence[int]
) -> tuple[Array, Array]:
    """Returns each gathered entry's position in the flat operand, and whether it was in range."""
    numbered = jnp.arange(math.prod(shape), dtype=np.int32).reshape(shape)
    # One window stands for all that read the same rows, so this constant has no batch's size in it.
    kept = (*numbers.start_indices_batching_dims, indices.ndim - 1)
    zeros = np.zeros([n if axis in kept else 1 for axis, n in enumerate(indices.shape)], np.int32)
    from_zero = lax.gather(numbered, zeros, numbers, sizes, mode=Mode.CLIP)
    shift, in_range = jnp.zeros(indices.shape[:-1], np.int32), jnp.ones(indices.shape[:-1], bool)
    for column, axis in enumerate(numbers.start_index_map):
        start = lax.index_in_dim(indices, column, -1, keepdims=False).astype(np.int32)
        clipped = jnp.clip(start, 0, shape[axis] - sizes[axis])
        shift += clipped * math.prod(shape[axis + 1 :])
        in_range &= clipped == start
    shift, in_range = (jnp.expand_dims(x, numbers.offset_dims) for x in (shift, in_range))
    return from_zero + shift, in_range
