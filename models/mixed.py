"""Rows that mix numbers, categories, images and text: an encoder for each input, and one head."""

import itertools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from flax import nnx

from ropeway.models.columns import Categories, Numbers, embedding_for
from ropeway.models.layers import Layer, Shapes, by_name, dropout_layer, embedding_init, relu_init
from ropeway.ranges import Count, Fraction

_WORD_WIDTH = 64
_CHANNELS = (16, 32, 64, 128)
_output_init = nnx.initializers.normal(0.01)


class Words(nnx.Module):
    """A text as the sum of its tokens' embeddings, over the root of their number."""

    def __init__(self, vocabulary: int, padding_id: int, *, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(vocabulary, _WORD_WIDTH, embedding_init=embedding_init, rngs=rngs)
        self.padding_id = padding_id
        self.width = _WORD_WIDTH

    def __call__(self, tokens: jax.Array) -> jax.Array:
        """[batch, length] -> [batch, width]"""
        is_real = (tokens != self.padding_id)[..., None]  # [batch, length, 1]
        count = jnp.maximum(is_real.sum(axis=1, dtype=jnp.float32), 1)
        return (self.embed(tokens) * is_real).sum(axis=1) / jnp.sqrt(count)


class Columns(nnx.Module):
    """Numbers or categories, embedded as in `model=tabular`, through one dense layer."""

    def __init__(self, embed: Numbers | Categories, width: int, *, rngs: nnx.Rngs) -> None:
        self.embed = embed
        self.dense = nnx.Linear(embed.width, width, rngs=rngs)
        self.width = width

    def __call__(self, x: jax.Array) -> jax.Array:
        """[batch, ...] -> [batch, width]"""
        return self.dense(self.embed(x))


class Pictures(nnx.Module):
    """An image through a few strided convolutions, their mean over the image, and a dense layer.

    It has no batch norm, since a batch of texts of one length is no fair sample of the images.
    """

    def __init__(self, shape: tuple[int, ...], width: int, *, rngs: nnx.Rngs) -> None:
        self.convs = nnx.List(
            nnx.Conv(*pair, (3, 3), 2, kernel_init=relu_init, rngs=rngs)
            for pair in itertools.pairwise((shape[-1], *_CHANNELS))
        )
        self.norm = nnx.LayerNorm(_CHANNELS[-1], rngs=rngs)
        self.dense = nnx.Linear(_CHANNELS[-1], width, rngs=rngs)
        self.width = width

    def __call__(self, x: jax.Array) -> jax.Array:
        """[batch, height, width, channels] -> [batch, width]"""
        for conv in self.convs:
            x = nnx.relu(conv(x))  # [batch, h/2, w/2, c]
        return self.dense(self.norm(x.mean(axis=(1, 2))))


def encoders_for(
    shapes: Shapes,
    category_counts: tuple[int, ...],
    amount_positions: tuple[int, ...] | None,
    width: int,
    rngs: nnx.Rngs,
) -> dict[str, Columns | Pictures]:
    """Returns an encoder for each input that is no text, by the input's name."""

    def encoder(name: str, shape: tuple[int, ...]) -> Columns | Pictures:
        if len(shape) == 3:
            return Pictures(shape, width, rngs=rngs)
        embed = embedding_for(name, shape, category_counts, amount_positions, rngs)
        return Columns(embed, width, rngs=rngs)

    return {name: encoder(name, shape) for name, shape in sorted(shapes.items())}


class Head(nnx.Module):
    """A linear layer, after a hidden one if `hidden` is given. Its input is scaled by `gain`."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        *,
        hidden: int | None,
        activation: Layer = nnx.relu,
        dropout: float,
        gain: float = 1.0,
        rngs: nnx.Rngs,
    ) -> None:
        self.hidden = nnx.Linear(inputs, hidden, rngs=rngs) if hidden else None
        self.activation = activation
        self.dropout = dropout_layer(dropout, rngs)
        self.gain = gain
        self.output = nnx.Linear(hidden or inputs, outputs, kernel_init=_output_init, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        """[batch, inputs] -> [batch, outputs]"""
        x = x * self.gain
        if self.hidden is not None:
            x = self.activation(self.hidden(x))  # [batch, hidden]
        return self.output(self.dropout(x))


class Mixed(nnx.Module):
    """A small encoder for each input, trained from scratch, and one head over all of them."""

    ignores_padding = True

    def __init__(
        self,
        input_shape: tuple[int, ...] | Shapes,
        num_outputs: int,
        *,
        width: Count,
        hidden: Count,
        dropout: Fraction,
        rngs: nnx.Rngs,
        category_counts: tuple[int, ...] = (),
        amount_positions: tuple[int, ...] | None = None,
        text_name: str = "inputs",
        vocabulary_size: int | None = None,
        padding_id: int = 0,
    ) -> None:
        others, texts = by_name(input_shape, text_name), {}
        if vocabulary_size:
            others.pop(text_name, None)
            texts[text_name] = Words(vocabulary_size, padding_id, rngs=rngs)
        encoders = encoders_for(others, category_counts, amount_positions, width, rngs)
        self.encoders = nnx.Dict(texts | encoders)
        joined = sum(encoder.width for encoder in self.encoders.values())
        self.head = Head(joined, num_outputs, hidden=hidden, dropout=dropout, rngs=rngs)

    def __call__(self, inputs: jax.Array | Mapping[str, jax.Array]) -> jax.Array:
        """[batch, ...] for each input -> [batch, outputs]"""
        named = inputs if isinstance(inputs, Mapping) else dict.fromkeys(self.encoders, inputs)
        vectors = [self.encoders[name](named[name]) for name in sorted(self.encoders)]
        return self.head(jnp.concatenate(vectors, axis=1))  # each is [batch, its width]
