"""The residual networks, for small images and for ImageNet."""

from typing import Annotated, Literal

import jax
from annotated_types import MinLen
from flax import nnx

from ropeway.models.blocks import Block, Body, ConvNorm, identity, unit_names
from ropeway.models.layers import as_images, image_shape, relu_init
from ropeway.ranges import Count, Fraction, Positive

_EXPANSION = 4  # the factor by which a bottleneck block's last convolution widens the channels


class ResNet(nnx.Module):
    """The residual network of He et al. (2016), with basic or bottleneck blocks.

    As in torchvision and timm, a bottleneck strides in its 3×3 convolution.
    """

    def __init__(
        self,
        input_shape: tuple[int, ...],
        num_classes: int,
        *,
        blocks: Annotated[tuple[Count, ...], MinLen(1)],
        width: Count,
        bottleneck: bool,
        stem: Literal["small", "large"],
        rngs: nnx.Rngs,
    ) -> None:
        size, stride = (7, 2) if stem == "large" else (3, 1)
        first = ConvNorm(
            image_shape(input_shape)[-1], width, size, nnx.relu, stride=stride, rngs=rngs
        )
        stages: list[list[Block]] = [[] for _ in blocks]
        inputs = width
        for stage, count in enumerate(blocks):
            for index in range(count):
                stride = 2 if stage > 0 and index == 0 else 1
                block, inputs = _residual(inputs, width * 2**stage, stride, bottleneck, rngs)
                stages[stage].append(block)
        self.body = Body(first, stages, pool=stem == "large")
        self.head = nnx.Linear(inputs, num_classes, rngs=rngs)

    def __call__(self, inputs: jax.Array) -> jax.Array:
        """[batch, ...] -> logits [batch, classes]"""
        features = self.body(as_images(inputs))  # [batch, features]
        return self.head(features)  # [batch, classes]

    def torch_names(self) -> dict[str, str]:
        """Returns each layer's name in timm and torchvision."""
        names = {"head": "fc"} | unit_names("body.stem", "conv1", "bn1")
        for stage, blocks in enumerate(self.body.stages):
            for index, block in enumerate(blocks):
                ours, theirs = f"body.stages.{stage}.{index}", f"layer{stage + 1}.{index}"
                names |= unit_names(
                    f"{ours}.shortcut", f"{theirs}.downsample.0", f"{theirs}.downsample.1"
                )
                for n in range(1, len(block.units) + 1):
                    names |= unit_names(
                        f"{ours}.units.{n - 1}", f"{theirs}.conv{n}", f"{theirs}.bn{n}"
                    )
        return names


def _residual(
    inputs: int, width: int, stride: int, bottleneck: bool, rngs: nnx.Rngs
) -> tuple[Block, int]:
    """Returns a basic or a bottleneck block, and its number of output channels."""
    outputs = width * _EXPANSION if bottleneck else width
    if bottleneck:
        units = [
            ConvNorm(inputs, width, 1, nnx.relu, rngs=rngs),
            ConvNorm(width, width, 3, nnx.relu, stride=stride, rngs=rngs),
            # The scale starts at 0, as in timm, or the many random blocks would magnify rounding.
            ConvNorm(width, outputs, 1, scale=0.0, rngs=rngs),
        ]
    else:
        units = [
            ConvNorm(inputs, width, 3, nnx.relu, stride=stride, rngs=rngs),
            ConvNorm(width, outputs, 3, rngs=rngs),
        ]
    keeps_shape = inputs == outputs and stride == 1
    shortcut = identity if keeps_shape else ConvNorm(inputs, outputs, 1, stride=stride, rngs=rngs)
    return Block(units, shortcut, nnx.relu), outputs


class ResNetBlock(nnx.Module):
    """A small network with a single residual block.

    It has max-pooling, one residual 1×1 convolution with batch norm, a global mean and a dense
    head. If the input has a different number of channels, a 3×3 stem first brings it to `channels`.
    """

    def __init__(
        self,
        input_shape: tuple[int, ...],
        num_classes: int,
        *,
        channels: Count,
        norm_momentum: Fraction,
        norm_epsilon: Positive,
        rngs: nnx.Rngs,
    ) -> None:
        in_channels = image_shape(input_shape)[-1]
        self.stem = (
            nnx.Conv(
                in_channels, channels, (3, 3), use_bias=False, kernel_init=relu_init, rngs=rngs
            )
            if in_channels != channels
            else None
        )
        self.conv = nnx.Conv(channels, channels, (1, 1), use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(channels, momentum=norm_momentum, epsilon=norm_epsilon, rngs=rngs)
        self.head = nnx.Linear(channels, num_classes, rngs=rngs)

    def __call__(self, inputs: jax.Array) -> jax.Array:
        """[batch, ...] -> logits [batch, classes]"""
        x = as_images(inputs)  # [batch, h, w, c]
        if self.stem is not None:
            x = nnx.relu(self.stem(x))  # [batch, h, w, channels]
        x = nnx.max_pool(x, (3, 3), (2, 2), "SAME")  # [batch, h/2, w/2, channels]
        x = nnx.relu(x + self.norm(self.conv(x)))
        x = x.mean(axis=(1, 2))  # [batch, channels]
        return self.head(x)  # [batch, classes]
