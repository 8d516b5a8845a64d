"""The lowerings to OpenVINO's operator set 13, for every core operator and some whole ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from ropeway.devices.graph.ir import Node
from ropeway.devices.openvino.library import import_openvino

if TYPE_CHECKING:
    import openvino

    Value: TypeAlias = openvino.Node | openvino.Output
    # (the node, its operands) -> the result, or a list of several
    Lowering = Callable[..., Value | list[Value]]

ops = import_openvino().opset13


def held_as(dtype: np.dtype | str) -> np.dtype:
    """Returns the type for an array, which is float32 for a frozen base in half precision."""
    return np.dtype("float32" if np.dtype(dtype).name in ("bfloat16", "float16") else dtype)


def _ints(values: Sequence[int] | int) -> Value:
    return ops.constant(np.array(values, np.int64))


def _function(name: str) -> Lowering:
    return lambda _node, *operands: getattr(ops, name)(*operands)


def _sliding(node: Node) -> dict[str, list[int]]:
    """Returns the strides and the padding of a convolution or a pooling, by OpenVINO's names."""
    before, after = map(list, zip(*node.attrs["padding"], strict=True))
    return {"strides": list(node.attrs["strides"]), "pads_begin": before, "pads_end": after}


def _by_group(node: Node, kernel: Value) -> Value:
    """Returns a depthwise kernel with a first axis for its groups."""
    channels, _, *sides = node.inputs[-1].shape
    return ops.reshape(kernel, _ints([channels, 1, 1, *sides]), False)


def _conv(node: Node, x: Value, kernel: Value) -> Value:
    settings = _sliding(node) | {"dilations": list(node.attrs["dilation"])}
    if node.attrs["groups"] == 1:
        return ops.convolution(x, kernel, **settings)
    return ops.group_convolution(x, _by_group(node, kernel), **settings)


def _conv_input_grad(node: Node, dy: Value, _x: Value, kernel: Value) -> Value:
    attrs = node.attrs
    reach = (np.array(node.inputs[-1].shape[2:]) - 1) * attrs["dilation"] + 1
    unread = (node.shape[2:] + np.sum(attrs["padding"], axis=1) - reach) % attrs["strides"]
    settings = _sliding(node) | {"dilations": list(attrs["dilation"])}
    settings["output_padding"] = unread.tolist()
    if attrs["groups"] == 1:
        return ops.convolution_backprop_data(dy, kernel, **settings)
    return ops.group_convolution_backprop_data(dy, _by_group(node, kernel), **settings)


def _pooling(node: Node) -> dict[str, list[int]]:
    return _sliding(node) | {"kernel_shape": list(node.attrs["window"])}


def _batch_norm_apply(node: Node, *operands: Value) -> Value:
    return ops.batch_norm_inference(*operands, node.attrs["epsilon"])


def _layer_norm(node: Node, x: Value, scale: Value, bias: Value) -> Value:
    last = _ints([len(node.shape) - 1])
    standardised = ops.mvn(x, last, True, node.attrs["epsilon"], "inside_sqrt")
    return ops.add(ops.multiply(standardised, scale), bias)


def _attention(node: Node, *operands: Value) -> Value:
    swapped = _ints([0, 2, 1, 3])
    query, key, value = (ops.transpose(x, swapped) for x in operands[:3])
    heads, key_heads = node.shape[2], node.inputs[1].shape[2]
    if key_heads < heads:
        of_each_head = _ints(np.repeat(range(key_heads), heads // key_heads).tolist())
        key, value = (ops.gather(x, of_each_head, _ints(1)) for x in (key, value))
    mask, causal = operands[3:], node.attrs["causal"]
    if mask and causal:  # OpenVINO takes only one of the two
        earlier = ops.constant(np.tri(node.shape[1], dtype=bool))
        mask, causal = (ops.logical_and(*mask, earlier),), False
    mixed = ops.scaled_dot_product_attention(query, key, value, *mask, causal=causal)
    return ops.transpose(mixed, swapped)


def _cross_entropy(node: Node, logits: Value, targets: Value) -> Value:
    last = len(node.shape)
    products = ops.multiply(ops.log_softmax(logits, last), targets)
    return ops.negative(ops.reduce_sum(products, _ints([last])))


def _split(node: Node, x: Value) -> list[Value]:
    return ops.variadic_split(x, _ints(node.attrs["axis"]), _ints(node.attrs["sizes"])).outputs()


def _reverse(node: Node, x: Value) -> Value:
    axes = node.attrs["axes"]
    starts, stops = [-1] * len(axes), [-node.shape[axis] - 1 for axis in axes]
    return ops.slice(x, _ints(starts), _ints(stops), _ints(starts), _ints(axes))


def _segment_sum(node: Node, indices: Value, x: Value) -> Value:
    zeros = ops.constant(np.zeros(node.shape, node.dtype))
    return ops.scatter_elements_update(zeros, indices, x, _ints(0), reduction="sum")


def _cast(node: Node, x: Value) -> Value:
    if node.dtype == "bool":
        return ops.not_equal(x, ops.constant(np.zeros((), node.inputs[0].dtype)))
    return ops.convert(x, held_as(node.dtype))


_SAME_NAME = ("abs", "exp", "log", "sqrt", "tanh", "erf", "floor", "sin", "cos", "add", "select")
_OTHER_NAME = {
    "neg": "negative",
    "logistic": "sigmoid",
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide",
    "pow": "power",
    "max": "maximum",
    "min": "minimum",
    "eq": "equal",
    "lt": "less",
    "le": "less_equal",
    "and": "logical_and",
    "or": "logical_or",
    "not": "logical_not",
}

LOWERINGS: dict[str, Lowering] = {
    **{name: _function(name) for name in _SAME_NAME},
    **{op: _function(name) for op, name in _OTHER_NAME.items()},
    "cast": _cast,
    "reshape": lambda node, x: ops.reshape(x, _ints(node.shape), False),
    "broadcast": lambda node, x: ops.broadcast(x, _ints(node.shape)),
    "transpose": lambda node, x: ops.transpose(x, _ints(node.attrs["permutation"])),
    "reverse": _reverse,
    "slice": lambda node, x: ops.slice(
        x, *(_ints(node.attrs[k]) for k in ("start", "stop", "step"))
    ),
    "concat": lambda node, *operands: ops.concat(list(operands), node.attrs["axis"]),
    "reduce_sum": lambda node, x: ops.reduce_sum(x, _ints(node.attrs["axes"])),
    "reduce_max": lambda node, x: ops.reduce_max(x, _ints(node.attrs["axes"])),
    "matmul": lambda node, a, b: ops.matmul(
        a, b, node.attrs["transpose_a"], node.attrs["transpose_b"]
    ),
    "conv": _conv,
    "take": lambda _node, indices, x: ops.gather(x, indices, _ints(0)),
    "segment_sum": _segment_sum,
    "all_reduce": lambda _node, x: x,  # over one replica
    "conv_input_grad": _conv_input_grad,
    "max_pool": lambda node, x: ops.max_pool(x, dilations=[1, 1], **_pooling(node)).output(0),
    "avg_pool": lambda node, x: ops.avg_pool(x, exclude_pad=False, **_pooling(node)),
    "batch_norm_apply": _batch_norm_apply,
    "layer_norm": _layer_norm,
    "attention": _attention,
    "relu": _function("relu"),
    "relu6": lambda _node, x: ops.clamp(x, 0, 6),
    "softmax_cross_entropy": _cross_entropy,
    "embedding": lambda _node, table, indices: ops.gather(table, indices, _ints(0)),
    "cumsum": lambda node, x: ops.cum_sum(x, _ints(node.attrs["axis"])),
    "split": _split,
}
