"""The convolutional blocks that the ResNets, MobileNetV2 and the U-Net are built from."""

from collections.abc import Iterable, Sequence

import jax
from flax import nnx

from ropeway.models.layers import Layer, relu_init


def identity(x: jax.Array) -> jax.Array:
    """Returns its input unchanged, to serve as no activation or as a plain shortcut."""
    return x


class ConvNorm(nnx.Module):
    """A convolution, batch norm and an activation. `scale` is batch norm's initial scale."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        size: int,
        activation: Layer = identity,
        *,
        stride: int = 1,
        groups: int = 1,
        scale: float = 1.0,
        rngs: nnx.Rngs,
    ) -> None:
        self.conv = nnx.Conv(
            inputs,
            outputs,
            (size, size),
            stride,
            padding=size // 2,  # symmetric, as published weights expect, which SAME may not be
            feature_group_count=groups,
            use_bias=False,
            kernel_init=relu_init,
            rngs=rngs,
        )
        self.norm = nnx.BatchNorm(
            outputs,
            momentum=0.9,
            epsilon=1e-5,
            scale_init=nnx.initializers.constant(scale),
            rngs=rngs,
        )
        self.activation = activation

    def __call__(self, x: jax.Array) -> jax.Array:
        """[batch, height, width, inputs] -> [batch, height/stride, width/stride, outputs]"""
        return self.activation(self.norm(self.conv(x)))


class Block(nnx.Module):
    """A sequence of `ConvNorm` units, with an optional residual connection.

    `shortcut(inputs)` is added to the units' result before the activation.
    """

    def __init__(
        self,
        units: Iterable[ConvNorm],
        shortcut: Layer | None,
        activation: Layer = identity,
    ) -> None:
        self.units = nnx.List(units)
        self.shortcut = shortcut
        self.activation = activation

    def __call__(self, inputs: jax.Array) -> jax.Array:
        x = inputs
        for unit in self.units:
            x = unit(x)
        return self.activation(x if self.shortcut is None else x + self.shortcut(inputs))


class Body(nnx.Module):
    """A network without its head: a stem, stages of blocks, and global average pooling."""

    def __init__(self, stem: ConvNorm, stages: Sequence[Sequence[Block]], *, pool: bool) -> None:
        self.stem = stem
        self.pool = pool
        self.stages = nnx.List(map(nnx.List, stages))

    def __call__(self, images: jax.Array) -> jax.Array:
        """[batch, height, width, channels] -> [batch, features]"""
        x = self.stem(images)  # [batch, h, w, c]
        if self.pool:
            x = nnx.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))  # [batch, h/2, w/2, c]
        for stage in self.stages:
            for block in stage:
                x = block(x)  # a stage's first block may halve h and w, and change c
        return x.mean(axis=(1, 2))  # [batch, c]


def unit_names(unit: str, conv: str, norm: str) -> dict[str, str]:
    """Maps a `ConvNorm`'s two layers to their PyTorch names, for a model's `torch_names`."""
    return {f"{unit}.conv": conv, f"{unit}.norm": norm}
