"""A decoder-only language model, in the style of Llama."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ropeway.errors import UserError
from ropeway.models import llama
from ropeway.models.attention import KeyValues, SelfAttention, small_init
from ropeway.models.layers import apply_blocks, dropout_layer
from ropeway.ranges import Count, Fraction, Positive


class SwiGlu(nnx.Module):
    """A feed-forward layer whose hidden units are gated by a second projection."""

    def __init__(self, width: int, hidden: int, *, rngs: nnx.Rngs) -> None:
        linear = functools.partial(nnx.Linear, use_bias=False, kernel_init=small_init, rngs=rngs)
        self.gate = linear(width, hidden)
        self.up = linear(width, hidden)
        self.down = linear(hidden, width)

    def __call__(self, x: jax.Array) -> jax.Array:
        """[batch, length, width] -> [batch, length, width]"""
        hidden = nnx.silu(self.gate(x)) * self.up(x)  # [batch, length, hidden]
        return self.down(hidden)


class Block(nnx.Module):
    """A pre-norm transformer block: attention and a feed-forward layer, each with a residual."""

    def __init__(
        self,
        attention: SelfAttention,
        mlp: SwiGlu,
        norm: Callable[[], nnx.RMSNorm],
        dropout: Callable[[jax.Array], jax.Array],
    ) -> None:
        self.attention_norm, self.attention = norm(), attention
        self.mlp_norm, self.mlp = norm(), mlp
        self.dropout = dropout

    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.dropout(self.attention(self.attention_norm(x)))  # [batch, length, width]
        return x + self.dropout(self.mlp(self.mlp_norm(x)))

    def extend(
        self, x: jax.Array, start: jax.Array, cache: KeyValues
    ) -> tuple[jax.Array, KeyValues]:
        """Runs the block on the positions from `start` on, and returns the updated cache too."""
        attended, cache = self.attention.extend(self.attention_norm(x), start, cache)
        x += attended
        return x + self.mlp(self.mlp_norm(x)), cache


class Gpt(nnx.Module):
    """A causal transformer with RMS norm, rotary positions, grouped-query attention and SwiGLU."""

    def __init__(
        self,
        input_shape: tuple[int, ...],
        num_outputs: int,
        *,
        layers: Count = 4,
        width: Count = 128,
        heads: Count = 4,
        kv_heads: Count | None = None,
        head_size: Count | None = None,
        hidden: Count | None = None,
        tie_embeddings: bool = True,
        rope_base: Positive = 10_000.0,
        norm_epsilon: Positive = 1e-5,
        vocabulary: Count | None = None,
        context: Count | None = None,
        dropout: Fraction = 0.0,
        remat: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        vocabulary = vocabulary or num_outputs
        hidden = hidden or 8 * math.ceil(width / 3)
        self.context, self.remat = context or input_shape[0], remat
        if num_outputs > vocabulary:
            raise UserError(
                f"The tokenizer has {num_outputs:,} tokens, and the model embeds {vocabulary:,}. "
                "Set dataset.tokenizer to the model's own."
            )
        if input_shape[0] > self.context:
            raise UserError(
                f"dataset.context={input_shape[0]} exceeds the {self.context:,} positions that the "
                "model was made for. Lower it."
            )
        norm = functools.partial(nnx.RMSNorm, width, epsilon=norm_epsilon, rngs=rngs)

        def block() -> Block:
            attention = SelfAttention(
                width,
                heads,
                kv_heads=kv_heads,
                head_size=head_size,
                causal=True,
                rope_base=rope_base,
                rngs=rngs,
            )
            mlp = SwiGlu(width, hidden, rngs=rngs)
            return Block(attention, mlp, norm, dropout_layer(dropout, rngs))

        self.embed = nnx.Embed(vocabulary, width, embedding_init=small_init, rngs=rngs)
        self.blocks = nnx.List(block() for _ in range(layers))
        self.norm = norm()
        self.head = (
            None
            if tie_embeddings
            else nnx.Linear(width, vocabulary, use_bias=False, kernel_init=small_init, rngs=rngs)
        )

    def __call__(self, tokens: jax.Array) -> jax.Array:
        """[batch, length] -> the logits of each next token, [batch, length, vocabulary]"""
        if tokens.ndim != 2 or not jnp.issubdtype(tokens.dtype, jnp.integer):
            raise UserError("model=gpt reads a row of token ids. Use dataset=text.")
        x = self.embed(tokens)  # [batch, length, width]
        x = apply_blocks(self.blocks, x, remat=self.remat)  # [batch, length, width]
        return self._logits(x)  # [batch, length, vocabulary]

    def extend(
        self, tokens: jax.Array, start: jax.Array, cache: list[KeyValues]
    ) -> tuple[jax.Array, list[KeyValues]]:
        """Reads `tokens` [batch, length], which stand at the positions from `start` on.

        Returns the logits that follow the last token, and the updated cache.
        """
        x = self.embed(tokens)  # [batch, length, width]
        new_cache = []
        for block, block_cache in zip(self.blocks, cache, strict=True):
            x, extended = block.extend(x, start, block_cache)
            new_cache.append(extended)
        return self._logits(x[:, -1]), new_cache  # [batch, vocabulary]

    def empty_cache(self, batch: int, capacity: int) -> list[KeyValues]:
        """Returns an empty key-value cache for each block, with room for `capacity` positions."""
        return [block.attention.empty_cache(batch, capacity) for block in self.blocks]

    def _logits(self, x: jax.Array) -> jax.Array:
        """[..., width] -> [..., vocabulary]"""
        x = self.norm(x)
        return self.embed.attend(x) if self.head is None else self.head(x)

    # Conversion to and from the format of Hugging Face transformers.

    options_from = staticmethod(llama.options_from)

    def torch_arrays(self, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Returns a transformers file's arrays, without those that this model derives itself."""
        return llama.without_derived(arrays, tied=self.head is None)

    def torch_names(self) -> dict[str, str]:
        """Returns each layer's name in transformers."""
        return llama.layer_names(len(self.blocks))

    def transformers_config(self) -> dict[str, Any]:
        """Returns the config.json that describes this model to transformers."""
        first = self.blocks[0]
        attention = first.attention
        return llama.config_of(
            layers=len(self.blocks),
            width=self.embed.features,
            heads=attention.query.out_features // attention.head_size,
            kv_heads=attention.kv_heads,
            head_size=attention.head_size,
            hidden=first.mlp.up.out_features,
            tie_embeddings=self.head is None,
            rope_base=attention.rope_base,
            norm_epsilon=self.norm.epsilon,
            vocabulary=self.embed.num_embeddings,
            context=self.context,
        )
