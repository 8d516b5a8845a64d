"""A U-Net, which gives every pixel a class."""

from itertools import pairwise

import jax
import jax.numpy as jnp
from flax import nnx

from ropeway.models.blocks import Block, ConvNorm
from ropeway.models.layers import as_images, image_shape
from ropeway.ranges import Count


class UNet(nnx.Module):
    """The network of Ronneberger et al. (2015), with batch norm, for images of any size."""

    def __init__(
        self,
        input_shape: tuple[int, ...],
        num_classes: int,
        *,
        width: Count,
        levels: Count,
        rngs: nnx.Rngs,
    ) -> None:
        widths = [width * 2**level for level in range(levels)]
        self.body = EncoderDecoder(image_shape(input_shape)[-1], widths, rngs)
        self.head = nnx.Linear(width, num_classes, rngs=rngs)

    def __call__(self, inputs: jax.Array) -> jax.Array:
        """[batch, height, width, channels] -> logits [batch, height, width, classes]"""
        features = self.body(as_images(inputs))  # [batch, height, width, features]
        return self.head(features)


class EncoderDecoder(nnx.Module):
    """A U-Net without its head. `widths` has each level's channels, finest level first."""

    def __init__(self, channels: int, widths: list[int], rngs: nnx.Rngs) -> None:
        self.stem = _two_convolutions(channels, widths[0], rngs)
        steps = list(pairwise(widths))
        self.down = nnx.List(_two_convolutions(upper, lower, rngs) for upper, lower in steps)
        self.narrow = nnx.List(ConvNorm(lower, upper, 1, rngs=rngs) for upper, lower in steps[::-1])
        self.up = nnx.List(_two_convolutions(2 * upper, upper, rngs) for upper, _ in steps[::-1])

    def __call__(self, images: jax.Array) -> jax.Array:
        """[batch, height, width, channels] -> features [batch, height, width, widths[0]]"""
        x = self.stem(images)  # [batch, h, w, c]
        skips = []
        for block in self.down:
            skips.append(x)
            x = nnx.max_pool(x, (2, 2), (2, 2), "SAME")  # [batch, h/2, w/2, c], rounded up
            x = block(x)  # [batch, h/2, w/2, 2c]
        for narrow, block, skip in zip(self.narrow, self.up, reversed(skips), strict=True):
            x = narrow(x)  # [batch, h/2, w/2, c]
            x = x.repeat(2, axis=1).repeat(2, axis=2)  # one too long where h or w is odd
            x = x[:, : skip.shape[1], : skip.shape[2]]  # [batch, h, w, c]
            x = jnp.concatenate([skip, x], axis=-1)  # [batch, h, w, 2c]
            x = block(x)  # [batch, h, w, c]
        return x


def _two_convolutions(inputs: int, outputs: int, rngs: nnx.Rngs) -> Block:
    units = [ConvNorm(channels, outputs, 3, nnx.relu, rngs=rngs) for channels in (inputs, outputs)]
    return Block(units, shortcut=None)
