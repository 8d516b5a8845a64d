"""The frozen weights under a model's adapters, which a run stores only once."""

import hashlib
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property

import jax
import numpy as np

from ropeway.devices.target import Tree
from ropeway.pipelines.system import array_files
from ropeway.pipelines.training.state import Arrays, Weights


@dataclass(frozen=True, eq=False)
class Base:
    """The frozen weights under adapters. Checkpoints and the weights file hold only their hash."""

    weights: Weights

    @classmethod
    def among(cls, weights: Weights, names: Collection[str]) -> "Base":
        """Returns the base that consists of the named arrays of `weights`."""
        return cls(Weights(*({k: x for k, x in group.items() if k in names} for group in weights)))

    @cached_property
    def sha256(self) -> str:
        return sha256(self.weights)

    def removed_from(self, tree: Tree) -> Tree:
        """Returns the tree with the base's arrays removed from each `Weights` in it."""
        return self._map_weights(tree, lambda own, base: {k: own[k] for k in own if k not in base})

    def added_to(self, tree: Tree) -> Tree:
        """Returns the tree with the base's arrays added to each `Weights` in it."""
        return self._map_weights(tree, lambda own, base: own | base)

    def _map_weights(self, tree: Tree, change: Callable[[Arrays, Arrays], Arrays]) -> Tree:
        def is_weights(x: object) -> bool:
            return isinstance(x, Weights)

        def changed(x: Tree) -> Tree:
            return Weights(*map(change, x, self.weights)) if is_weights(x) else x

        return jax.tree.map(changed, tree, is_leaf=is_weights)


NO_BASE = Base(Weights({}, {}))  # the base of a model without adapters


def sha256(weights: Weights) -> str:
    """Returns a hash of every array's name, shape, type and bits."""
    digest = hashlib.sha256()
    for name, values in sorted(weights.arrays.items()):
        digest.update(f"{name} {values.shape} {values.dtype}".encode())
        digest.update(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
        array_files.release()
    return digest.hexdigest()
