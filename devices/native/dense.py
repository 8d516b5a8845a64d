"""A dense layer in float32 whose kernel is held in bfloat16, as a frozen base is."""

import functools

import jax
import numpy as np
from jax import Array

from ropeway.devices.native import library


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def product(axis: int, x: Array, kernel: Array) -> Array:
    """[rows, inputs] -> [rows, outputs]. `axis` is the kernel's axis of inputs."""
    result = jax.ShapeDtypeStruct((len(x), kernel.shape[1 - axis]), np.float32)
    return library.kernel("dense_product", result)(x, kernel, axis=np.int64(axis))


def _forward(axis: int, x: Array, kernel: Array) -> tuple[Array, tuple[Array, Array]]:
    return product(axis, x, kernel), (x, kernel)


def _backward(axis: int, saved: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    x, kernel = saved
    of_kernel = dy.T @ x if axis else x.T @ dy  # XLA drops it if the kernel is frozen
    return product(1 - axis, dy, kernel), of_kernel.astype(kernel.dtype)


product.defvjp(_forward, _backward)
