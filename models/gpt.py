"""A decoder-only language model, in the style of Llama or of another published family."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from ropeway.errors import UserError
from ropeway.models.attention import KeyValues, Packed, SelfAttention, small_init
from ropeway.models.families import DECODERS
from ropeway.models.families.family import Decoder, family_named, family_of
from ropeway.models.layers import Layer, apply_blocks, dropout_layer
from ropeway.models.protocols import Arrays, Config, Settings
from ropeway.models.rope import Rope
from ropeway.ranges import Count, Fraction, Positive

_MOST_LOGITS = 2**25  # that exist at once, when only the labels' are wanted


class Targets(NamedTuple):
    """The tokens whose log-probabilities are wanted, each as [batch, targets]."""

    labels: jax.Array
    places: jax.Array | None = None  # the index of the token before each, if not simply its own


@jax.checkpoint  # computing it again is cheaper than keeping its steps for the gradient
def _gated(gate: jax.Array, x: jax.Array) -> jax.Array:
    return nnx.silu(gate) * x


class SwiGlu(nnx.Module):
    """A feed-forward layer whose hidden units are gated by a second projection."""

    def __init__(self, width: int, hidden: int, *, rngs: nnx.Rngs) -> None:
        linear = functools.partial(nnx.Linear, use_bias=False, kernel_init=small_init, rngs=rngs)
        self.gate = linear(width, hidden)
        self.up = linear(width, hidden)
        self.down = linear(hidden, width)

    def __call__(self, x: jax.Array) -> jax.Array:
        """[batch, length, width] -> [batch, length, width]"""
        hidden = _gated(self.gate(x), self.up(x))  # [batch, length, hidden]
        return self.down(hidden)


class FeedForward(nnx.Module):
    """A feed-forward layer with a GELU."""

    def __init__(self, width: int, hidden: int, *, rngs: nnx.Rngs) -> None:
        self.up = nnx.Linear(width, hidden, kernel_init=small_init, rngs=rngs)
        self.down = nnx.Linear(hidden, width, kernel_init=small_init, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        """[batch, length, width] -> [batch, length, width]"""
        return self.down(nnx.gelu(self.up(x)))


class Block(nnx.Module):
    """A pre-norm transformer block: attention and a feed-forward layer, each with a residual."""

    def __init__(
        self,
        attention: SelfAttention,
        mlp: SwiGlu | FeedForward,
        norm: Callable[[], nnx.RMSNorm | nnx.LayerNorm],
        dropout: Layer,
    ) -> None:
        self.attention_norm = norm()
        self.attention = attention
        self.mlp_norm = norm()
        self.mlp = mlp
        self.dropout = dropout

    def __call__(self, x: jax.Array, packed: Packed | None = None) -> jax.Array:
        """[batch, length, width] -> [batch, length, width]"""
        x += self.dropout(self.attention(self.attention_norm(x), packed))
        return x + self.dropout(self.mlp(self.mlp_norm(x)))

    def extend(
        self, x: jax.Array, start: jax.Array, cache: KeyValues
    ) -> tuple[jax.Array, KeyValues]:
        """Runs the block on the positions from `start` on, and returns the updated cache too."""
        attended, cache = self.attention.extend(self.attention_norm(x), start, cache)
        x += attended
        return x + self.mlp(self.mlp_norm(x)), cache


class Embed(nnx.Embed):
    """An embedding that also serves as the output layer, in the precision of the activations.

    Flax's own would do that in float32, which takes a quarter of a half-precision step on a GPU.
    """

    def attend(self, query: jax.Array, out_sharding: object = None) -> jax.Array:
        return jnp.dot(query, self.embedding[...].astype(query.dtype).T)


class Gpt(nnx.Module):
    """A causal transformer. Its `family` decides its norms, positions, biases and feed-forward."""

    def __init__(
        self,
        input_shape: tuple[int, ...],
        num_outputs: int,
        *,
        family: str = "llama",
        layers: Count = 4,
        width: Count = 128,
        heads: Count = 4,
        kv_heads: Count | None = None,
        head_size: Count | None = None,
        hidden: Count | None = None,
        tie_embeddings: bool = True,
        rope_base: Positive = 10_000.0,
        rope_scaling: dict[str, Any] | None = None,
        sliding_window: Count | None = None,
        norm_epsilon: Positive = 1e-5,
        vocabulary: Count | None = None,
        context: Count | None = None,
        dropout: Fraction = 0.0,
        remat: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        style = family_named(family, DECODERS)
        _require_taken(
            style,
            kv_heads=kv_heads,
            head_size=head_size,
            rope_scaling=rope_scaling,
            sliding_window=sliding_window,
        )
        vocabulary = vocabulary or num_outputs
        context = context or input_shape[0]
        _require_room(num_outputs, vocabulary, input_shape[0], context)
        hidden = hidden or (8 * math.ceil(width / 3) if style.gates else 4 * width)
        self.family = family
        self.context = context
        self.remat = remat
        self.rope_base = rope_base
        self.rope_scaling = tuple((rope_scaling or {}).items())  # hashable, as NNX needs it

        norm_class = nnx.LayerNorm if style.centres else nnx.RMSNorm
        norm = functools.partial(norm_class, epsilon=norm_epsilon, rngs=rngs)
        rope = functools.partial(Rope.of, base=rope_base, scaling=rope_scaling)

        def block() -> Block:
            attention = SelfAttention(
                width,
                heads,
                kv_heads=kv_heads,
                head_size=head_size,
                causal=True,
                window=sliding_window,
                rope=rope if style.rotates else None,
                input_bias=style.input_bias,
                output_bias=style.output_bias,
                head_norm=norm if style.head_norms else None,
                rngs=rngs,
            )
            mlp = (SwiGlu if style.gates else FeedForward)(width, hidden, rngs=rngs)
            return Block(attention, mlp, lambda: norm(width), dropout_layer(dropout, rngs))

        embedding = functools.partial(Embed, embedding_init=small_init, rngs=rngs)
        self.embed = embedding(vocabulary, width)
        self.positions = None if style.rotates else embedding(context, width)
        self.blocks = nnx.List(block() for _ in range(layers))
        self.norm = norm(width)
        self.head = (
            None
            if tie_embeddings
            else nnx.Linear(width, vocabulary, use_bias=False, kernel_init=small_init, rngs=rngs)
        )

    def __call__(
        self, tokens: jax.Array, packed: Packed | None = None, targets: Targets | None = None
    ) -> jax.Array:
        """[batch, length] -> the logits of each next token, [batch, length, vocabulary]

        With `targets`, it returns only their log-probabilities [batch, targets].
        """
        if tokens.ndim != 2 or not jnp.issubdtype(tokens.dtype, jnp.integer):
            raise UserError("model=gpt reads a row of token ids. Use dataset=text.")
        positions = packed.positions if packed else jnp.arange(tokens.shape[1])
        x = self._embedded(tokens, positions)  # [batch, length, width]
        x = apply_blocks(self.blocks, x, packed, remat=self.remat)  # [batch, length, width]
        if targets is None:
            return self._logits(self.norm(x))  # [batch, length, vocabulary]
        if targets.places is not None:
            x = _at_places(x, targets.places)  # [batch, targets, width]
        return self._log_probabilities(self.norm(x), targets.labels)  # [batch, targets]

    def extend(
        self, tokens: jax.Array, start: jax.Array, cache: list[KeyValues]
    ) -> tuple[jax.Array, list[KeyValues]]:
        """Reads `tokens` [batch, length], which stand at the positions from `start` on.

        Returns the logits that follow the last token, and the updated cache.
        """
        x = self._embedded(tokens, start + jnp.arange(tokens.shape[1]))  # [batch, length, width]
        new_cache = []
        for block, block_cache in zip(self.blocks, cache, strict=True):
            x, extended = block.extend(x, start, block_cache)
            new_cache.append(extended)
        return self._logits(self.norm(x[:, -1])), new_cache  # [batch, vocabulary]

    def empty_cache(self, batch: int, capacity: int) -> list[KeyValues]:
        """Returns an empty key-value cache for each block, with room for `capacity` positions."""
        return [block.attention.empty_cache(batch, capacity) for block in self.blocks]

    def _embedded(self, tokens: jax.Array, positions: jax.Array) -> jax.Array:
        """[batch, length] -> [batch, length, width]"""
        assert self.norm.scale is not None
        x = self.embed(tokens).astype(self.norm.scale.dtype)  # a frozen table may be narrower
        if self.positions is None:
            return x
        return x + self.positions(jnp.broadcast_to(positions, tokens.shape))

    def _logits(self, x: jax.Array) -> jax.Array:
        """[..., width] -> [..., vocabulary]"""
        return self.embed.attend(x) if self.head is None else self.head(x)

    def _log_probabilities(self, x: jax.Array, labels: jax.Array) -> jax.Array:
        """[batch, targets, width] -> [batch, targets], in pieces if the logits would be large"""

        def of_piece(piece: tuple[jax.Array, jax.Array]) -> jax.Array:
            x, labels = piece
            logits = self._logits(x).astype(jnp.float32)  # [..., vocabulary]
            return -optax.softmax_cross_entropy_with_integer_labels(logits, labels)

        count = math.ceil(labels.size * self.embed.num_embeddings / _MOST_LOGITS)
        if count == 1:
            return of_piece((x, labels))
        pieces = _in_pieces(x.reshape(labels.size, -1), count), _in_pieces(labels.ravel(), count)
        found = jax.lax.map(jax.checkpoint(of_piece), pieces)  # the gradient computes each again
        return found.ravel()[: labels.size].reshape(labels.shape)

    # Conversion to and from the format of Hugging Face transformers, as in `protocols`.

    @staticmethod
    def options_from(config: Config) -> Settings:
        """Returns the settings for a config.json. A `ValueError` names what is not implemented."""
        return family_of(config, DECODERS).settings(config)

    def torch_arrays(self, arrays: Mapping[str, np.ndarray]) -> Arrays:
        """Returns a transformers file's arrays by layer, without a copy of a tied embedding."""
        style = DECODERS[self.family]
        found = style.unpacked(arrays)
        head, embedding = (f"{style.names[x]}.weight" for x in ("head", "embed"))
        if self.head is None and np.array_equal(found.get(head, ()), found.get(embedding, ())):
            found.pop(head, None)
        return found

    def stored_arrays(self, arrays: Mapping[str, np.ndarray]) -> Arrays:
        """Reverses `torch_arrays`."""
        return DECODERS[self.family].packed(arrays)

    def torch_names(self) -> dict[str, str]:
        """Returns each layer's name in transformers."""
        return DECODERS[self.family].layer_names(len(self.blocks))

    def transformers_config(self) -> dict[str, Any]:
        """Returns the config.json that describes this model to transformers."""
        attention, mlp = self.blocks[0].attention, self.blocks[0].mlp
        settings = {
            "layers": len(self.blocks),
            "width": self.embed.features,
            "heads": attention.query.out_features // attention.head_size,
            "kv_heads": attention.kv_heads,
            "head_size": attention.head_size,
            "hidden": mlp.up.out_features,
            "tie_embeddings": self.head is None,
            "rope_base": self.rope_base,
            "rope_scaling": dict(self.rope_scaling) or None,
            "sliding_window": attention.window,
            "norm_epsilon": self.norm.epsilon,
            "vocabulary": self.embed.num_embeddings,
            "context": self.context,
        }
        return DECODERS[self.family].config(settings)


def _at_places(x: jax.Array, places: jax.Array) -> jax.Array:
    """[batch, length, width] at `places` [batch, targets] -> [batch, targets, width]"""
    batch, length, width = x.shape
    starts = jnp.arange(batch)[:, None] * length
    return jnp.take(x.reshape(-1, width), starts + places, axis=0, mode="clip")


def _in_pieces(rows: jax.Array, count: int) -> jax.Array:
    """[rows, ...] -> [count, rows / count, ...], with zeros at the end of the last piece"""
    padding = [(0, -len(rows) % count)] + [(0, 0)] * (rows.ndim - 1)
    return jnp.pad(rows, padding).reshape(count, -1, *rows.shape[1:])


def _require_taken(style: Decoder, **settings: object) -> None:
    """Refuses a setting that the family's config.json has no key for."""
    for name, value in settings.items():
        if value and name not in style.keys:
            raise UserError(f"model.{name} does not apply to model.family={style.name}. Unset it.")


def _require_room(tokens: int, vocabulary: int, length: int, context: int) -> None:
    """Refuses data with more tokens or longer rows than the model embeds."""
    if tokens > vocabulary:
        raise UserError(
            f"The tokenizer has {tokens:,} tokens, and the model embeds {vocabulary:,}. "
            "Set dataset.tokenizer to the model's own."
        )
    if length > context:
        raise UserError(
            f"dataset.context={length} exceeds the {context:,} positions that the model was made "
            "for. Lower it."
        )
