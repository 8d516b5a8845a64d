"""Converts arrays between a network's names and layout and those of PyTorch.

A model's `torch_names` method gives PyTorch's name for each layer whose name differs. Its
`torch_arrays` method may rearrange a file's arrays first, which `stored_arrays` reverses.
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
    """Returns PyTorch's arrays in the network's names and layout. Unknown arrays are unchanged."""
    arrays = getattr(network.structure, "torch_arrays", dict)(arrays)
    unmatched = {name: x for name, x in arrays.items() if not name.endswith("num_batches_tracked")}
    found = {}
    for name, torch_name in _names(network).items():
        if torch_name in unmatched:
            x = unmatched.pop(torch_name)
            # [outputs, inputs, *window] -> [*window, inputs, outputs]
            found[name] = np.moveaxis(x, (0, 1), (-1, -2)) if _is_kernel(name, x) else x
    return unmatched | found


def to_torch(arrays: Arrays, network: Network) -> Arrays:
    """Returns a network's arrays in PyTorch's names and layout."""
    names = _names(network)
    by_layer = {
        names[name]: np.moveaxis(x, (-1, -2), (0, 1)) if _is_kernel(name, x) else x
        for name, x in arrays.items()
    }
    return getattr(network.structure, "stored_arrays", dict)(by_layer)


def _names(network: Network) -> dict[str, str]:
    renamed: dict[str, str] = getattr(network.structure, "torch_names", dict)()

    def torch_name(name: str) -> str:
        layer, _, leaf = name.rpartition(".")
        return renamed.get(name, f"{renamed.get(layer, layer)}.{_LEAVES.get(leaf, leaf)}")

    return {name: torch_name(name) for name in network.shapes.arrays}


def _is_kernel(name: str, x: np.ndarray) -> bool:
    return name.rpartition(".")[2] == "kernel" and x.ndim > 1
