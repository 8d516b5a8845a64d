"""A text encoder in the style of BERT, with a head that also reads any other inputs."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ropeway.errors import UserError
from ropeway.models.attention import SelfAttention, small_init
from ropeway.models.families import ENCODERS
from ropeway.models.families.family import SENTENCE_KEY, family_named, family_of
from ropeway.models.layers import Layer, Shapes, apply_blocks, by_name, dropout_layer
from ropeway.models.mixed import Head, encoders_for
from ropeway.models.protocols import Arrays, Config, Settings
from ropeway.ranges import Count, Fraction, Positive

Pooling = Literal["first", "mean", "max"]
_OTHERS_WIDTH, _MIXED_HIDDEN = 64, 256  # of each other input's vector, and of the head over all
_POOLERS: dict[str, Layer] = {"tanh": jnp.tanh, "relu": nnx.relu}


class Block(nnx.Module):
    """A post-norm transformer block: attention and a feed-forward layer, each with a residual."""

    def __init__(
        self,
        width: int,
        heads: int,
        hidden: int,
        norm: Callable[[], nnx.LayerNorm],
        dropout: Layer,
        *,
        rngs: nnx.Rngs,
    ) -> None:
        self.attention = SelfAttention(width, heads, input_bias=True, output_bias=True, rngs=rngs)
        self.attention_norm = norm()
        self.up = nnx.Linear(width, hidden, kernel_init=small_init, rngs=rngs)
        self.down = nnx.Linear(hidden, width, kernel_init=small_init, rngs=rngs)
        self.mlp_norm = norm()
        self.dropout = dropout

    def __call__(self, x: jax.Array, is_real: jax.Array) -> jax.Array:
        """[batch, length, width] -> [batch, length, width]"""
        x = self.attention_norm(x + self.dropout(self.attention(x, is_real=is_real)))
        hidden = nnx.gelu(self.up(x), approximate=False)  # [batch, length, hidden]
        return self.mlp_norm(x + self.dropout(self.down(hidden)))


class Encoder(nnx.Module):
    """BERT without a head. It makes one vector of a row of tokens, whatever its padding."""

    evaluates_when_frozen = True

    def __init__(
        self,
        *,
        layers: int,
        width: int,
        heads: int,
        hidden: int,
        vocabulary: int,
        positions: int,
        segments: int,
        first_position: int,
        padding_id: int,
        separator_id: int | None,
        norm_epsilon: float,
        pooling: Pooling,
        normalize: bool,
        dropout: float,
        remat: bool,
        rngs: nnx.Rngs,
    ) -> None:
        embedding = functools.partial(nnx.Embed, embedding_init=small_init, rngs=rngs)
        norm = functools.partial(nnx.LayerNorm, width, epsilon=norm_epsilon, rngs=rngs)
        self.words = embedding(vocabulary, width)
        self.positions = embedding(positions, width)
        self.segments = embedding(segments, width) if segments else None
        self.norm = norm()
        self.dropout = dropout_layer(dropout, rngs)
        self.blocks = nnx.List(
            Block(width, heads, hidden, norm, dropout_layer(dropout, rngs), rngs=rngs)
            for _ in range(layers)
        )
        self.first_position = first_position
        self.padding_id = padding_id
        self.separator_id = separator_id if segments > 1 else None
        self.pooling = pooling
        self.normalize = normalize
        self.remat = remat

    def __call__(self, tokens: jax.Array) -> jax.Array:
        """[batch, length] -> [batch, width]"""
        places = jnp.arange(tokens.shape[1])[None]  # [1, length]
        is_real = (tokens != self.padding_id) | (places == 0)  # [batch, length]
        x = self.words(tokens) + self.positions(self.first_position + places)
        if self.segments is not None:
            x += self.segments(self._segment_ids(tokens, places))
        x = self.dropout(self.norm(x))  # [batch, length, width]
        x = apply_blocks(self.blocks, x, is_real, remat=self.remat)  # [batch, length, width]
        x = self._pooled(x.astype(jnp.float32), is_real[..., None])  # [batch, width]
        return x / jnp.linalg.norm(x, axis=1, keepdims=True) if self.normalize else x

    def _segment_ids(self, tokens: jax.Array, places: jax.Array) -> jax.Array:
        """Returns 0 up to the end of the first column, and 1 after it."""
        if self.separator_id is None:
            return jnp.zeros_like(places)
        end = jnp.where(tokens == self.separator_id, places, places.size).min(axis=1, keepdims=True)
        return (places > end).astype(jnp.int32)

    def _pooled(self, x: jax.Array, is_real: jax.Array) -> jax.Array:
        """[batch, length, width] -> [batch, width], of the tokens that are no padding"""
        if self.pooling == "first":
            return x[:, 0]
        if self.pooling == "max":
            return jnp.where(is_real, x, x[:, :1]).max(axis=1)
        return (x * is_real).sum(axis=1) / is_real.sum(axis=1, dtype=x.dtype)


class Bert(nnx.Module):
    """A text encoder as its `body`, `encoders` for any other inputs, and one `head`."""

    ignores_padding = True

    def __init__(
        self,
        input_shape: tuple[int, ...] | Shapes,
        num_outputs: int,
        *,
        family: str = "bert",
        layers: Count = 2,
        width: Count = 128,
        heads: Count = 4,
        hidden: Count | None = None,
        vocabulary: Count | None = None,
        positions: Count = 512,
        segments: Count = 2,
        norm_epsilon: Positive = 1e-12,
        pooling: Pooling = "first",
        normalize: bool = False,
        dropout: Fraction = 0.1,
        remat: bool = False,
        rngs: nnx.Rngs,
        category_counts: tuple[int, ...] = (),
        amount_positions: tuple[int, ...] | None = None,
        text_name: str | None = None,
        vocabulary_size: int = 0,
        padding_id: int = 0,
        separator_id: int | None = None,
    ) -> None:
        style = family_named(family, ENCODERS)
        if text_name is None:
            raise UserError(
                "model=bert reads text, and the data has none. Name its columns in "
                "dataset.text_columns, or choose another model."
            )
        self.family = family
        self.text_name = text_name
        shapes = by_name(input_shape, text_name)
        (length,) = shapes.pop(text_name)
        first_position = style.first_position(padding_id)
        _require_room(vocabulary_size, vocabulary, length, positions - first_position)
        self.body = Encoder(
            layers=layers,
            width=width,
            heads=heads,
            hidden=hidden or 4 * width,
            vocabulary=vocabulary or vocabulary_size,
            positions=positions,
            segments=segments if "segments" in style.keys else 0,
            first_position=first_position,
            padding_id=padding_id,
            separator_id=separator_id,
            norm_epsilon=norm_epsilon,
            pooling=pooling,
            normalize=normalize,
            dropout=dropout,
            remat=remat,
            rngs=rngs,
        )
        self.encoders = nnx.Dict(
            encoders_for(shapes, category_counts, amount_positions, _OTHERS_WIDTH, rngs)
        )
        # A unit vector's entries are so small that the head would learn from them too slowly.
        self.gain = math.sqrt(width) if normalize else 1.0
        head = functools.partial(Head, outputs=num_outputs, dropout=dropout, rngs=rngs)
        if shapes:  # a hidden layer lets the inputs interact
            self.head = head(width + len(shapes) * _OTHERS_WIDTH, hidden=_MIXED_HIDDEN)
        elif pooling == "first":  # the classifier of transformers
            activation = _POOLERS[style.pooler]
            self.head = head(width, hidden=width, activation=activation, gain=self.gain)
        else:
            self.head = head(width, hidden=None, gain=self.gain)

    def __call__(self, inputs: jax.Array | Mapping[str, jax.Array]) -> jax.Array:
        """The tokens [batch, length], or a dict with them and other inputs -> [batch, outputs]"""
        named = by_name(inputs, self.text_name)
        text = self.body(named[self.text_name])  # [batch, width]
        if not self.encoders:
            return self.head(text)
        others = [self.encoders[name](named[name]) for name in sorted(self.encoders)]
        return self.head(jnp.concatenate([self.gain * text, *others], axis=1))

    # Conversion to and from the format of Hugging Face transformers, as in `protocols`.

    @staticmethod
    def options_from(config: Config) -> Settings:
        """Returns the settings for a config.json. A `ValueError` names what is not implemented."""
        return family_of(config, ENCODERS).settings(config)

    def torch_arrays(self, arrays: Mapping[str, np.ndarray]) -> Arrays:
        """Returns the encoder's arrays among those of a transformers file."""
        return ENCODERS[self.family].unpacked(arrays)

    def torch_names(self) -> dict[str, str]:
        """Returns each layer's name in a classifier of transformers."""
        style = ENCODERS[self.family]
        names = style.layer_names(len(self.body.blocks))
        head = dict(zip(("head.hidden", "head.output"), style.classifier, strict=True))
        return head | {f"body.{ours}": f"{style.prefix}.{x}" for ours, x in names.items()}

    def stored_arrays(self, arrays: Mapping[str, np.ndarray]) -> Arrays:
        """Returns the arrays as transformers takes them, with the gain in the head's weights."""
        hidden, output = ENCODERS[self.family].classifier
        first = f"{output if self.head.hidden is None else hidden}.weight"
        return dict(arrays) | {first: arrays[first] * np.float32(self.gain)}

    def transformers_config(self) -> dict[str, Any] | None:
        """Returns the config.json that describes this model, if it reads nothing but text.

        The classifiers of transformers read the first token, so any other is a bare encoder there.
        """
        if self.encoders:
            return None
        body, block, style = self.body, self.body.blocks[0], ENCODERS[self.family]
        settings = {
            "layers": len(body.blocks),
            "width": body.words.features,
            "heads": block.attention.kv_heads,
            "hidden": block.up.out_features,
            "norm_epsilon": body.norm.epsilon,
            "vocabulary": body.words.num_embeddings,
            "positions": body.positions.num_embeddings,
            "segments": body.segments and body.segments.num_embeddings,
        }
        config = style.config(settings) | {"pad_token_id": body.padding_id}
        if body.pooling == "first" and not body.normalize:
            return config | {"architectures": [f"{style.architecture}ForSequenceClassification"]}
        sentence = {"pooling": body.pooling, "normalize": body.normalize}
        return config | {"architectures": [f"{style.architecture}Model"], SENTENCE_KEY: sentence}


def _require_room(tokens: int, vocabulary: int | None, length: int, positions: int) -> None:
    """Refuses data with longer texts or more tokens than the model embeds."""
    if length > positions:
        raise UserError(
            f"dataset.text_length={length} exceeds the {positions:,} positions that the model was "
            "made for. Lower it."
        )
    if vocabulary and tokens > vocabulary:
        raise UserError(
            f"The tokenizer has {tokens:,} tokens, and the model embeds {vocabulary:,}. "
            "Put the model's own tokenizer beside its weights."
        )
