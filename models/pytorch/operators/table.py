"""How a function of JAX arrays becomes an entry of the table, for tensors in either layout."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ropeway.models.pytorch.layout import HELD_AT, ChannelsLast, channels_last, plain

Operator = Callable[..., Any]
Table = dict[str, Operator]


def table(entries: Table, adapt: Callable[[Operator], Operator] | None = None) -> Table:
    """Adapts each entry, and lists it under each of its names. A bare one is `.default`."""
    return {
        name if "." in name else f"{name}.default": adapt(function) if adapt else function
        for names, function in entries.items()
        for name in names.split()
    }


def in_order(function: Operator) -> Operator:
    """Adapts an operator that needs PyTorch's order of axes."""
    return lambda *args, **kwargs: function(*plain(args), **plain(kwargs))


def elementwise(function: Operator) -> Operator:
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


def along_axis(function: Operator, position: int = 1) -> Operator:
    """Adapts an operator that keeps the rank, and whose argument at `position` names axes."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if not all(isinstance(x, ChannelsLast) for x in jax.tree.leaves(args[0])):
            return function(*plain(args), **plain(kwargs))
        given = [jax.tree.map(channels_last, args[0]), *args[1:]]
        given[position] = jax.tree.map(HELD_AT.__getitem__, given[position])
        return jax.tree.map(ChannelsLast, function(*given, **kwargs))

    return call
