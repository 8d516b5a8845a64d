"""Self-attention with rotary positions and a key-value cache, shared by all transformers."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from ropeway.errors import UserError
from ropeway.models.layers import Layer
from ropeway.models.rope import Rope

small_init = nnx.initializers.normal(0.02)

# Under `jit`, attention is one equation of the jaxpr, which a target can replace by a fused kernel.
fused_attention = jax.jit(jax.nn.dot_product_attention, static_argnames="is_causal")


class KeyValues(NamedTuple):
    """One layer's cached keys and values, each [batch, capacity, kv_heads, head_size]."""

    keys: jax.Array
    values: jax.Array


class Packed(NamedTuple):
    """Where the tokens of several texts in one row belong, each as [batch, length]."""

    positions: jax.Array  # in the token's own text
    ends: jax.Array  # the tokens from this one up to that index attend to it


class SelfAttention(nnx.Module):
    """Multi-head attention, in which groups of query heads may share a key and value head.

    `rope` and `head_norm` make their part for a head's size. A causal `window` is the number of
    positions that each one sees, its own included.
    """

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        kv_heads: int | None = None,
        head_size: int | None = None,
        causal: bool = False,
        window: int | None = None,
        rope: Callable[[int], Rope] | None = None,
        input_bias: bool = False,
        output_bias: bool = False,
        head_norm: Callable[[int], Layer] | None = None,
        init: nnx.Initializer = small_init,
        rngs: nnx.Rngs,
    ) -> None:
        self.kv_heads = kv_heads or heads
        self.head_size = head_size or width // heads
        self.causal = causal
        self.window = window
        if not head_size and width % heads:
            raise UserError(
                f"model.width={width} does not divide among model.heads={heads}. Change one."
            )
        if heads % self.kv_heads:
            raise UserError(
                f"model.heads={heads} does not divide among model.kv_heads={kv_heads}. Change one."
            )

        def linear(inputs: int, outputs: int, bias: bool) -> nnx.Linear:
            return nnx.Linear(inputs, outputs, use_bias=bias, kernel_init=init, rngs=rngs)

        self.query = linear(width, heads * self.head_size, input_bias)
        self.key = linear(width, self.kv_heads * self.head_size, input_bias)
        self.value = linear(width, self.kv_heads * self.head_size, input_bias)
        self.output = linear(heads * self.head_size, width, output_bias)
        self.query_norm = head_norm(self.head_size) if head_norm else nnx.identity
        self.key_norm = head_norm(self.head_size) if head_norm else nnx.identity
        self.rope = rope(self.head_size) if rope else None

    def __call__(
        self, x: jax.Array, packed: Packed | None = None, is_real: jax.Array | None = None
    ) -> jax.Array:
        """[batch, length, width] -> [batch, length, width]

        A decoder's rows may be `packed`. An encoder's have `is_real` [batch, length], which is
        false for the padding, to which nothing attends.
        """
        batch, length, _ = x.shape
        indices = jnp.arange(length)
        positions = packed.positions if packed else indices[None]  # [batch or 1, length]
        query, key, value = self._heads(x, positions)
        visible = None  # or [batch or 1, queries or 1, keys]
        if packed:
            visible = self._visible(positions, positions) & _in_the_same_text(indices, packed)
        elif self.window and self.window < length:
            visible = self._visible(positions, positions)
        elif is_real is not None:
            visible = is_real[:, None]
        if visible is None:
            y = fused_attention(query, key, value, is_causal=self.causal)
        else:
            mask = jnp.broadcast_to(visible[:, None], (batch, 1, length, length))
            y = fused_attention(query, key, value, mask=mask)  # [batch, length, heads, head_size]
        return self.output(y.reshape(batch, length, -1))  # [batch, length, width]

    def extend(
        self, x: jax.Array, start: jax.Array, cache: KeyValues
    ) -> tuple[jax.Array, KeyValues]:
        """Attends causally from the positions `start` onwards, and returns the updated cache too.

        `x` is [batch, length, width], and `cache` holds the keys and values of earlier positions.
        """
        positions = start + jnp.arange(x.shape[1])[None]  # [1, length]
        query, key, value = self._heads(x, positions)
        keys = jax.lax.dynamic_update_slice_in_dim(cache.keys, key, start, axis=1)
        values = jax.lax.dynamic_update_slice_in_dim(cache.values, value, start, axis=1)
        visible = self._visible(positions, jnp.arange(keys.shape[1])[None])
        y = jax.nn.dot_product_attention(query, keys, values, mask=visible[:, None])
        return self.output(y.reshape(*x.shape[:2], -1)), KeyValues(keys, values)

    def empty_cache(self, batch: int, capacity: int) -> KeyValues:
        """Returns a cache of zeros with room for `capacity` positions."""
        shape = (batch, capacity, self.kv_heads, self.head_size)
        dtype = self.key.param_dtype
        return KeyValues(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))

    def _heads(self, x: jax.Array, positions: jax.Array) -> tuple[jax.Array, ...]:
        """Projects `x` to the query, key and value, with rotary positions if they are enabled."""
        by_head = (*x.shape[:2], -1, self.head_size)
        query = self.query_norm(self.query(x).reshape(by_head))  # [batch, length, heads, head_size]
        key = self.key_norm(self.key(x).reshape(by_head))  # [batch, length, kv_heads, head_size]
        value = self.value(x).reshape(by_head)  # [batch, length, kv_heads, head_size]
        if self.rope:
            query, key = self.rope(query, positions), self.rope(key, positions)
        return query, key, value

    def _visible(self, queries: jax.Array, keys: jax.Array) -> jax.Array:
        """Lets each query see the keys up to its own position, within the window.

        The positions [batch, queries] and [batch, keys] -> [batch, queries, keys]
        """
        age = queries[:, :, None] - keys[:, None]
        return (age >= 0) & (age < self.window) if self.window else age >= 0


def _in_the_same_text(indices: jax.Array, packed: Packed) -> jax.Array:
    """Lets each query see the earlier keys of its own text: [length] -> [batch, length, length]"""
    follows = indices[:, None] >= indices
    return follows & (indices[:, None] < packed.ends[:, None])
