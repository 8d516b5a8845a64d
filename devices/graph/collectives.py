"""All-gather and reduce-scatter, composed from the all-reduce that every back end has."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from ropeway.devices.graph.rules import Unsupported
from ropeway.devices.replicas import AXIS


def is_along_first_axis(*, tiled: bool, **params: Any) -> bool:
    """Returns whether a collective with these parameters joins or cuts the first axis."""
    return tiled and not params.get("all_gather_dimension", params.get("scatter_dimension"))


def all_gather(x: Array, *, axis_size: int, **params: Any) -> Array:
    """Rewrites `all_gather` as an all-reduce of each replica's shard, padded with zeros."""
    own = jnp.where(_is_own(x, axis_size, params), x, 0).astype(jnp.float32)
    return lax.psum(own, AXIS).astype(x.dtype).reshape(-1, *x.shape[1:])


def reduce_scatter(x: Array, *, axis_size: int, **params: Any) -> Array:
    """Rewrites `reduce_scatter` as an all-reduce, of which each replica keeps its shard."""
    shards = lax.psum(x, AXIS).reshape(axis_size, -1, *x.shape[1:])
    return jnp.where(_is_own(x, axis_size, params), shards, 0).sum(axis=0)


def _is_own(x: Array, count: int, params: dict[str, Any]) -> Array:
    if not (is_along_first_axis(**params) and jnp.issubdtype(x.dtype, jnp.floating)):
        raise Unsupported("other than on floats, tiled along the first axis")
    return (jnp.arange(count) == lax.axis_index(AXIS)).reshape(-1, *[1] * x.ndim)
