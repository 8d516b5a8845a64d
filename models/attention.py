"""The self-attention that the transformers share."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ropeway.errors import UserError

small_init = nnx.initializers.normal(0.02)

# Jitted, it is one equation of a trace, which a target can replace by its own fused kernel.
_attention = jax.jit(jax.nn.dot_product_attention, static_argnames="is_causal")


class KeyValues(NamedTuple):
    """One layer's cache of the positions so far, each [batch, capacity, kv_heads, head_size]."""

    keys: jax.Array
    values: jax.Array


class SelfAttention(nnx.Module):
    """Multi-head attention, in which groups of query heads may share a key and value head."""

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        kv_heads: int | None = None,
        head_size: int | None = None,
        causal: bool = False,
        rope_base: float | None = None,
        use_bias: bool = False,
        init: nnx.Initializer = small_init,
        rngs: nnx.Rngs,
    ) -> None:
        self.kv_heads, self.head_size = kv_heads or heads, head_size or width // heads
        self.causal, self.rope_base = causal, rope_base
        if not head_size and width % heads:
            raise UserError(
                f"model.width={width} does not divide among model.heads={heads}. Change one."
            )
        if heads % self.kv_heads:
            raise UserError(
                f"model.heads={heads} does not divide among model.kv_heads={kv_heads}. Change one."
            )
        if rope_base and self.head_size % 2:
            raise UserError(
                f"Rotary positions need heads of an even size, and these have {self.head_size}. "
                "Change model.width, model.heads or model.head_size."
            )

        def linear(inputs: int, outputs: int) -> nnx.Linear:
            return nnx.Linear(inputs, outputs, use_bias=use_bias, kernel_init=init, rngs=rngs)

        self.query = linear(width, heads * self.head_size)
        self.key = linear(width, self.kv_heads * self.head_size)
        self.value = linear(width, self.kv_heads * self.head_size)
        self.output = linear(heads * self.head_size, width)

    def __call__(self, x: jax.Array) -> jax.Array:
        """[batch, length, width] -> [batch, length, width]"""
        query, key, value = self._heads(x, jnp.arange(x.shape[1]))
        mixed = _attention(query, key, value, is_causal=self.causal)  # as the query
        return self.output(mixed.reshape(*x.shape[:2], -1))

    def extend(
        self, x: jax.Array, start: jax.Array, cache: KeyValues
    ) -> tuple[jax.Array, KeyValues]:
        """Causal attention for the positions from `start` on, with the earlier ones in a cache."""
        positions = start + jnp.arange(x.shape[1])
        query, *new = self._heads(x, positions)
        keys, values = (
            jax.lax.dynamic_update_slice_in_dim(old, part, start, axis=1)
            for old, part in zip(cache, new, strict=True)
        )
        visible = jnp.arange(keys.shape[1]) <= positions[:, None]  # [length, capacity]
        mixed = jax.nn.dot_product_attention(query, keys, values, mask=visible)
        return self.output(mixed.reshape(*x.shape[:2], -1)), KeyValues(keys, values)

    def empty_cache(self, batch: int, capacity: int) -> KeyValues:
        shape, dtype = (batch, capacity, self.kv_heads, self.head_size), self.key.kernel.dtype
        return KeyValues(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))

    def _heads(self, x: jax.Array, positions: jax.Array) -> tuple[jax.Array, ...]:
        """The query [batch, length, heads, head_size], and the key and value with `kv_heads`."""
        query, key, value = (
            project(x).reshape(*x.shape[:2], -1, self.head_size)
            for project in (self.query, self.key, self.value)
        )
        if self.rope_base:
            query, key = (rotated(each, positions, self.rope_base) for each in (query, key))
        return query, key, value


def rotated(x: jax.Array, positions: jax.Array, base: float) -> jax.Array:
    """Rotary positions for [batch, length, heads, head_size], which pair a head's two halves."""
    half = x.shape[-1] // 2
    frequencies = 1 / np.float32(base) ** (np.arange(half, dtype=np.float32) / half)
    angles = positions[:, None, None] * frequencies  # [length, 1, half], always in float32
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = jnp.split(x, 2, axis=-1)
    turned = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
    return turned.astype(x.dtype)
