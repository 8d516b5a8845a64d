"""Native attention, whose gradient computes the scores again instead of keeping them."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from ropeway.devices.native.library import kernel


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def attend(causal: bool, query: Array, key: Array, value: Array, mask: Array) -> Array:
    """[batch, length, heads, size] -> the same. `mask` is [batch, 1, length, length], or empty."""
    return kernel("attention_forward", jax.typeof(query))(query, key, value, mask, causal=causal)


def _forward(causal: bool, *operands: Array) -> tuple[Array, tuple[Array, ...]]:
    return attend(causal, *operands), operands


def _backward(causal: bool, operands: tuple[Array, ...], dy: Array) -> tuple[Array | None, ...]:
    gradient = kernel("attention_gradient", [jax.typeof(dy)] * 3)
    of_query, *by_query_head = gradient(dy, *operands, causal=causal)
    batch, length, key_heads, size = operands[1].shape
    shared = (jnp.sum(x.reshape(batch, length, key_heads, -1, size), 3) for x in by_query_head)
    return of_query, *shared, None


attend.defvjp(_forward, _backward)
