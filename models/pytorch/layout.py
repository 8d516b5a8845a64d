"""Images that PyTorch sees with their channels first, and that are held with them last.

The kernels want channels last. Between two convolutions nothing is transposed, so a target finds
the same patterns as in a model that was written for Flax.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

HELD_AT = 0, 3, 1, 2  # the place in the held array of each of PyTorch's axes


@dataclass(frozen=True)
class ChannelsLast:
    """A tensor [batch, channels, height, width], held as [batch, height, width, channels]."""

    held: jax.Array

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.held.shape[axis] for axis in HELD_AT)


Tensor = jax.Array | ChannelsLast  # a value of a graph, in either layout


def plain(tree: Any) -> Any:
    """Returns values with their axes in PyTorch's order."""
    return jax.tree.map(
        lambda x: x.held.transpose(HELD_AT) if isinstance(x, ChannelsLast) else x, tree
    )


def channels_last(x: Tensor) -> jax.Array:
    """[batch, channels, ...] -> [batch, ..., channels]"""
    return x.held if isinstance(x, ChannelsLast) else jnp.moveaxis(x, 1, -1)


def channels_first(x: jax.Array) -> Tensor:
    """[batch, ..., channels] -> [batch, channels, ...]"""
    return ChannelsLast(x) if x.ndim == 4 else jnp.moveaxis(x, -1, 1)


def permute(x: Tensor, order: Sequence[int]) -> Tensor:
    """Reorders a tensor's axes, which moves no data between the two layouts of images."""
    order = tuple(axis % len(order) for axis in order)
    if isinstance(x, ChannelsLast):
        x, order = x.held, tuple(HELD_AT[axis] for axis in order)
    return ChannelsLast(x) if order == HELD_AT else jnp.transpose(x, order)
