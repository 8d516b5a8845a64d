"""Each core operator as a MindSpore expression.

Besides plain slicing, only public operators whose documentation lists both Ascend and CPU may stand
here, so that a rehearsal means something. `mint`'s convolutions, for one, are for Ascend alone.
"""

from collections.abc import Callable
from dataclasses import dataclass

from ropeway.devices.graph.ir import Node


@dataclass(frozen=True)
class Primitive:
    """A call of an operator that is made once, with its settings, outside the step."""

    constructor: str
    arguments: str


Lowering = Callable[..., str | Primitive]  # (the node, its operands' names) -> the expression


def dtype(name: str) -> str:
    """Returns the MindSpore expression for a NumPy type's name, such as `ms.float32`."""
    return f"ms.{'bool_' if name == 'bool' else name}"


def _function(name: str) -> Lowering:
    return lambda _node, *operands: f"ops.{name}({', '.join(operands)})"


def _reduction(name: str) -> Lowering:
    return lambda node, x: Primitive(f"ops.{name}()", f"{x}, {node.attrs['axes']}")


def _matmul(node: Node, a: str, b: str) -> Primitive:
    kind = "MatMul" if len(node.shape) == 2 else "BatchMatMul"
    return Primitive(
        f"ops.{kind}({node.attrs['transpose_a']}, {node.attrs['transpose_b']})", f"{a}, {b}"
    )


def _conv(node: Node, x: str, kernel: str) -> Primitive:
    attrs, (channels, _, *sides) = node.attrs, node.inputs[1].shape
    return Primitive(
        f"ops.Conv2D({channels}, {tuple(sides)}, pad_mode='pad', pad={sum(attrs['padding'], ())}, "
        f"stride={attrs['strides']}, dilation={attrs['dilation']}, group={attrs['groups']})",
        f"{x}, {kernel}",
    )


def _slice(node: Node, x: str) -> str:
    bounds = zip(node.attrs["start"], node.attrs["stop"], node.attrs["step"], strict=True)
    return f"{x}[{', '.join(':'.join(map(str, axis)) for axis in bounds)}]"


_SAME_NAME = ("neg", "abs", "exp", "log", "sqrt", "tanh", "erf", "floor", "sin", "cos", "select")
_OTHER_NAME = {
    "logistic": "sigmoid",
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
    **{name: _function(name) for name in (*_SAME_NAME, "add", "sub", "mul", "div", "pow")},
    **{op: _function(name) for op, name in _OTHER_NAME.items()},
    "cast": lambda node, x: Primitive("ops.Cast()", f"{x}, {dtype(node.dtype)}"),
    "reshape": lambda node, x: f"ops.reshape({x}, {node.shape})",
    "broadcast": lambda node, x: f"ops.broadcast_to({x}, {node.shape})",
    "transpose": lambda node, x: f"ops.transpose({x}, {node.attrs['permutation']})",
    "reverse": lambda node, x: f"ops.flip({x}, {node.attrs['axes']})",
    "slice": _slice,
    "concat": lambda node, *parts: f"ops.cat(({', '.join(parts)}), {node.attrs['axis']})",
    "reduce_sum": _reduction("ReduceSum"),
    "reduce_max": _reduction("ReduceMax"),
    "matmul": _matmul,
    "conv": _conv,
    "take": lambda _node, indices, x: f"ops.gather({x}, {indices}, 0)",
    # Deprecated, as are the scatters. The interfaces of the other candidates are due to change.
    "segment_sum": lambda node, indices, x: (
        f"ops.unsorted_segment_sum({x}, {indices}, {node.shape[0]})"
    ),
    "all_reduce": lambda _node, x: Primitive("ops.AllReduce()", x),
}
