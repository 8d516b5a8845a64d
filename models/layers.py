"""What the models share."""

import math

import jax
from flax import nnx

relu_init = nnx.initializers.he_normal()


def image_shape(input_shape: tuple[int, ...]) -> tuple[int, int, int]:
    """Returns the (height, width, channels) as which convolutions read an example's shape."""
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
