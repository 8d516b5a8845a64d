"""The form in which a device keeps the state: arrays transposed, and several in one buffer."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ropeway.devices.graph.ir import Node


class StoredArray(NamedTuple):
    """One array of the step's state, as a state input holds it."""

    name: str
    position: int  # among the state's leaves
    shape: tuple[int, ...]  # on the device, that is, once it is transposed
    permutation: tuple[int, ...]


def stored_arrays(state: Sequence[Node]) -> list[tuple[StoredArray, ...]]:
    """Returns what each state input holds. In format 1 that is one array, as it is."""
    return [
        node.attrs.get("holds")
        or (StoredArray(node.layer, n, node.shape, (*range(len(node.shape)),)),)
        for n, node in enumerate(state)
    ]


def packed(state: Sequence[Node], leaves: Sequence[Any]) -> list[np.ndarray]:
    """Returns a new array for each state input, from the state's leaves."""
    return [packed_one(*pair, leaves) for pair in zip(state, stored_arrays(state), strict=True)]


def packed_one(node: Node, arrays: Sequence[StoredArray], leaves: Any) -> np.ndarray:
    """Returns a new array for one state input, from the leaves by their positions."""
    transposed = [
        np.asarray(leaves[x.position], node.dtype).transpose(x.permutation) for x in arrays
    ]
    return np.concatenate([x.ravel() for x in transposed]).reshape(node.shape)


def unpacked(state: Sequence[Node], buffers: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Returns the state's leaves, from an array for each state input."""
    leaves = {}
    for buffer, arrays in zip(buffers, stored_arrays(state), strict=True):
        ends = np.cumsum([math.prod(x.shape) for x in arrays])
        for x, flat in zip(arrays, np.split(np.ravel(buffer), ends[:-1]), strict=True):
            turned_back = flat.reshape(x.shape).transpose(np.argsort(x.permutation))
            leaves[x.position] = np.asarray(turned_back, order="C")
    return [leaves[position] for position in sorted(leaves)]
