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

    A table with columns of many categories comes as a dict, and each such column is embedded.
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
        # Small at first, so that a category that is seldom or never trained has little effect.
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
            parts = [embed(inputs["categories"][:, i]) for i, embed in enumerate(self.embed)]
            parts += [inputs["features"]] if "features" in inputs else []
            inputs = jnp.concatenate(parts, axis=1)
        x = inputs.reshape(len(inputs), -1)
        for dense in self.dense:
            x = self.dropout(nnx.relu(dense(x)))
        return self.head(x)


def _embedding_size(count: int) -> int:
    return min(_LARGEST_EMBEDDING, math.ceil(math.sqrt(count)))
