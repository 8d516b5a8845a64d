"""A multilayer perceptron, for tables and flattened images."""

import itertools
import math

import jax
import jax.numpy as jnp
from flax import nnx

from ropeway.models.columns import require_plain
from ropeway.models.layers import by_name, embedding_init
from ropeway.models.mixed import Words
from ropeway.ranges import Count, Fraction

_LARGEST_EMBEDDING = 32


class Mlp(nnx.Module):
    """A multilayer perceptron: dense layers with ReLU and dropout, on the flattened input.

    A table's inputs may be a dict of `features`, `categories` and a text. Each column with many
    categories is then embedded, and so are the text's tokens.
    """

    ignores_padding = True

    def __init__(
        self,
        input_shape: tuple[int, ...] | dict[str, tuple[int, ...]],
        num_classes: int,
        *,
        hidden: tuple[Count, ...],
        dropout: Fraction,
        rngs: nnx.Rngs,
        category_counts: tuple[int, ...] = (),
        text_name: str | None = None,
        vocabulary_size: int = 0,
        padding_id: int = 0,
    ) -> None:
        self.lone = text_name or "features"  # the name of an input that comes without a dict
        shapes = by_name(input_shape, self.lone)
        require_plain("mlp", shapes, category_counts, text_name)
        self.embed = nnx.List(
            nnx.Embed(count, _embedding_width(count), embedding_init=embedding_init, rngs=rngs)
            for count in category_counts
        )
        self.words = Words(vocabulary_size, padding_id, rngs=rngs) if text_name else None
        joined = sum(embed.features for embed in self.embed)
        joined += math.prod(shapes["features"]) if "features" in shapes else 0
        joined += self.words.width if self.words else 0
        widths = (joined, *hidden)
        self.dense = nnx.List(nnx.Linear(*pair, rngs=rngs) for pair in itertools.pairwise(widths))
        self.dropout = nnx.Dropout(dropout, rngs=rngs)
        self.head = nnx.Linear(widths[-1], num_classes, rngs=rngs)

    def __call__(self, inputs: jax.Array | dict[str, jax.Array]) -> jax.Array:
        """[batch, ...] -> logits [batch, classes]"""
        named = by_name(inputs, self.lone)
        vectors = [embed(named["categories"][:, i]) for i, embed in enumerate(self.embed)]
        if "features" in named:
            vectors.append(named["features"].reshape(len(named["features"]), -1))
        if self.words is not None:
            vectors.append(self.words(named[self.lone]))
        x = jnp.concatenate(vectors, axis=1)  # [batch, embeddings + features]
        for dense in self.dense:
            x = self.dropout(nnx.relu(dense(x)))  # [batch, hidden[i]]
        return self.head(x)  # [batch, classes]


def _embedding_width(categories: int) -> int:
    return min(_LARGEST_EMBEDDING, math.ceil(math.sqrt(categories)))
