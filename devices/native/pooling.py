"""Native max-pooling, since XLA computes its gradient several times more slowly."""

import functools
from typing import Any

import jax
from jax import Array

from ropeway.devices.native.geometry import Geometry
from ropeway.devices.native.library import kernel


def geometry_of(x: Any, y: Any, **params: Any) -> Geometry | None:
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
    """Returns each window's largest value, in float32."""
    return _forward(geometry, x)[0]


def _forward(geometry: Geometry, x: Array) -> tuple[Array, Array]:
    y, places = kernel("pooling_forward", (geometry.y, geometry.y))(x, geometry=geometry.numbers)
    return y, places


def _backward(geometry: Geometry, places: Array, dy: Array) -> tuple[Array]:
    return (kernel("pooling_gradient", geometry.x)(dy, places, geometry=geometry.numbers),)


max_pool.defvjp(_forward, _backward)
