"""A multilayer perceptron, for tables and flattened images."""

import itertools
import math

import jax
import jax.numpy as jnp
from flax import nnx

from ropeway.errors import UserError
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
        shapes = input_shape if isinstance(input_shape, dict) else {self.lone: input_shape}
        if shapes.keys() - {"features", text_name, category_counts and "categories"}:
            raise UserError(
                f"model=mlp reads one array or a table's plain columns, and the inputs are a dict "
                f"of {', '.join(shapes)}. Use model=mixed, or a model of your own."
            )
        small = nnx.initializers.normal(0.01)  # so that a seldom seen category has little effect
        sizes = ((x, min(_LARGEST_EMBEDDING, math.ceil(math.sqrt(x)))) for x in category_counts)
        self.embed = nnx.List(nnx.Embed(*x, embedding_init=small, rngs=rngs) for x in sizes)
        self.words = Words(vocabulary_size, padding_id, rngs=rngs) if text_name else None
        width = math.prod(shapes.get("features", (0,))) + sum(x.features for x in self.embed)
        widths = (width + (self.words.width if self.words else 0), *hidden)
        self.dense = nnx.List(nnx.Linear(*pair, rngs=rngs) for pair in itertools.pairwise(widths))
        self.dropout = nnx.Dropout(dropout, rngs=rngs)
        self.head = nnx.Linear(widths[-1], num_classes, rngs=rngs)

    def __call__(self, inputs: jax.Array | dict[str, jax.Array]) -> jax.Array:
        """[batch, ...] -> logits [batch, classes]"""
        named = inputs if isinstance(inputs, dict) else {self.lone: inputs}
        vectors = [embed(named["categories"][:, i]) for i, embed in enumerate(self.embed)]
        if "features" in named:
            vectors.append(named["features"].reshape(len(named["features"]), -1))
        if self.words is not None:
            vectors.append(self.words(named[self.lone]))
        x = jnp.concatenate(vectors, axis=1)  # [batch, embeddings + features]
        for dense in self.dense:
            x = self.dropout(nnx.relu(dense(x)))  # [batch, hidden[i]]
        return self.head(x)  # [batch, classes]
