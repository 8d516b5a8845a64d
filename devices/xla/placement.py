"""Placing arrays on a mesh of JAX's own devices, and fetching them back."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from ropeway.devices.replicas import AXIS
from ropeway.devices.sharding.layout import LocalShards, Resident, Shaped, Sharding
from ropeway.devices.target import LookUp, Tree

StateArray = np.ndarray | jax.Array | Resident  # what `Program.write` accepts


@dataclass(frozen=True)
class Placement:
    """A mesh with one replica on each device, and how the state is sharded among them."""

    mesh: Mesh
    sharding: Sharding

    @property
    def everywhere(self) -> NamedSharding:
        """The sharding that gives every replica the whole array."""
        return self.along(None)

    def along(self, axis: int | None) -> NamedSharding:
        """Returns the sharding that splits this axis among the replicas. None splits no axis."""
        return NamedSharding(self.mesh, P() if axis is None else P(*[None] * axis, AXIS))

    def shapes(self, state: Tree) -> Tree:
        """Returns the global shapes of the state's arrays, with their padding and shardings."""
        return jax.tree.map(
            lambda x, padded: shapes_on(self.along(self.sharding.axis_of(x)), padded),
            state,
            self.sharding.shapes(state, self.mesh.size),
        )

    def put(self, arrays: list[StateArray], may_alias: list[bool]) -> list[jax.Array]:
        """Places the state's arrays on the mesh. Each device receives only its own shards."""
        if self.mesh.is_multi_process:  # on different CPUs, random weights may round differently
            arrays = self._as_on_first_host(arrays)
        return list(map(self._put, arrays, may_alias))

    def view(self, array: jax.Array, like: Shaped) -> jax.Array | Resident:
        """Returns an array of the state without a copy.

        A sharded array becomes a `Resident` with the unpadded shape of `like`.
        """
        if self.sharding.axis_of(like) is None:
            return array
        own = functools.partial(self._own_piece, array, like)
        whole = functools.partial(self._gathered, array, like)
        return Resident(like.shape, like.dtype, array, whole, own)

    def _as_on_first_host(self, arrays: list[StateArray]) -> list[StateArray]:
        """Gives the first host's values to each replicated array that is not yet placed."""
        is_sent = [self.sharding.axis_of(x) is None and not self._is_placed(x) for x in arrays]
        if not any(is_sent):
            return arrays
        received = iter(multihost_utils.broadcast_one_to_all(list(compress(arrays, is_sent))))
        return [next(received) if sent else x for x, sent in zip(arrays, is_sent, strict=True)]

    def _is_placed(self, x: StateArray) -> bool:
        """Returns whether an array already has the shape and sharding that the state needs."""
        array, wanted = x.place if isinstance(x, Resident) else x, self.shapes(x)
        if not isinstance(array, jax.Array) or array.shape != wanted.shape:
            return False
        return array.sharding.is_equivalent_to(wanted.sharding, array.ndim)

    def _put(self, x: StateArray, may_alias: bool) -> jax.Array:
        wanted = self.shapes(x)
        if self._is_placed(x):
            array: Any = x.place if isinstance(x, Resident) else x
            return array if may_alias else array.copy()
        if self.sharding.axis_of(x) is None:
            return placed(np.asarray(x) if may_alias else np.array(x), wanted.sharding)
        values = np.asarray(x)
        shards = [
            jax.device_put(self.sharding.shard(values, replica), device)
            for replica, device in self._own_devices().items()
        ]
        return jax.make_array_from_single_device_arrays(wanted.shape, wanted.sharding, shards)

    def _own_devices(self) -> dict[int, jax.Device]:
        here = jax.process_index()
        return {n: x for n, x in enumerate(self.mesh.devices) if x.process_index == here}

    def _own_piece(self, array: jax.Array, like: Shaped) -> LocalShards:
        by_device, own = {x.device: x.data for x in array.addressable_shards}, self._own_devices()
        return self.sharding.joined(
            [np.asarray(by_device[x]) for x in own.values()], like, min(own)
        )

    def _gathered(self, array: jax.Array, like: Shaped) -> np.ndarray:
        if not self.mesh.is_multi_process:
            return self._own_piece(array, like).values
        padded = multihost_utils.process_allgather(array, tiled=True)
        return self.sharding.joined([padded], like).values


class Held:
    """Examples of which every device has a copy, and from which each makes its rows of a chunk."""

    def __init__(
        self, placement: Placement, slabs: Iterable[Tree], count: int, look_up: LookUp
    ) -> None:
        self._by_replica, everywhere = placement.along(1), placement.everywhere
        # Slab by slab, as the host may have less memory than the device.
        self._examples, start = None, 0
        for slab in slabs:
            self._examples = self._examples or jax.tree.map(
                lambda x: jnp.empty((count, *x.shape[1:]), x.dtype, device=everywhere), slab
            )
            filled = _filled(self._examples, placed(slab, everywhere), start)
            self._examples = jax.block_until_ready(filled)
            start += len(jax.tree.leaves(slab)[0])
        of_a_chunk = jax.vmap(jax.vmap(look_up, (None, 0)), (None, 0))
        rows = self._by_replica.spec
        self._rows = jax.jit(
            jax.shard_map(of_a_chunk, mesh=placement.mesh, in_specs=(P(), rows), out_specs=rows)
        )

    def __call__(self, choices: Tree) -> Tree:
        return self._rows(self._examples, placed(choices, self._by_replica))


@functools.partial(jax.jit, donate_argnums=0)
def _filled(whole: Tree, slab: Tree, start: int) -> Tree:
    return jax.tree.map(
        lambda x, y: jax.lax.dynamic_update_slice_in_dim(x, y, start, 0), whole, slab
    )


def shapes_on(sharding: NamedSharding, tree: Tree, *leading: int) -> Tree:
    """Returns the shapes of a tree's arrays, with this sharding and these extra leading axes."""
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((*leading, *x.shape), x.dtype, sharding=sharding), tree
    )


def placed(tree: Tree, sharding: NamedSharding) -> Tree:
    """Sends a tree's arrays from the host to this process's devices."""
    if sharding.is_fully_addressable:
        return jax.device_put(tree, sharding)
    # `device_put` would compare the whole array between the hosts, and each has only its rows.
    return jax.tree.map(
        lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__), tree
    )
