"""The native kernels that multiply matrices, as JAX functions with their gradients.

They are attention, and a dense layer whose kernel is in bfloat16, as a frozen base is.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ropeway.devices.native import library


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def dense(axis: int, x: Array, kernel: Array) -> Array:
    """Computes [rows, inputs] -> [rows, outputs]. `axis` is the kernel's axis of inputs."""
    if x.dtype == kernel.dtype:
        return _half_product(x, 1, kernel, axis)
    result = jax.ShapeDtypeStruct((len(x), kernel.shape[1 - axis]), np.float32)
    return library.kernel("dense_product", result)(x, kernel, axis=np.int64(axis))


def _half_product(a: Array, a_axis: int, b: Array, b_axis: int) -> Array:
    result = jax.ShapeDtypeStruct((a.shape[1 - a_axis], b.shape[1 - b_axis]), a.dtype)
    axes = {"a_axis": np.int64(a_axis), "b_axis": np.int64(b_axis)}
    return library.kernel("dense_half_product", result)(a, b, **axes)


def _dense_forward(axis: int, x: Array, kernel: Array) -> tuple[Array, tuple[Array, Array]]:
    return dense(axis, x, kernel), (x, kernel)


def _dense_backward(axis: int, saved: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    x, kernel = saved
    a, b = (dy, x) if axis else (x, dy)
    # XLA drops this if the kernel is frozen.
    of_kernel = _half_product(a, 0, b, 0) if x.dtype == kernel.dtype else a.T @ b
    return dense(1 - axis, dy, kernel), of_kernel.astype(kernel.dtype)


dense.defvjp(_dense_forward, _dense_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def attend(causal: bool, query: Array, key: Array, value: Array, mask: Array) -> Array:
    """Computes attention, whose gradient computes the scores again instead of keeping them.

    The heads are [batch, length, heads, size]. `mask` is [batch, 1, length, length], or empty.
    """
    forward = library.kernel("attention_forward", jax.typeof(query))
    return forward(query, key, value, mask, causal=causal)


def _attend_forward(causal: bool, *operands: Array) -> tuple[Array, tuple[Array, ...]]:
    return attend(causal, *operands), operands


def _attend_backward(
    causal: bool, operands: tuple[Array, ...], dy: Array
) -> tuple[Array | None, ...]:
    gradient = library.kernel("attention_gradient", [jax.typeof(dy)] * 3)
    of_query, *by_query_head = gradient(dy, *operands, causal=causal)
    batch, length, key_heads, size = operands[1].shape
    shared = (jnp.sum(x.reshape(batch, length, key_heads, -1, size), 3) for x in by_query_head)
    return of_query, *shared, None


attend.defvjp(_attend_forward, _attend_backward)
