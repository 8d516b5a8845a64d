"""A network with fixed weights, for tasks that call it outside a step, as when they generate."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np

from ropeway.devices.sharding.layout import Resident
from ropeway.devices.target import Tree
from ropeway.pipelines.training.state import Weights


@dataclass(frozen=True, eq=False)
class BoundNetwork:
    """A network with fixed weights, which implements the `BoundModel` that tasks are given.

    The weights move to the device at the first call. Weights that are sharded over JAX's devices
    stay sharded, and the compiler partitions the work.
    """

    structure: Any
    compiled: Callable[..., Tree]
    weights: Weights

    def __call__(self, function: Callable[..., Tree], inputs: Tree, state: Tree = ()) -> Tree:
        inputs, state = jax.device_put((inputs, state), self._sharding)
        return self.compiled(function, self._sharding, self._device_weights, inputs, state)

    @cached_property
    def _sharding(self) -> jax.sharding.Sharding:
        """The sharding of inputs and results: replicated on the weights' mesh, or one device."""
        for x in filter(_is_on_a_mesh, self.weights.arrays.values()):
            return jax.NamedSharding(x.place.sharding.mesh, jax.P())
        with jax.ensure_compile_time_eval():  # a task may first call its model under `jax.jit`
            return jax.device_put(0, jax.local_devices()[0]).sharding

    @cached_property
    def _device_weights(self) -> Weights:
        def to_device(x: Any) -> jax.Array:
            if _is_on_a_mesh(x):
                return x.place
            if not isinstance(x, jax.Array):
                return jax.device_put(np.asarray(x), self._sharding)
            is_there = x.sharding.device_set == self._sharding.device_set
            return x if is_there else jax.device_put(x.addressable_data(0), self._sharding)

        return jax.tree.map(to_device, self.weights)


def _is_on_a_mesh(x: object) -> bool:
    return isinstance(x, Resident) and isinstance(x.place, jax.Array)
