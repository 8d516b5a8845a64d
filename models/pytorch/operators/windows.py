"""PyTorch's operators on images and sequences: convolution, pooling and resizing."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ropeway.models.pytorch.layout import Tensor, channels_first, channels_last, plain
from ropeway.models.pytorch.operators.table import Operator, Table, table

Sizes = Sequence[int]
_CUBIC = -0.75  # PyTorch's coefficient. Pillow's and JAX's is -0.5


def for_each_axis(sizes: Sizes, count: int) -> tuple[int, ...]:
    """Returns a size for each axis, where PyTorch also takes one for all."""
    return tuple(sizes) * (count // len(sizes))


def _convolution(
    x: Tensor,
    weight: Any,
    bias: Array | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    extra: Sizes,
    groups: int,
) -> Tensor:
    """Computes a convolution whose weights are no layer's own, or a transposed one."""
    x, weight = channels_last(x), plain(weight)
    count = weight.ndim - 2
    stride, padding, dilation, extra = (
        for_each_axis(sizes, count) for sizes in (stride, padding, dilation, extra)
    )
    edges, spread = [(n, n) for n in padding], None
    if transposed:  # the weight is [inputs, outputs / groups, ...]
        window = weight.shape[2:]
        weight = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
        weight = jnp.flip(weight.reshape(-1, *weight.shape[2:]), tuple(range(2, weight.ndim - 1)))
        reach = ((np.array(window) - 1) * dilation - padding).tolist()
        edges = [(n, n + more) for n, more in zip(reach, extra, strict=True)]
        stride, spread = (1,) * count, stride
    images = 0, count + 1, *range(1, count + 1)
    numbers = lax.ConvDimensionNumbers(images, (count + 1, count, *range(count)), images)
    kernel = jnp.moveaxis(weight, (0, 1), (-1, -2))
    y = lax.conv_general_dilated(
        x.astype(kernel.dtype), kernel, stride, edges, spread, dilation, numbers, groups
    )
    return channels_first(y if bias is None else y + bias)


def _on_last_axes(function: Callable[..., Array], count: int) -> Operator:
    """Adapts a function of [batch, ..., channels] to an operator on a tensor's last axes."""

    def call(x: Tensor, *args: object) -> Tensor:
        if len(x.shape) == count + 2:
            return channels_first(function(channels_last(x), *args))
        return plain(call(plain(x)[None], *args))[0]

    return call


def _max_pool(
    x: Array, window: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, rounds_up: bool
) -> Array:
    """Returns the largest value of each window."""
    window, stride, padding, dilation = (
        for_each_axis(sizes, x.ndim - 2) for sizes in (window, stride or window, padding, dilation)
    )
    reach = (np.array(window) - 1) * dilation + 1
    edges = _edges(x.shape[1:-1], reach.tolist(), stride, padding, rounds_up)
    sizes = (1, *window, 1), (1, *stride, 1), ((0, 0), *edges, (0, 0))
    lowest = np.array(-np.inf, x.dtype)
    return lax.reduce_window(x, lowest, lax.max, *sizes, window_dilation=(1, *dilation, 1))


def _avg_pool(
    x: Array,
    window: Sizes,
    stride: Sizes,
    padding: Sizes,
    rounds_up: bool,
    counts_padding: bool,
    divisor: int | None = None,
) -> Array:
    """Returns the mean of each window."""
    window, stride, padding = (
        for_each_axis(sizes, x.ndim - 2) for sizes in (window, stride or window, padding)
    )
    edges = _edges(x.shape[1:-1], window, stride, padding, rounds_up)
    sizes = (1, *window, 1), (1, *stride, 1), ((0, 0), *edges, (0, 0))
    sums, counts = lax.reduce_window(x, np.zeros((), x.dtype), lax.add, *sizes), np.ones(())
    for axis, (size, step, edge) in enumerate(zip(window, stride, padding, strict=True), 1):
        starts, margin = np.arange(sums.shape[axis]) * step - edge, edge * counts_padding
        inside = np.minimum(starts + size, x.shape[axis] + margin) - np.maximum(starts, -margin)
        counts = np.multiply.outer(counts, inside)
    return sums / (divisor or counts[..., None].astype(x.dtype))


def _edges(
    sides: Sizes, reach: Sizes, stride: Sizes, padding: Sizes, rounds_up: bool
) -> list[tuple[int, int]]:
    """Returns the padding of each axis. Rounding up adds a window if that starts inside."""
    edges = []
    for side, size, step, edge in zip(sides, reach, stride, padding, strict=True):
        room = side + 2 * edge - size
        more = -room % step * rounds_up
        edges.append((edge, edge + more * (room + more < side + edge)))
    return edges


def _adaptive_pool(reduce: Callable[..., Array], x: Array, sides: Sizes) -> Array:
    """Reduces each of so many windows on each axis. They overlap if they do not divide it."""
    if {*sides} == {1}:
        return reduce(x, tuple(range(1, x.ndim - 1)), keepdims=True)
    for axis, count in enumerate(sides, 1):
        if not (side := x.shape[axis]) % count:
            x = reduce(x.reshape(*x.shape[:axis], count, -1, *x.shape[axis + 1 :]), axis + 1)
        else:
            spans = ((n * side // count, math.ceil((n + 1) * side / count)) for n in range(count))
            x = jnp.stack([reduce(lax.slice_in_dim(x, *s, axis=axis), axis) for s in spans], axis)
    return x


def _resize(
    method: str, x: Array, sides: Sizes | None, aligns_corners: bool, factors: Sequence[float]
) -> Array:
    """Interpolates to the given sides or by the given factors, with one product for each axis."""
    for axis, old in enumerate(x.shape[1:-1], 1):
        new = sides[axis - 1] if sides else int(old * factors[axis - 1])
        step = np.float32(old / new if sides else 1 / factors[axis - 1])
        weights = _interpolation(method, old, new, step, aligns_corners).astype(x.dtype)
        x = jnp.moveaxis(jnp.tensordot(x, weights, (axis, 1)), -1, axis)
    return x


def _smooth_resize(method: str, x: Array, sides: Sizes, *_: object) -> Array:
    """Resizes with antialiasing, which PyTorch and JAX both do as Pillow does."""
    return jax.image.resize(x, (len(x), *sides, x.shape[-1]), method)


def _interpolation(
    method: str, old: int, new: int, step: np.float32, aligns_corners: bool
) -> np.ndarray:
    """Returns the weight [new, old] of each old position in each new one."""
    if method == "nearest":
        return np.eye(old)[(np.arange(new, dtype=np.float32) * step).astype(int).clip(0, old - 1)]
    places = np.linspace(0, old - 1, new) if aligns_corners else (np.arange(new) + 0.5) * step - 0.5
    taps = np.floor(places)[:, None] + np.arange(-1, 3)  # [new, 4]
    gap = np.abs(taps - places[:, None])
    near = ((_CUBIC + 2) * gap - _CUBIC - 3) * gap**2 + 1
    far = (((gap - 5) * gap + 8) * gap - 4) * _CUBIC
    shares = np.where(gap <= 1, near, far) if method == "cubic" else np.maximum(1 - gap, 0)
    return np.einsum("nt,nto->no", shares, np.eye(old)[taps.astype(int).clip(0, old - 1)])


def _pooling(count: int) -> Table:
    """Returns the operators on a tensor's last axes. None stands for indices, which are absent."""
    on_axes = partial(_on_last_axes, count=count)
    largest, adaptive = on_axes(_max_pool), partial(_adaptive_pool, jnp.max)
    linear = ("linear", "bilinear", "trilinear")[count - 1]
    return {
        f"max_pool{count}d": largest,
        f"avg_pool{count}d": on_axes(_avg_pool),
        f"adaptive_avg_pool{count}d": on_axes(partial(_adaptive_pool, jnp.mean)),
        f"adaptive_max_pool{count}d": lambda *given: (on_axes(adaptive)(*given), None),
        f"upsample_{linear}{count}d.vec": on_axes(partial(_resize, "linear")),
        f"upsample_nearest{count}d.vec": on_axes(
            lambda x, sides, factors: _resize("nearest", x, sides, False, factors)
        ),
    }


TABLE = table(
    _pooling(1)
    | _pooling(2)
    | _pooling(3)
    | {
        "convolution": _convolution,
        "upsample_bicubic2d.vec": _on_last_axes(partial(_resize, "cubic"), 2),
        "_upsample_bicubic2d_aa": _on_last_axes(partial(_smooth_resize, "cubic"), 2),
        "_upsample_bilinear2d_aa": _on_last_axes(partial(_smooth_resize, "linear"), 2),
    }
)
