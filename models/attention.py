"""Self-attention with rotary positions and a key-value cache, shared by GPT and ViT."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ropeway.errors import UserError

small_init = nnx.initializers.normal(0.02)

# Under `jit`, attention is one equation of the jaxpr, which a target can replace by a fused kernel.
_attention = jax.jit(jax.nn.dot_product_attention, static_argnames="is_causal")


class KeyValues(NamedTuple):
    """One layer's cached keys and values, each [batch, capacity, kv_heads, head_size]."""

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
        y = _attention(query, key, value, is_causal=self.causal)  # shaped as the query
        return self.output(y.reshape(*x.shape[:2], -1))  # [batch, length, width]

    def extend(
        self, x: jax.Array, start: jax.Array, cache: KeyValues
    ) -> tuple[jax.Array, KeyValues]:
        """Attends causally from the positions `start` onwards, and returns the updated cache too.

        `x` is [batch, length, width], and `cache` holds the keys and values of earlier positions.
        """
        positions = start + jnp.arange(x.shape[1])  # [length]
        query, key, value = self._heads(x, positions)
        keys = jax.lax.dynamic_update_slice_in_dim(cache.keys, key, start, axis=1)
        values = jax.lax.dynamic_update_slice_in_dim(cache.values, value, start, axis=1)
        visible = jnp.arange(keys.shape[1]) <= positions[:, None]  # [length, capacity]
        y = jax.nn.dot_product_attention(query, keys, values, mask=visible)
        return self.output(y.reshape(*x.shape[:2], -1)), KeyValues(keys, values)

    def empty_cache(self, batch: int, capacity: int) -> KeyValues:
        """Returns a cache of zeros with room for `capacity` positions."""
        shape, dtype = (batch, capacity, self.kv_heads, self.head_size), self.key.kernel.dtype
        return KeyValues(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))

    def _heads(self, x: jax.Array, positions: jax.Array) -> tuple[jax.Array, ...]:
        """Projects `x` to the query, key and value, with rotary positions if they are enabled."""
        by_head = (*x.shape[:2], -1, self.head_size)
        query = self.query(x).reshape(by_head)  # [batch, length, heads, head_size]
        key = self.key(x).reshape(by_head)  # [batch, length, kv_heads, head_size]
        value = self.value(x).reshape(by_head)  # [batch, length, kv_heads, head_size]
        if self.rope_base:
            query = apply_rope(query, positions, self.rope_base)
            key = apply_rope(key, positions, self.rope_base)
        return query, key, value


def apply_rope(x: jax.Array, positions: jax.Array, base: float) -> jax.Array:
    """Applies rotary position embeddings (RoPE) to `x` [batch, length, heads, head_size].

    Feature i of a head is paired with feature i + head_size / 2.
    """
    half = x.shape[-1] // 2
    frequencies = 1 / np.float32(base) ** (np.arange(half, dtype=np.float32) / half)
    angles = positions[:, None, None] * frequencies  # [length, 1, half], always in float32
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = jnp.split(x, 2, axis=-1)  # each [batch, length, heads, half]
    rotated = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
    return rotated.astype(x.dtype)
