"""Images that PyTorch sees with their channels first, and that are held with them last.

The kernels want channels last. Between two convolutions nothing is transposed, so a target finds
the same patterns as in a model that was written for Flax.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

_HELD_AT = 0, 3, 1, 2  # the place in the held array of each of PyTorch's axes


@dataclass(frozen=True)
class ChannelsLast:
    """A tensor [batch, channels, height, width], held as [batch, height, width, channels]."""

    held: jax.Array

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.held.shape[axis] for axis in _HELD_AT)


def plain(tree: Any) -> Any:
    """Returns values with their axes in PyTorch's order."""
    return jax.tree.map(
        lambda x: x.held.transpose(_HELD_AT) if isinstance(x, ChannelsLast) else x, tree
    )


def channels_last(x: Any) -> jax.Array:
    """[batch, channels, ...] -> [batch, ..., channels]"""
    return x.held if isinstance(x, ChannelsLast) else jnp.moveaxis(x, 1, -1)


def channels_first(x: jax.Array) -> Any:
    """[batch, ..., channels] -> [batch, channels, ...]"""
    return ChannelsLast(x) if x.ndim == 4 else jnp.moveaxis(x, -1, 1)


def permute(x: Any, order: Sequence[int]) -> Any:
    """Reorders a tensor's axes, which moves no data between the two layouts of images."""
    order = tuple(axis % len(order) for axis in order)
    if isinstance(x, ChannelsLast):
        x, order = x.held, tuple(_HELD_AT[axis] for axis in order)
    return ChannelsLast(x) if order == _HELD_AT else jnp.transpose(x, order)


def in_order(function: Callable[..., Any]) -> Callable[..., Any]:
    """Adapts an operator that needs PyTorch's order of axes."""
    return lambda *args, **kwargs: function(*plain(args), **plain(kwargs))


def elementwise(function: Callable[..., Any]) -> Callable[..., Any]:
    """Adapts an operator to which the order of the axes makes no difference."""

    def as_held(x: Any) -> Any:
        if not getattr(x, "shape", ()):
            return x
        return channels_last(x if len(x.shape) == 4 else jnp.expand_dims(x, range(4 - x.ndim)))

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        ranks = (len(getattr(x, "shape", ())) for x in args)
        if not any(isinstance(x, ChannelsLast) for x in args) or max(ranks) > 4:
            return function(*plain(args), **kwargs)
        return ChannelsLast(function(*map(as_held, args), **kwargs))

    return call


def along_axis(function: Callable[..., Any], position: int = 1) -> Callable[..., Any]:
    """Adapts an operator that keeps the rank, and whose argument at `position` names axes."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if not all(isinstance(x, ChannelsLast) for x in jax.tree.leaves(args[0])):
            return function(*plain(args), **plain(kwargs))
        given = [jax.tree.map(channels_last, args[0]), *args[1:]]
        given[position] = jax.tree.map(_HELD_AT.__getitem__, given[position])
        return jax.tree.map(ChannelsLast, function(*given, **kwargs))

    return call
