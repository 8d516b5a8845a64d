"""oneDNN's convolution as a JAX function, with its two gradients."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ropeway.devices.native import library
from ropeway.devices.native.fusion import NHWC_HWIO
from ropeway.devices.native.geometry import Geometry


def geometry_of(x: Any, kernel: Any, y: Any, **params: Any) -> Geometry | None:
    """Returns the geometry of a `conv_general_dilated`, or None if oneDNN should not run it."""
    is_plain = {params["batch_group_count"], *params["lhs_dilation"]} == {1}
    if not (is_plain and params["dimension_numbers"] == NHWC_HWIO):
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


def _forward(geometry: Geometry, x: Array, kernel: Array) -> tuple[Array, tuple[Array, Array]]:
    return convolve(geometry, x, kernel), (x, kernel)


def _backward(geometry: Geometry, saved: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    x, kernel = saved
    of_input = library.kernel("convolution_input_gradient", x)
    of_kernel = library.kernel(
        "convolution_kernel_gradient", jax.ShapeDtypeStruct(kernel.shape, jnp.float32)
    )
    numbers = geometry.numbers
    return of_input(dy, kernel, geometry=numbers), of_kernel(x, dy, geometry=numbers).astype(
        kernel.dtype
    )


convolve.defvjp(_forward, _backward)
