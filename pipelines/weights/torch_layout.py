"""Arrays by PyTorch's names and in its layout, to and from a network's own.

A model says where its names differ with `torch_names`, and may rearrange a file's arrays first
with `torch_arrays`.
"""

import numpy as np

from ropeway.pipelines.training.network import Network
from ropeway.pipelines.training.state import Arrays

_LEAVES = {
    "kernel": "weight",
    "embedding": "weight",
    "scale": "weight",
    "mean": "running_mean",
    "var": "running_var",
}


def from_torch(arrays: Arrays, network: Network) -> Arrays:
    """Returns them as the network has them. What it has no name for keeps its own."""
    arrays = getattr(network.structure, "torch_arrays", dict)(arrays)
    left = {name: x for name, x in arrays.items() if not name.endswith("num_batches_tracked")}
    found = {}
    for name, theirs in _names(network).items():
        if theirs in left:
            x = left.pop(theirs)
            # [outputs, inputs, *window] -> [*window, inputs, outputs]
            found[name] = np.moveaxis(x, (0, 1), (-1, -2)) if _is_kernel(name, x) else x
    return left | found


def to_torch(arrays: Arrays, network: Network) -> Arrays:
    """The inverse of `from_torch`."""
    names = _names(network)
    return {
        names[name]: np.ascontiguousarray(
            np.moveaxis(x, (-1, -2), (0, 1)) if _is_kernel(name, x) else x
        )
        for name, x in arrays.items()
    }


def _names(network: Network) -> dict[str, str]:
    renamed: dict[str, str] = getattr(network.structure, "torch_names", dict)()

    def theirs(name: str) -> str:
        layer, _, leaf = name.rpartition(".")
        return renamed.get(name, f"{renamed.get(layer, layer)}.{_LEAVES.get(leaf, leaf)}")

    return {name: theirs(name) for name in network.shapes.arrays}


def _is_kernel(name: str, x: np.ndarray) -> bool:
    return name.rpartition(".")[2] == "kernel" and x.ndim > 1
