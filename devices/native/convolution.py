"""oneDNN's convolution as a JAX function, with its two gradients."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax

from ropeway.devices.native import library

Pair = tuple[int, int]  # along the height and the width
_NHWC_HWIO = lax.ConvDimensionNumbers((0, 3, 1, 2), (3, 2, 0, 1), (0, 3, 1, 2))


class Geometry(NamedTuple):
    """All the numbers that define a convolution, in the order in which the C++ reads them."""

    batch: int
    input: Pair
    inputs: int  # channels
    output: Pair
    outputs: int
    groups: int
    window: Pair
    strides: Pair
    dilation: Pair
    before: Pair  # the padding
    after: Pair

    @property
    def numbers(self) -> np.ndarray:
        return np.array(jax.tree.leaves(self), np.int64)


def native_form(x: Any, kernel: Any, y: Any, **params: Any) -> Callable[..., Array] | None:
    """Returns what replaces a `conv_general_dilated` of these shapes, if oneDNN is fast at it."""
    is_plain = {params["batch_group_count"], *params["lhs_dilation"]} == {1}
    if not (is_plain and params["dimension_numbers"] == _NHWC_HWIO):
        return None
    before, after = zip(*params["padding"], strict=True)
    geometry = Geometry(
        *(x.shape[0], x.shape[1:3], x.shape[3], y.shape[1:3], y.shape[3]),
        *(params["feature_group_count"], kernel.shape[:2], params["window_strides"]),
        *(params["rhs_dilation"], before, after),
    )
    if not (x.size and y.size and _is_fast(geometry)):
        return None

    def convolution(x: Array, kernel: Array) -> Array:
        # Half precision is multiplied and summed in float32, as XLA does on a CPU.
        return _convolve(x.astype(np.float32), kernel.astype(np.float32), geometry).astype(y.dtype)

    return convolution


@functools.cache
def _is_fast(geometry: Geometry) -> bool:
    spans = (np.array(geometry.window) - 1) * geometry.dilation + 1
    padding = np.array([geometry.before, geometry.after])
    if not ((padding >= 0) & (padding < spans)).all():  # where oneDNN's kernels are little tried
        return False
    return library.loaded().is_fast_convolution(geometry.numbers.ctypes)


def _call(name: str, shape: tuple[int, ...], *operands: Array, geometry: Geometry) -> Array:
    result = jax.ShapeDtypeStruct(shape, np.float32)
    return library.kernel(f"convolution_{name}", result)(*operands, geometry=geometry.numbers)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _convolve(x: Array, kernel: Array, geometry: Geometry) -> Array:
    shape = geometry.batch, *geometry.output, geometry.outputs
    return _call("forward", shape, x, kernel, geometry=geometry)


def _forward(x: Array, kernel: Array, geometry: Geometry) -> tuple[Array, tuple[Array, Array]]:
    return _convolve(x, kernel, geometry), (x, kernel)


def _backward(geometry: Geometry, saved: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    x, kernel = saved
    return (
        _call("input_gradient", x.shape, dy, kernel, geometry=geometry),
        _call("kernel_gradient", kernel.shape, x, dy, geometry=geometry),
    )


_convolve.defvjp(_forward, _backward)
