import itertools
import math

import jax
from flax import nnx

from ropeway.ranges import Count, Fraction


class Mlp(nnx.Module):
    """A multilayer perceptron: dense layers with ReLU and dropout, on the flattened input."""

    def __init__(
        self,
        input_shape: tuple[int, ...],
        num_classes: int,
        *,
        hidden: tuple[Count, ...],
        dropout: Fraction,
        rngs: nnx.Rngs,
    ) -> None:
        widths = (math.prod(input_shape), *hidden)
        self.dense = nnx.List(nnx.Linear(*pair, rngs=rngs) for pair in itertools.pairwise(widths))
        self.dropout = nnx.Dropout(dropout, rngs=rngs)
        self.head = nnx.Linear(widths[-1], num_classes, rngs=rngs)

    def __call__(self, inputs: jax.Array) -> jax.Array:
        """[batch, ...] -> logits [batch, classes]"""
        x = inputs.reshape(len(inputs), -1)
        for dense in self.dense:
            x = self.dropout(nnx.relu(dense(x)))
        return self.head(x)
