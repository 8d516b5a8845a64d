"""A multilayer perceptron, for tables and flattened images."""

import itertools
import math

import jax
import jax.numpy as jnp
from flax import nnx

from ropeway.ranges import Count, Fraction

_LARGEST_EMBEDDING = 32


class Mlp(nnx.Module):
    """A multilayer perceptron: dense layers with ReLU and dropout, on the flattened input.

    If a table has columns with many categories, the inputs are a dict of `categories` and
    `features`, and each of those columns is embedded.
    """

    def __init__(
        self,
        input_shape: tuple[int, ...] | dict[str, tuple[int, ...]],
        num_classes: int,
        *,
        hidden: tuple[Count, ...],
        dropout: Fraction,
        rngs: nnx.Rngs,
        category_counts: tuple[int, ...] = (),
    ) -> None:
        # Embeddings start small, so that a category that is seldom or never seen has little effect.
        small = nnx.initializers.normal(0.01)
        self.embed = nnx.List(
            nnx.Embed(count, _embedding_size(count), embedding_init=small, rngs=rngs)
            for count in category_counts
        )
        shape = input_shape.get("features", (0,)) if isinstance(input_shape, dict) else input_shape
        widths = (math.prod(shape) + sum(map(_embedding_size, category_counts)), *hidden)
        self.dense = nnx.List(nnx.Linear(*pair, rngs=rngs) for pair in itertools.pairwise(widths))
        self.dropout = nnx.Dropout(dropout, rngs=rngs)
        self.head = nnx.Linear(widths[-1], num_classes, rngs=rngs)

    def __call__(self, inputs: jax.Array | dict[str, jax.Array]) -> jax.Array:
        """[batch, ...] -> logits [batch, classes]"""
        if isinstance(inputs, dict):  # categories [batch, columns] and features [batch, features]
            vectors = [embed(inputs["categories"][:, i]) for i, embed in enumerate(self.embed)]
            if "features" in inputs:
                vectors.append(inputs["features"])
            inputs = jnp.concatenate(vectors, axis=1)  # [batch, embeddings + features]
        x = inputs.reshape(len(inputs), -1)  # [batch, features]
        for dense in self.dense:
            x = self.dropout(nnx.relu(dense(x)))  # [batch, hidden[i]]
        return self.head(x)  # [batch, classes]


def _embedding_size(count: int) -> int:
    return min(_LARGEST_EMBEDDING, math.ceil(math.sqrt(count)))
