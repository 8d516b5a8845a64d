"""Each core operator in OpenVINO's operator set 13."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import openvino.opset13 as ops

from ropeway.devices.graph.ir import Node

Lowering = Callable[..., Any]  # (the node, its operands) -> the result


def _ints(values: Sequence[int] | int) -> Any:
    return ops.constant(np.array(values, np.int64))


def _function(name: str) -> Lowering:
    return lambda _node, *operands: getattr(ops, name)(*operands)


def _conv(node: Node, x: Any, kernel: Any) -> Any:
    attrs, (channels, _, *sides) = node.attrs, node.inputs[1].shape
    before, after = map(list, zip(*attrs["padding"], strict=True))
    arguments = list(attrs["strides"]), before, after, list(attrs["dilation"])
    if attrs["groups"] == 1:
        return ops.convolution(x, kernel, *arguments)
    return ops.group_convolution(
        x, ops.reshape(kernel, _ints([channels, 1, 1, *sides]), False), *arguments
    )


def _reverse(node: Node, x: Any) -> Any:
    axes = node.attrs["axes"]
    starts, stops = [-1] * len(axes), [-node.shape[axis] - 1 for axis in axes]
    return ops.slice(x, _ints(starts), _ints(stops), _ints(starts), _ints(axes))


def _segment_sum(node: Node, indices: Any, x: Any) -> Any:
    zeros = ops.constant(np.zeros(node.shape, node.dtype))
    return ops.scatter_elements_update(zeros, indices, x, _ints(0), reduction="sum")


def _cast(node: Node, x: Any) -> Any:
    if node.dtype == "bool":
        return ops.not_equal(x, ops.constant(np.zeros((), node.inputs[0].dtype)))
    return ops.convert(x, np.dtype(node.dtype))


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
    "concat": lambda node, *parts: ops.concat(list(parts), node.attrs["axis"]),
    "reduce_sum": lambda node, x: ops.reduce_sum(x, _ints(node.attrs["axes"])),
    "reduce_max": lambda node, x: ops.reduce_max(x, _ints(node.attrs["axes"])),
    "matmul": lambda node, a, b: ops.matmul(
        a, b, node.attrs["transpose_a"], node.attrs["transpose_b"]
    ),
    "conv": _conv,
    "take": lambda _node, indices, x: ops.gather(x, indices, _ints(0)),
    "segment_sum": _segment_sum,
    "all_reduce": lambda _node, x: x,  # over one replica
}
