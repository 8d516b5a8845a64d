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
from ropeway.models.pytorch.layout import Tensor, channels_first, channels_last, plain
from ropeway.models.pytorch.operators.windows import for_each_axis

TRAINING_NORM = "_native_batch_norm_legit_functional.default"
_FIXED_NORM = "_native_batch_norm_legit_no_training.default"
_RESHAPING = "view.default", "squeeze.dim", "squeeze.dims", "unsqueeze.default", "clone.default"
_ZEROS = {"kernel_init": nnx.initializers.zeros}  # PyTorch draws the initial weights
_OF_KERNELS = {"weight": "kernel", "bias": "bias"}


class Layer(NamedTuple):
    """A Flax layer's class and arguments, and its names for the module's arrays."""

    kind: Callable[..., nnx.Module]
    settings: dict[str, Any]
    leaves: dict[str, str]  # Flax's name for each of PyTorch's


def _linear(shape: tuple[int, ...], _weight: object, bias: object) -> Layer | None:
    if len(shape) != 2:
        return None
    sizes = {"in_features": shape[1], "out_features": shape[0], "use_bias": bias is not None}
    return Layer(nnx.Linear, sizes | _ZEROS, _OF_KERNELS)


def _convolution(
    shape: tuple[int, ...], _weight: object, bias: object, *given: Any
) -> Layer | None:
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
    return None if transposed else Layer(nnx.Conv, settings | _ZEROS, _OF_KERNELS)


def _batch_norm(shape: tuple[int, ...], scale: object, bias: object, *given: Any) -> Layer:
    *_, momentum, epsilon = given
    settings = {"num_features": shape[0], "momentum": 1 - momentum, "epsilon": epsilon}
    settings |= {"use_scale": scale is not None, "use_bias": bias is not None}
    leaves = {"weight": "scale", "bias": "bias", "running_mean": "mean", "running_var": "var"}
    return Layer(nnx.BatchNorm, settings, leaves)


def _layer_norm(
    shape: tuple[int, ...], _: object, _scale: object, bias: object, epsilon: float, *_rest: object
) -> Layer | None:
    settings = {"num_features": shape[0], "epsilon": epsilon, "use_bias": bias is not None}
    settings["use_fast_variance"] = False
    leaves = {"weight": "scale", "bias": "bias"}
    return None if shape[1:] else Layer(nnx.LayerNorm, settings, leaves)


def _rms_norm(
    shape: tuple[int, ...], _: object, _scale: object, epsilon: float | None
) -> Layer | None:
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
    readings = [(node, owner_of(node), _as_layer(node, graph)) for node in nodes]
    # The layers as which each array is read. None stands for any other use of it.
    uses = defaultdict[str, list[Layer | None]](list)
    for node, path, layer in readings:
        for name in node.reads:
            if name in graph.arrays:
                uses[name].append(layer if name.rpartition(".")[0] == path else None)
    found = {}
    for node, path, layer in readings:
        if layer and path not in found:
            names = [f"{path}.{leaf}" for leaf in layer.leaves]
            is_only_use = all(use == layer for name in names for use in uses[name])
            # Flax's layer has attributes of these names too, which the module must leave free.
            needed = [
                f"{path}.{ours}" for ours in layer.leaves.values() if ours not in layer.leaves
            ]
            needed += [name for name in names if name not in node.reads]
            if is_only_use and not any(x in graph.arrays or x in graph.kinds for x in needed):
                found[path] = layer
    return found


def affine_output(graph: Graph) -> str | None:
    """Returns the linear layer with a bias whose result is the output, if there is one."""
    nodes = {f"%{node.name}": node for node in graph.eval.nodes}
    last = nodes.get(str(graph.eval.output))
    while last and last.op in _RESHAPING:
        last = nodes.get(last.args[0])
    path = owner_of(last) if last else ""
    layer = layers_of(graph).get(path)
    if not (layer and layer.kind is nnx.Linear and layer.settings["use_bias"]):
        return None
    is_called_once = sum(owner_of(node) == path for node in nodes.values()) == 1
    return path if is_called_once else None


def owner_of(node: Node) -> str:
    """Returns the path of the module whose arrays an operator of a layer reads, if it is one."""
    names = node.args[_FORMS[node.op][1] :] if node.op in _FORMS else ()
    return next((x[1:].rpartition(".")[0] for x in names if isinstance(x, str)), "")


def _as_layer(node: Node, graph: Graph) -> Layer | None:
    if not (path := owner_of(node)):
        return None
    form, first = _FORMS[node.op]
    own = [name for name in node.reads if name.startswith(f"{path}.") and name in graph.arrays]
    layer = form(graph.arrays[own[0]].shape, *resolved(node.args[1:], str)) if own else None
    if layer is None:
        return None
    pairs = zip(layer.leaves, node.args[first:], strict=False)
    return layer if all(x in (None, f"%{path}.{leaf}") for leaf, x in pairs) else None


def call_layer(layer: Any, op: str, x: Tensor) -> Tensor | tuple[Tensor]:
    """Returns what a layer's operator gives for x, by calling the layer."""
    if isinstance(layer, nnx.Conv):
        return channels_first(layer(channels_last(x)))
    if not isinstance(layer, nnx.BatchNorm):
        return layer(plain(x))
    x = channels_last(x)
    if op == _FIXED_NORM or layer.use_running_average:
        y = layer(x, use_running_average=True)
    else:
        kept = layer.momentum * layer.var[...]
        y = layer(x)
        # PyTorch's running variance is the unbiased one, and Flax's is not.
        count = math.prod(x.shape[:-1]) * (lax.axis_size(layer.axis_name) if layer.axis_name else 1)
        layer.var.set_value(kept + (layer.var[...] - kept) * (count / max(1, count - 1)))
    return (channels_first(y),)
