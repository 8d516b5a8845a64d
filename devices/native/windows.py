"""The native kernels that slide a window over NHWC images, as JAX functions with their gradients.

They are oneDNN's convolution, max-pooling, and the two in one for narrow layers such as LeNet5's.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.typing import DTypeLike

from ropeway.devices.native import fusion, library

Pair = tuple[int, int]  # a number for the height, and one for the width
_LARGEST_IMAGE = 2**14  # values, so that a group of images stays in the cache
_FEWEST_IMAGES = 8  # with fewer, most lanes would be idle


class Geometry(NamedTuple):
    """A convolution's or a pooling's sizes, in the order in which geometry.h reads them."""

    batch: int
    input: Pair
    inputs: int  # input channels
    output: Pair
    outputs: int  # output channels
    groups: int
    window: Pair
    strides: Pair
    dilation: Pair
    before: Pair  # the padding before and after each axis
    after: Pair
    bytes: int = 4  # of one value: 4 for float32, and 2 for bfloat16

    @classmethod
    def of(cls, x: Any, y: Any, padding: Sequence[Pair], **window: Any) -> "Geometry":
        before, after = zip(*padding, strict=True)
        sizes = x.shape[0], x.shape[1:3], x.shape[3], y.shape[1:3], y.shape[3]
        return cls(*sizes, **window, before=before, after=after)

    @property
    def is_usual(self) -> bool:
        """Whether no size is 0, no padding is negative, and no window lies wholly in padding."""
        spans = (np.array(self.window) - 1) * self.dilation + 1
        padding = np.array([self.before, self.after])
        return min(jax.tree.leaves(self[:5])) > 0 and ((padding >= 0) & (padding < spans)).all()

    @property
    def numbers(self) -> np.ndarray:
        """The fields as one int64 vector, which is how the C++ code receives them."""
        return np.array(jax.tree.leaves(self), np.int64)

    @property
    def dtype(self) -> DTypeLike:
        return jnp.bfloat16 if self.bytes == 2 else jnp.float32

    @property
    def x(self) -> jax.ShapeDtypeStruct:
        """The shape and type of the input."""
        return jax.ShapeDtypeStruct((self.batch, *self.input, self.inputs), self.dtype)

    @property
    def y(self) -> jax.ShapeDtypeStruct:
        """The shape and type of the output."""
        return jax.ShapeDtypeStruct((self.batch, *self.output, self.outputs), self.dtype)


def convolution_geometry(
    x: ShapedArray, kernel: ShapedArray, y: ShapedArray, **params: Any
) -> Geometry | None:
    """Returns the geometry of a `conv_general_dilated`, or None if oneDNN should not run it."""
    is_plain = {params["batch_group_count"], *params["lhs_dilation"]} == {1}
    if not (is_plain and params["dimension_numbers"] == fusion.NHWC_HWIO):
        return None
    geometry = Geometry.of(
        x,
        y,
        params["padding"],
        groups=params["feature_group_count"],
        window=kernel.shape[:2],
        strides=params["window_strides"],
        dilation=params["rhs_dilation"],
    )
    sizes = (2, 4) if y.dtype == jnp.bfloat16 else (4,)
    forms = (geometry._replace(bytes=size) for size in sizes if geometry.is_usual)
    return next((x for x in forms if _is_usable(x._replace(batch=1))), None)


@functools.cache
def _is_usable(geometry: Geometry) -> bool:
    return library.loaded().is_usable_convolution(geometry.numbers.ctypes)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def convolve(geometry: Geometry, x: Array, kernel: Array) -> Array:
    """Returns the convolution of NHWC images with an HWIO kernel, in the geometry's type."""
    return library.kernel("convolution_forward", geometry.y)(x, kernel, geometry=geometry.numbers)


def _convolve_forward(
    geometry: Geometry, x: Array, kernel: Array
) -> tuple[Array, tuple[Array, Array]]:
    return convolve(geometry, x, kernel), (x, kernel)


def _convolve_backward(
    geometry: Geometry, saved: tuple[Array, Array], dy: Array
) -> tuple[Array, Array]:
    (x, kernel), numbers = saved, geometry.numbers
    wide = jax.ShapeDtypeStruct(kernel.shape, jnp.float32)
    of_input = library.kernel("convolution_input_gradient", x)(dy, kernel, geometry=numbers)
    of_kernel = library.kernel("convolution_kernel_gradient", wide)(x, dy, geometry=numbers)
    return of_input, of_kernel.astype(kernel.dtype)


convolve.defvjp(_convolve_forward, _convolve_backward)


def pooling_geometry(x: ShapedArray, y: ShapedArray, **params: Any) -> Geometry | None:
    """Returns the geometry of a `reduce_window_max`, or None unless it pools NHWC images."""
    window, strides, padding = (
        params[key] for key in ("window_dimensions", "window_strides", "padding")
    )
    ones = *window[::3], *strides[::3], *params["base_dilation"], *params["window_dilation"]
    if x.ndim != 4 or {*ones} != {1} or any(map(any, padding[::3])):
        return None
    geometry = Geometry.of(
        x, y, padding[1:3], groups=1, window=window[1:3], strides=strides[1:3], dilation=(1, 1)
    )
    return geometry if geometry.is_usual else None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def max_pool(geometry: Geometry, x: Array) -> Array:
    """Returns each window's largest value, in float32. XLA's gradient is several times slower."""
    return _pool_forward(geometry, x)[0]


def _pool_forward(geometry: Geometry, x: Array) -> tuple[Array, Array]:
    y, places = library.kernel("pooling_forward", (geometry.y, geometry.y))(
        x, geometry=geometry.numbers
    )
    return y, places


def _pool_backward(geometry: Geometry, places: Array, dy: Array) -> tuple[Array]:
    return (library.kernel("pooling_gradient", geometry.x)(dy, places, geometry=geometry.numbers),)


max_pool.defvjp(_pool_forward, _pool_backward)


def conv_pool(x: Array, kernel: Array, padding: Sequence[Pair]) -> Array:
    """Computes a convolution and its 2×2 max-pooling, with an image in each lane of a vector.

    It leaves large images and small batches to `fusion.conv_pool`, which gives the same result.
    """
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
    return _conv_pool(geometry, x.astype(np.float32), kernel.astype(np.float32)).astype(x.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _conv_pool(geometry: Geometry, x: Array, kernel: Array) -> Array:
    return _conv_pool_forward(geometry, x, kernel)[0]


def _conv_pool_forward(
    geometry: Geometry, x: Array, kernel: Array
) -> tuple[Array, tuple[Array, ...]]:
    lanes = library.loaded().lanes()
    like = jax.ShapeDtypeStruct((-(-len(x) // lanes), *geometry.y.shape[1:], lanes), np.uint8)
    forward = library.kernel("conv_pool_forward", (geometry.y, like))
    y, places = forward(x, kernel, geometry=geometry.numbers)
    return y, (x, kernel, places)


def _conv_pool_backward(
    geometry: Geometry, saved: tuple[Array, ...], dy: Array
) -> tuple[Array, Array]:
    (x, kernel, places), numbers = saved, geometry.numbers
    by_group = jax.ShapeDtypeStruct((len(places), *kernel.shape), np.float32)
    of_kernel = library.kernel("conv_pool_kernel_gradient", by_group)(
        dy, places, x, geometry=numbers
    )
    of_input = library.kernel("conv_pool_input_gradient", x)(dy, places, kernel, geometry=numbers)
    return of_input, of_kernel.sum(axis=0)


_conv_pool.defvjp(_conv_pool_forward, _conv_pool_backward)
