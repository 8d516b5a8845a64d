"""A generative adversarial network that draws digits."""

import math
from typing import Any

import jax
import numpy as np
from flax import nnx

import ropeway

NOISE, WIDTH = 16, 128


def layers(inputs: int, outputs: int, rngs: nnx.Rngs) -> nnx.Sequential:
    sizes = (inputs, WIDTH), (WIDTH, WIDTH), (WIDTH, outputs)
    first, second, last = (nnx.Linear(*size, rngs=rngs) for size in sizes)
    return nnx.Sequential(first, nnx.leaky_relu, second, nnx.leaky_relu, last)


class Players(nnx.Module):
    """A generator and a critic. Calling it gives the critic's logits, high for a real image."""

    def __init__(self, input_shape: tuple[int, ...], rngs: nnx.Rngs) -> None:
        self.generator = layers(NOISE, math.prod(input_shape), rngs)
        self.critic = layers(math.prod(input_shape), 1, rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        return self.critic(images.reshape(len(images), -1))[:, 0]


def draw(model: Players, like: jax.Array, _: Any) -> jax.Array:
    noise = jax.random.normal(jax.random.key(0), (12, NOISE))
    return model.generator(noise).reshape(12, *like.shape[1:])


class Gan(ropeway.Task):
    """The critic takes a step, and then the generator takes one against the improved critic."""

    turns = {"critic_loss": "critic", "generator_loss": "generator"}  # noqa: RUF012

    def losses(self, model: Players, batch: dict[str, Any], keys: jax.Array) -> dict[str, Any]:
        fakes = model.generator(jax.vmap(lambda key: jax.random.normal(key, (NOISE,)))(keys))
        on_real, on_fake = model(batch["inputs"]), model(fakes)
        return {
            "critic_loss": nnx.softplus(-on_real) + nnx.softplus(on_fake),
            "generator_loss": nnx.softplus(-on_fake),
        }

    def preview(self, run: Any, step: int, split: ropeway.Split, model: Any) -> None:
        images = model(draw, split.take(np.arange(1))["inputs"])
        with run.figure(f"samples/{step:06}.png", 8, 1) as figure:
            figure.add_subplot(xticks=[], yticks=[]).imshow(np.hstack(images)[..., 0], cmap="gray")
