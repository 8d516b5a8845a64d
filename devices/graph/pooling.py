"""Pooling and its gradients, composed from slices, as back ends hide their gradient kernels."""

import functools
import itertools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core

from ropeway.devices.graph.rules import Unsupported

Sizes = Sequence[int]


def pool(
    combine: Callable[[Array, Array], Array],
    identity: float,
    x: Array,
    *,
    window_dimensions: Sizes,
    window_strides: Sizes,
    padding: Sequence[tuple[int, int]],
    base_dilation: Sizes,
    window_dilation: Sizes,
) -> Array:
    """Rewrites a `reduce_window` as strided slices that are merged with `combine`.

    It takes one axis after the other, so that a k×k window needs 2k slices and not k².
    """
    if not jnp.issubdtype(x.dtype, jnp.floating) and identity:
        raise Unsupported(f"on {x.dtype}")
    config = [(*pair, gap - 1) for pair, gap in zip(padding, base_dilation, strict=True)]
    x = lax.pad(x, np.array(identity, x.dtype), config)
    windows = zip(window_dimensions, window_strides, window_dilation, strict=True)
    for axis, (size, stride, gap) in enumerate(windows):
        starts = x.shape[axis] - (size - 1) * gap
        taps = [lax.slice_in_dim(x, n * gap, n * gap + starts, stride, axis) for n in range(size)]
        x = functools.reduce(combine, taps)
    return x


def max_pool_gradient(
    cotangent: Array,
    x: Array,
    *,
    select_prim: core.Primitive,
    window_dimensions: Sizes,
    window_strides: Sizes,
    padding: Sequence[tuple[int, int]],
) -> Array:
    """Rewrites `select_and_scatter_add`, the gradient of max-pooling, with slices and pads.

    Each window's cotangent goes to its first largest entry, as in XLA.
    """
    shape = x.shape
    x = x if select_prim is lax.ge_p else -x
    x = lax.pad(x, np.array(-np.inf, x.dtype), [(*pair, 0) for pair in padding])
    reach = (np.array(cotangent.shape) - 1) * window_strides + 1
    offsets = list(itertools.product(*map(range, window_dimensions)))
    taps = [lax.slice(x, offset, (offset + reach).tolist(), window_strides) for offset in offsets]
    largest = functools.reduce(lax.max, taps)

    by_tap, unclaimed = [], cotangent
    for tap in taps:
        by_tap.append(unclaimed * (tap == largest).astype(x.dtype))
        unclaimed = unclaimed - by_tap[-1]

    # Move each gradient to its input position, last axis first, as offsets vary fastest there.
    zero = np.zeros((), x.dtype)
    for axis in reversed(range(x.ndim)):
        size, stride = window_dimensions[axis], window_strides[axis]
        placed = []
        for index, gradient in enumerate(by_tap):
            before = index % size - padding[axis][0]
            config = [(0, 0, 0)] * x.ndim
            config[axis] = (before, int(shape[axis] - before - reach[axis]), stride - 1)
            placed.append(lax.pad(gradient, zero, config))
        by_tap = [
            functools.reduce(lax.add, placed[i : i + size]) for i in range(0, len(placed), size)
        ]
    return by_tap[0]


def rounds_up(
    sides: Sizes, window: Sizes, strides: Sizes, padding: Sequence[tuple[int, int]]
) -> bool | None:
    """Returns the `ceil_mode` with which a vendor's pooling gives this padding, or None if neither.

    A vendor's pooling pads both sides alike, by at most half the window, and can round the size of
    its result up.
    """
    before, after = np.transpose(padding)
    if (np.maximum(before, after) > np.array(window) // 2).any():
        return None
    wanted, room = ((sides + before + other - window) for other in (after, before))
    for is_up, steps in (False, room // strides), (True, -(-room // strides)):
        if (room >= 0).all() and (steps == wanted // strides).all():
            return is_up
    return None
