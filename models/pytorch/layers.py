"""Finds the PyTorch modules that are Flax's layers, so that all that knows those applies to them.

That is LoRA, batch norm over the global batch, frozen statistics and the targets' kernels. A module
counts if one kind of operator alone reads its arrays, whatever its class is.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from flax import nnx
from jax import lax

from ropeway.models.pytorch.graph import Graph, Node, resolved
from ropeway.models.pytorch.layout import channels_first, channels_last, plain
from ropeway.models.pytorch.windows import for_each_axis

TRAINING_NORM = "_native_batch_norm_legit_functional.default"
_FIXED_NORM = "_native_batch_norm_legit_no_training.default"
_RESHAPING = "view.default", "squeeze.dim", "squeeze.dims", "unsqueeze.default", "clone.default"
_ZEROS = {"kernel_init": nnx.initializers.zeros}  # PyTorch draws the initial weights


class Layer(NamedTuple):
    """A Flax layer's class and arguments, and its names for the module's arrays."""

    kind: Any
    settings: dict[str, Any]
    leaves: dict[str, str]  # Flax's name for each of PyTorch's


def _linear(shape: tuple[int, ...], _weight: Any, bias: Any) -> Layer | None:
    if len(shape) != 2:
        return None
    sizes = {"in_features": shape[1], "out_features": shape[0], "use_bias": bias is not None}
    return Layer(nnx.Linear, sizes | _ZEROS, {"weight": "kernel", "bias": "bias"})


def _convolution(shape: tuple[int, ...], _weight: Any, bias: Any, *given: Any) -> Layer | None:
    *sizes, transposed, _, groups = given
    strides, padding, dilation = (for_each_axis(x, len(shape) - 2) for x in sizes)
    settings = {
        "in_features": shape[1] * groups,
        "out_features": shape[0],
        "kernel_size": shape[2:],
        "strides": strides,
        "padding": tuple((n, n) for n in padding),
        "kernel_dilation": dilation,
        "feature_group_count": groups,
        "use_bias": bias is not None,
    }
    leaves = {"weight": "kernel", "bias": "bias"}
    return None if transposed else Layer(nnx.Conv, settings | _ZEROS, leaves)


def _batch_norm(shape: tuple[int, ...], scale: Any, bias: Any, *given: Any) -> Layer:
    *_, momentum, epsilon = given
    settings = {"num_features": shape[0], "momentum": 1 - momentum, "epsilon": epsilon}
    settings |= {"use_scale": scale is not None, "use_bias": bias is not None}
    leaves = {"weight": "scale", "bias": "bias", "running_mean": "mean", "running_var": "var"}
    return Layer(nnx.BatchNorm, settings, leaves)


def _layer_norm(shape: tuple[int, ...], _: Any, _scale: Any, bias: Any, *rest: Any) -> Layer | None:
    settings = {"num_features": shape[0], "epsilon": rest[0], "use_bias": bias is not None}
    settings["use_fast_variance"] = False
    leaves = {"weight": "scale", "bias": "bias"}
    return None if shape[1:] else Layer(nnx.LayerNorm, settings, leaves)


def _rms_norm(shape: tuple[int, ...], _: Any, _scale: Any, epsilon: float | None) -> Layer | None:
    epsilon = float(np.finfo(np.float32).eps) if epsilon is None else epsilon
    settings = {"num_features": shape[0], "epsilon": epsilon}
    return None if shape[1:] else Layer(nnx.RMSNorm, settings, {"weight": "scale"})


# Each operator's layer, and the position among its arguments of the first of the layer's arrays.
_FORMS: dict[str, tuple[Callable[..., Layer | None], int]] = {
    "linear.default": (_linear, 1),
    "convolution.default": (_convolution, 1),
    TRAINING_NORM: (_batch_norm, 1),
    _FIXED_NORM: (_batch_norm, 1),
    "layer_norm.default": (_layer_norm, 2),
    "rms_norm.default": (_rms_norm, 2),
}


@functools.lru_cache(16)
def layers_of(graph: Graph) -> dict[str, Layer]:
    """Returns the modules that become Flax's layers, by their paths."""
    nodes = [*graph.train.nodes, *graph.eval.nodes]
    uses = defaultdict[str, list[Any]](list)
    for node in nodes:
        path, layer = owner_of(node), _as_layer(node, graph)
        for name in filter(graph.arrays.__contains__, node.reads):
            uses[name].append(layer if name.rpartition(".")[0] == path else None)
    found = {}
    for node in nodes:
        if (layer := _as_layer(node, graph)) and (path := owner_of(node)) not in found:
            names = [f"{path}.{leaf}" for leaf in layer.leaves]
            taken = [f"{path}.{x}" for x in layer.leaves.values() if x not in layer.leaves]
            taken += [x for x in names if x not in node.reads]
            is_alone = all(use == layer for name in names for use in uses[name])
            if is_alone and not any(x in graph.arrays or x in graph.kinds for x in taken):
                found[path] = layer
    return found


def affine_output(graph: Graph) -> str | None:
    """Returns the linear layer with a bias whose result is the output, if there is one."""
    nodes, name = {f"%{node.name}": node for node in graph.eval.nodes}, str(graph.eval.output)
    while name in nodes and nodes[name].op in _RESHAPING:
        name = nodes[name].args[0]
    layer = layers_of(graph).get(path := owner_of(nodes[name])) if name in nodes else None
    is_called_once = sum(owner_of(node) == path for node in nodes.values()) == 1 if layer else False
    is_affine = layer and layer.kind is nnx.Linear and layer.settings["use_bias"]
    return path if is_affine and is_called_once else None


def owner_of(node: Node) -> str:
    """Returns the path of the module whose arrays an operator of a layer reads, if it is one."""
    names = node.args[_FORMS[node.op][1] :] if node.op in _FORMS else ()
    return next((x[1:].rpartition(".")[0] for x in names if isinstance(x, str)), "")


def _as_layer(node: Node, graph: Graph) -> Layer | None:
    if not (path := owner_of(node)):
        return None
    form, first = _FORMS[node.op]
    shapes = [
        graph.arrays[x].shape for x in node.reads if x.startswith(f"{path}.") and x in graph.arrays
    ]
    if not (shapes and (layer := form(shapes[0], *resolved(node.args[1:], str)))):
        return None
    pairs = zip(layer.leaves, node.args[first:], strict=False)
    return layer if all(x in (None, f"%{path}.{leaf}") for leaf, x in pairs) else None


def call_layer(layer: Any, op: str, x: Any) -> Any:
    """Returns what a layer's operator gives for x, by calling the layer."""
    if isinstance(layer, nnx.Conv):
        return channels_first(layer(channels_last(x)))
    if not isinstance(layer, nnx.BatchNorm):
        return layer(plain(x))
    x = channels_last(x)
    if op == _FIXED_NORM or layer.use_running_average:
        y = layer(x, use_running_average=True)
    else:
        kept, y = layer.momentum * layer.var[...], layer(x)
        # PyTorch's running variance is the unbiased one, and Flax's is not.
        count = math.prod(x.shape[:-1]) * (lax.axis_size(layer.axis_name) if layer.axis_name else 1)
        layer.var.set_value(kept + (layer.var[...] - kept) * (count / max(1, count - 1)))
    return (channels_first(y),)
