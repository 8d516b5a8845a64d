"""The form in which a device stores the state: arrays transposed, and several in one buffer."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ropeway.devices.graph.ir import Node


class StoredArray(NamedTuple):
    """The description of one array of the step's state inside a state input's buffer."""

    name: str
    position: int  # its index among the state's leaves
    shape: tuple[int, ...]  # its shape on the device, after the transpose
    permutation: tuple[int, ...]


def stored_arrays(state: Sequence[Node]) -> list[tuple[StoredArray, ...]]:
    """Returns the arrays in each state input."""
    return [node.attrs["holds"] for node in state]


def packed(state: Sequence[Node], leaves: Sequence[Any]) -> list[np.ndarray]:
    """Returns a new array for each state input, from the state's leaves."""
    return [packed_one(*pair, leaves) for pair in zip(state, stored_arrays(state), strict=True)]


def packed_one(node: Node, arrays: Sequence[StoredArray], leaves: Any) -> np.ndarray:
    """Returns a new array for one state input. `leaves` is indexed by position in the state."""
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
