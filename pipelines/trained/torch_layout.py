"""Converts arrays between a network's names and layout and those of PyTorch.

A model says how they differ by being `NamedInTorch` or `Rearranged`.
"""

import numpy as np

from ropeway.models.protocols import NamedInTorch, Rearranged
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
    if isinstance(model := network.structure, Rearranged):
        arrays = model.torch_arrays(arrays)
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
    model = network.structure
    return model.stored_arrays(by_layer) if isinstance(model, Rearranged) else by_layer


def _names(network: Network) -> dict[str, str]:
    model = network.structure
    renamed = model.torch_names() if isinstance(model, NamedInTorch) else {}

    def torch_name(name: str) -> str:
        layer, _, leaf = name.rpartition(".")
        return renamed.get(name, f"{renamed.get(layer, layer)}.{_LEAVES.get(leaf, leaf)}")

    return {name: torch_name(name) for name in network.shapes.arrays}


def _is_kernel(name: str, x: np.ndarray) -> bool:
    return name.rpartition(".")[2] == "kernel" and x.ndim > 1
