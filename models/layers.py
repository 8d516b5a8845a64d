"""What several models share: initialisers, reading their inputs, remat and dropout."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

import jax
from flax import nnx

Layer = Callable[[jax.Array], jax.Array]  # a module, or a plain function in its place
Shapes = Mapping[str, tuple[int, ...]]  # of one example of each input, by its name
Input = TypeVar("Input", jax.Array, tuple[int, ...])

relu_init = nnx.initializers.he_normal()
# Embeddings start small, so that a word or a category that is seldom seen has little effect.
embedding_init = nnx.initializers.normal(0.01)


def by_name(inputs: Input | Mapping[str, Input], lone: str) -> dict[str, Input]:
    """Returns a model's inputs, or their shapes, as a dict. A single one is called `lone`."""
    return dict(inputs) if isinstance(inputs, Mapping) else {lone: inputs}


def image_shape(input_shape: tuple[int, ...]) -> tuple[int, int, int]:
    """Returns an example's shape as the (height, width, channels) that convolutions read."""
    match input_shape:
        case (features,):
            return 1, features, 1
        case (height, width):
            return height, width, 1
    *rows, width, channels = input_shape
    return math.prod(rows), width, channels


def as_images(inputs: jax.Array) -> jax.Array:
    """Reshapes a batch [batch, ...] to [batch, height, width, channels]."""
    return inputs.reshape(len(inputs), *image_shape(inputs.shape[1:]))


def apply_blocks(
    blocks: Iterable[Callable[..., jax.Array]], x: jax.Array, *given: object, remat: bool
) -> jax.Array:
    """Calls the blocks in turn, each with the result of the one before and with what is `given`.

    With `remat`, the backward pass recomputes each block's activations instead of storing them.
    """

    def call(block: Callable[..., jax.Array], x: jax.Array, *given: object) -> jax.Array:
        return block(x, *given)

    for block in blocks:
        x = (nnx.remat(call) if remat else call)(block, x, *given)
    return x


def dropout_layer(rate: float, rngs: nnx.Rngs) -> Layer:
    """Returns dropout, or at a rate of 0 a plain function, which needs no random stream."""
    return nnx.Dropout(rate, rngs=rngs) if rate else nnx.identity
