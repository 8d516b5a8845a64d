"""A narrow convolution with its 2×2 max-pooling, as LeNet5 has them, with an image in each lane."""

import functools
import math
from collections.abc import Sequence

import jax
import numpy as np
from jax import Array

from ropeway.devices.native import fusion, library
from ropeway.devices.native.geometry import Geometry

_LARGEST_IMAGE = 2**14  # values, so that a group of images stays in the cache
_FEWEST_IMAGES = 8  # with fewer, most lanes would be idle


def conv_pool(x: Array, kernel: Array, padding: Sequence[tuple[int, int]]) -> Array:
    """Returns what `fusion.conv_pool` does, and leaves large images and small batches to that."""
    is_small = math.prod(x.shape[1:]) <= _LARGEST_IMAGE and np.min(padding) >= 0
    if not (
        is_small and len(x) >= _FEWEST_IMAGES and kernel.size and x.dtype.name in library.FLOATS
    ):
        return fusion.conv_pool(x, kernel, padding)
    sides = (np.add(x.shape[1:3], np.sum(padding, axis=1)) - kernel.shape[:2] + 1) // 2
    y, ones = jax.ShapeDtypeStruct((len(x), *sides.tolist(), kernel.shape[3]), x.dtype), (1, 1)
    geometry = Geometry.of(
        x, y, padding, groups=1, window=kernel.shape[:2], strides=ones, dilation=ones
    )
    return _pooled(geometry, x.astype(np.float32), kernel.astype(np.float32)).astype(x.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _pooled(geometry: Geometry, x: Array, kernel: Array) -> Array:
    return _forward(geometry, x, kernel)[0]


def _forward(geometry: Geometry, x: Array, kernel: Array) -> tuple[Array, tuple[Array, ...]]:
    lanes = library.loaded().lanes()
    like = jax.ShapeDtypeStruct((-(-len(x) // lanes), *geometry.y.shape[1:], lanes), np.uint8)
    forward = library.kernel("conv_pool_forward", (geometry.y, like))
    y, places = forward(x, kernel, geometry=geometry.numbers)
    return y, (x, kernel, places)


def _backward(geometry: Geometry, saved: tuple[Array, ...], dy: Array) -> tuple[Array, Array]:
    (x, kernel, places), numbers = saved, geometry.numbers
    by_group = jax.ShapeDtypeStruct((len(places), *kernel.shape), np.float32)
    of_kernel = library.kernel("conv_pool_kernel_gradient", by_group)(
        dy, places, x, geometry=numbers
    )
    of_input = library.kernel("conv_pool_input_gradient", x)(dy, places, kernel, geometry=numbers)
    return of_input, of_kernel.sum(axis=0)


_pooled.defvjp(_forward, _backward)
