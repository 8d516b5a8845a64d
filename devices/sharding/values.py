"""The forms in which a replica holds a traced value, and the collectives that convert them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array, lax

from ropeway.devices.replicas import AXIS
from ropeway.devices.sharding.layout import Sharding


@dataclass(frozen=True, eq=False)
class Whole:
    """A value that the replica holds in full.

    `varies` says whether it may differ between the replicas, as activations do.
    """

    array: Any  # a JAX array, or a jaxpr's constant or literal
    varies: bool
    fill: Array | None = None  # the scalar, if the array is only a broadcast scalar


@dataclass(frozen=True, eq=False)
class Shard:
    """This replica's shard of a value that is the same on all replicas."""

    array: Array
    axis: int
    size: int  # the full size of that axis, without the padding
    # Reshapes and similar operations that run after each gather, so that the value stays sharded.
    deferred: tuple[Callable[[Array], Array], ...] = ()
    varies: ClassVar[bool] = False


@dataclass(frozen=True, eq=False)
class Addend:
    """This replica's term of a sum over all replicas. The all-reduce waits until it is needed."""

    array: Array
    varies: ClassVar[bool] = False

    @cached_property
    def total(self) -> Array:
        return lax.psum(self.array, AXIS)


Value = Whole | Shard | Addend


def whole(value: Value) -> Array:
    """Returns a value in full. A shard is gathered again at each call."""
    if not isinstance(value, Shard):
        return value.total if isinstance(value, Addend) else value.array
    # Every back end's collectives work on the first axis.
    padded = lax.all_gather(jnp.moveaxis(value.array, value.axis, 0), AXIS, tiled=True)
    x = jnp.moveaxis(lax.slice_in_dim(padded, 0, value.size), 0, value.axis)
    for change in value.deferred:
        x = change(x)
    return x


def operands_of(values: Sequence[Value]) -> list[Array]:
    """Returns an operation's operands in full, gathering no shard before the activations exist.

    Without that order, a compiler would gather all weights at the start, or keep the gathered
    weights of the forward pass for the backward pass.
    """
    shards = [x for x in values if isinstance(x, Shard)]
    others = [x for x in values if x.varies]
    if shards and others:
        tied = dict(zip(shards + others, with_barrier(shards + others), strict=True))
        values = [tied.get(x, x) for x in values]
    return list(map(whole, values))


def with_barrier(values: Sequence[Value]) -> list[Value]:
    """Returns the values behind a barrier, so that none is used until all have been computed."""
    arrays = lax.optimization_barrier([x.array for x in values])
    return [with_array(x, array) for x, array in zip(values, arrays, strict=True)]


def with_array(value: Value, array: Array) -> Value:
    """Returns a value of the same form as `value` that holds another array."""
    if isinstance(value, Shard):
        return Shard(array, value.axis, value.size, value.deferred)
    return Addend(array) if isinstance(value, Addend) else Whole(array, value.varies)


def own_shard(value: Value, axis: int, sharding: Sharding) -> Shard:
    """Returns this replica's shard of a value that is the same on all replicas."""
    if isinstance(value, Shard) and value.axis == axis and not value.deferred:
        return value
    x = jnp.asarray(whole(value))
    length = sharding.length(size := x.shape[axis])
    if isinstance(value, Whole) and value.fill is not None:
        shape = (*x.shape[:axis], length, *x.shape[axis + 1 :])
        return Shard(lax.broadcast(value.fill, shape), axis, size)
    start = lax.axis_index(AXIS) * length
    own = lax.dynamic_slice_in_dim(_padded(x, axis, sharding), start, length, axis)
    return Shard(own, axis, size)


def shard_of_sum(x: Array, axis: int, sharding: Sharding) -> Shard:
    """Returns this replica's shard of the sum over all replicas, in float32: a reduce-scatter."""
    padded = jnp.moveaxis(_padded(x.astype(jnp.float32), axis, sharding), axis, 0)
    own = lax.psum_scatter(padded, AXIS, tiled=True)
    return Shard(jnp.moveaxis(own, 0, axis), axis, x.shape[axis])


def without_padding(shard: Shard, sharding: Sharding) -> Array:
    """Returns a shard with zeros in its padding, where a computation may have left anything."""
    x, length = shard.array, shard.array.shape[shard.axis]
    if length * sharding.count == shard.size:
        return x
    is_real = lax.axis_index(AXIS) * length + jnp.arange(length) < shard.size
    return jnp.where(is_real.reshape(-1, *[1] * (x.ndim - 1 - shard.axis)), x, 0)


def _padded(x: Array, axis: int, sharding: Sharding) -> Array:
    missing = -x.shape[axis] % sharding.count
    return jnp.pad(x, [(0, missing * (n == axis)) for n in range(x.ndim)]) if missing else x
