"""The weights under a model's adapters. They never change, so a run stores them only once."""

import hashlib
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import jax

from ropeway.devices.target import Tree
from ropeway.pipelines.training.state import Weights


@dataclass(frozen=True, eq=False)
class Base:
    """Frozen weights, which checkpoints and the weights file name by their hash."""

    weights: Weights

    @classmethod
    def among(cls, weights: Weights, names: Collection[str]) -> "Base":
        return cls(Weights(*({k: x for k, x in own.items() if k in names} for own in weights)))

    @cached_property
    def sha256(self) -> str:
        return sha256(self.weights)

    def taken_from(self, tree: Tree) -> Tree:
        """The tree, with these arrays left out of each `Weights` in it."""
        return self._in_each(tree, lambda own, base: {k: own[k] for k in own if k not in base})

    def added_to(self, tree: Tree) -> Tree:
        """The inverse of `taken_from`."""
        return self._in_each(tree, lambda own, base: own | base)

    def _in_each(self, tree: Tree, change: Tree) -> Tree:
        def is_weights(x: Tree) -> bool:
            return isinstance(x, Weights)

        def changed(x: Tree) -> Tree:
            return Weights(*map(change, x, self.weights)) if is_weights(x) else x

        return jax.tree.map(changed, tree, is_leaf=is_weights)


NO_BASE = Base(Weights({}, {}))  # of a model without adapters


def sha256(weights: Weights) -> str:
    """Returns a hash of every array's name, shape, type and bits."""
    digest = hashlib.sha256()
    for name, values in sorted(weights.arrays.items()):
        digest.update(f"{name} {values.shape} {values.dtype}".encode())
        digest.update(values.tobytes())
    return digest.hexdigest()
