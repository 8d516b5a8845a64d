"""How the state's arrays are sharded among the replicas, by their shapes and types alone."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

# An array with fewer entries is not worth sharding. Vectors are mostly biases and scales.
_LEAST_MATRIX, _LEAST_VECTOR = 2**10, 2**16


class Shaped(Protocol):
    """An array, or anything that stands for one, of which only the shape and the type are read."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...


@dataclass(frozen=True)
class LocalShards:
    """The consecutive shards of an array that one process holds, without their padding."""

    values: np.ndarray
    axis: int


@dataclass(frozen=True)
class Sharding:
    """The rule that cuts each large array of floats along one axis into `count` equal shards.

    An axis that does not divide is padded at its end. With a count of 1, every array stays whole
    and the value is false.
    """

    count: int = 1

    def __bool__(self) -> bool:
        return self.count > 1

    def axis_of(self, x: Shaped) -> int | None:
        """Returns the axis along which an array is sharded, or None if the array stays whole.

        It is the first of the axes that need the least padding.
        """
        rank = len(x.shape)
        is_large = math.prod(x.shape) >= (_LEAST_MATRIX if rank > 1 else _LEAST_VECTOR)
        if not (self and is_large and jnp.issubdtype(x.dtype, jnp.floating)):
            return None
        # With three or more axes, the first may stack a scan's layers, which are gathered singly.
        axes = range(1 if rank > 2 else 0, rank)
        return min(axes, key=lambda axis: self.length(x.shape[axis]) / x.shape[axis])

    def length(self, size: int) -> int:
        """Returns the length of each shard of an axis with this size."""
        return -(-size // self.count)

    def shapes(self, tree: Any, replicas: int = 1) -> Any:
        """Returns the shape and type of `replicas` padded shards of each array, concatenated."""

        def held(x: Shaped) -> jax.ShapeDtypeStruct:
            shape = list(x.shape)
            if (axis := self.axis_of(x)) is not None:
                shape[axis] = replicas * self.length(shape[axis])
            return jax.ShapeDtypeStruct(tuple(shape), x.dtype)

        return jax.tree.map(held, tree)

    def piece(self, x: np.ndarray, replicas: range) -> LocalShards | np.ndarray:
        """Returns these replicas' shards of an array, or the array itself if it is not sharded."""
        if (axis := self.axis_of(x)) is None:
            return x
        length = self.length(x.shape[axis])
        return LocalShards(_cut(x, axis, replicas.start * length, replicas.stop * length), axis)

    def shard(self, x: np.ndarray, replica: int) -> np.ndarray:
        """Returns one replica's padded shard of an array, or the array if it is not sharded."""
        if not isinstance(own := self.piece(x, range(replica, replica + 1)), LocalShards):
            return own
        missing = np.subtract(self.shapes(x).shape, own.values.shape)
        return np.pad(own.values, [(0, n) for n in missing])

    def joined(self, shards: Sequence[np.ndarray], like: Shaped, first: int = 0) -> LocalShards:
        """Concatenates the shards of replica `first` onwards, and drops their padding.

        `like` has the shape of the whole array.
        """
        axis = self.axis_of(like)
        assert axis is not None
        left = max(like.shape[axis] - first * self.length(like.shape[axis]), 0)
        return LocalShards(_cut(np.concatenate(shards, axis), axis, 0, left), axis)


@dataclass(frozen=True, eq=False)
class Resident:
    """An array of a program's state that stays on the devices until NumPy asks for it.

    Another program of the same target accepts it without a transfer to the host. If the array is
    sharded among several processes, all of them must fetch it together.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    place: Any  # where the array is, in a form that only its target understands
    fetch: Callable[[], np.ndarray]
    fetch_own: Callable[[], LocalShards | np.ndarray]  # fetches only this process's shards

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.fetch(), dtype)


def _cut(x: np.ndarray, axis: int, start: int, stop: int) -> np.ndarray:
    return x[(slice(None),) * axis + (slice(start, stop),)]
