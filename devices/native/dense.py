"""A dense layer whose kernel is in bfloat16, as a frozen base is, or all of which is."""

import functools

import jax
import numpy as np
from jax import Array

from ropeway.devices.native import library


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def product(axis: int, x: Array, kernel: Array) -> Array:
    """[rows, inputs] -> [rows, outputs]. `axis` is the kernel's axis of inputs."""
    if x.dtype == kernel.dtype:
        return _half_product(x, 1, kernel, axis)
    result = jax.ShapeDtypeStruct((len(x), kernel.shape[1 - axis]), np.float32)
    return library.kernel("dense_product", result)(x, kernel, axis=np.int64(axis))


def _half_product(a: Array, a_axis: int, b: Array, b_axis: int) -> Array:
    result = jax.ShapeDtypeStruct((a.shape[1 - a_axis], b.shape[1 - b_axis]), a.dtype)
    axes = {"a_axis": np.int64(a_axis), "b_axis": np.int64(b_axis)}
    return library.kernel("dense_half_product", result)(a, b, **axes)


def _forward(axis: int, x: Array, kernel: Array) -> tuple[Array, tuple[Array, Array]]:
    return product(axis, x, kernel), (x, kernel)


def _backward(axis: int, saved: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    x, kernel = saved
    a, b = (dy, x) if axis else (x, dy)
    # XLA drops this if the kernel is frozen.
    of_kernel = _half_product(a, 0, b, 0) if x.dtype == kernel.dtype else a.T @ b
    return product(1 - axis, dy, kernel), of_kernel.astype(kernel.dtype)


product.defvjp(_forward, _backward)
