"""Functions that several models share: reading inputs as images, remat and dropout."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
from flax import nnx

relu_init = nnx.initializers.he_normal()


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


def apply_blocks(blocks: Iterable[Any], x: jax.Array, *given: Any, remat: bool) -> jax.Array:
    """Calls the blocks in turn, each with the result of the one before and with what is `given`.

    With `remat`, the backward pass recomputes each block's activations instead of storing them.
    """

    def call(block: Any, x: jax.Array, *given: Any) -> jax.Array:
        return block(x, *given)

    for block in blocks:
        x = (nnx.remat(call) if remat else call)(block, x, *given)
    return x


def dropout_layer(rate: float, rngs: nnx.Rngs) -> Callable[[jax.Array], jax.Array]:
    """Returns dropout, or at a rate of 0 a plain function, which needs no random stream."""
    return nnx.Dropout(rate, rngs=rngs) if rate else nnx.identity
