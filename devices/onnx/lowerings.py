"""The lowerings to ONNX's operator set 13, for every core operator and some whole ones.

Each works for any batch size.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from ropeway.devices.graph.ir import Node

Size = tuple[int, int]  # (a, b) for an axis whose size is a × the batch size + b
_TO_THE_END = np.iinfo(np.int64).max


class FixedBatchSize(Exception):
    """The error for a node that is valid for only one batch size."""


class Writer:
    """A collector of an ONNX graph's nodes and constants, which names each after its layer."""

    def __init__(self, sizes: Callable[[Node], list[Size]], first_input: str) -> None:
        self.sizes = sizes  # gives the size of each of a node's axes
        self._first_input = first_input  # its first axis gives the batch size
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []
        self.layer = ""

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        """Adds an ONNX node, and returns the name of its result."""
        name = f"{self.layer or 'model'}/{kind}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def constant(self, value: np.ndarray) -> str:
        name = f"{self.layer or 'model'}/constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value, order="C"), name))
        return name

    def ints(self, values: Sequence[int]) -> str:
        return self.constant(np.array(values, np.int64))

    def shape(self, node: Node) -> str:
        """Returns the name of a tensor that holds a node's shape for the batch at run time."""
        each, more = zip(*self.sizes(node), strict=True) if node.shape else ((), ())
        if not any(each):
            return self.ints(node.shape)
        batch = self.op("Gather", self.op("Shape", self._first_input), self.ints([0]))
        return self.op("Add", self.op("Mul", batch, self.ints(each)), self.ints(more))


Lowering = Callable[..., str]  # (the writer, the node, its operands) -> the result


def _reshape(w: Writer, node: Node, x: str) -> str:
    sizes = [-1 if each else more for each, more in w.sizes(node)]
    return w.op("Reshape", x, w.ints(sizes) if sizes.count(-1) <= 1 else w.shape(node))


def _slice(w: Writer, node: Node, x: str) -> str:
    (operand,) = node.inputs
    stops = list(node.attrs["stop"])
    for axis, (each, _) in enumerate(w.sizes(operand)):
        if each and w.sizes(node)[axis][0]:
            if node.shape[axis] != operand.shape[axis]:
                raise FixedBatchSize
            stops[axis] = _TO_THE_END
    bounds = node.attrs["start"], stops, range(len(stops)), node.attrs["step"]
    return w.op("Slice", x, *map(w.ints, bounds))


def _reverse(w: Writer, node: Node, x: str) -> str:
    axes = node.attrs["axes"]
    back, to_the_start = [-1] * len(axes), [-_TO_THE_END] * len(axes)
    return w.op("Slice", x, *map(w.ints, (back, to_the_start, axes, back)))


def _matmul(w: Writer, node: Node, a: str, b: str) -> str:
    rank = len(node.shape)
    swapped = [*range(rank - 2), rank - 1, rank - 2]
    sides = (a, node.attrs["transpose_a"]), (b, node.attrs["transpose_b"])
    return w.op("MatMul", *(w.op("Transpose", x, perm=swapped) if t else x for x, t in sides))


def _conv(w: Writer, node: Node, x: str, kernel: str) -> str:
    attrs = node.attrs
    before, after = zip(*attrs["padding"], strict=True)
    return w.op(
        "Conv",
        x,
        kernel,
        kernel_shape=node.inputs[1].shape[2:],
        strides=attrs["strides"],
        dilations=attrs["dilation"],
        pads=before + after,
        group=attrs["groups"],
    )


def _pooling(kind: str, **more: int) -> Lowering:
    def pool(w: Writer, node: Node, x: str) -> str:
        before, after = zip(*node.attrs["padding"], strict=True)
        sizes = {"kernel_shape": node.attrs["window"], "strides": node.attrs["strides"]}
        return w.op(kind, x, pads=before + after, **sizes, **more)

    return pool


def _segment_sum(*_: object) -> str:
    raise FixedBatchSize  # operator set 13 lacks this operator, which only gradients need


def _plain(kind: str) -> Lowering:
    return lambda w, _node, *operands: w.op(kind, *operands)


_CAPITALISED = ["neg", "abs", "exp", "log", "sqrt", "tanh", "erf", "floor", "sin", "cos", "not"]
_CAPITALISED += ["add", "sub", "mul", "div", "pow", "max", "min", "and", "or"]
_OTHER_NAME = {
    "logistic": "Sigmoid",
    "relu": "Relu",
    "embedding": "Gather",
    "eq": "Equal",
    "lt": "Less",
    "le": "LessOrEqual",
    "select": "Where",
    "all_reduce": "Identity",  # over one replica
}

LOWERINGS: dict[str, Lowering] = {
    **{op: _plain(op.capitalize()) for op in _CAPITALISED},
    **{op: _plain(kind) for op, kind in _OTHER_NAME.items()},
    "cast": lambda w, node, x: w.op(
        "Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(node.dtype))
    ),
    "reshape": _reshape,
    "broadcast": lambda w, node, x: w.op("Expand", x, w.shape(node)),
    "transpose": lambda w, node, x: w.op("Transpose", x, perm=node.attrs["permutation"]),
    "reverse": _reverse,
    "slice": _slice,
    "concat": lambda w, node, *operands: w.op("Concat", *operands, axis=node.attrs["axis"]),
    "reduce_sum": lambda w, node, x: w.op("ReduceSum", x, w.ints(node.attrs["axes"]), keepdims=0),
    "reduce_max": lambda w, node, x: w.op("ReduceMax", x, axes=node.attrs["axes"], keepdims=0),
    "matmul": _matmul,
    "conv": _conv,
    "take": lambda w, _node, indices, x: w.op("Gather", x, indices),
    "segment_sum": _segment_sum,
    "max_pool": _pooling("MaxPool"),
    "avg_pool": _pooling("AveragePool", count_include_pad=1),
    "batch_norm_apply": lambda w, node, *operands: w.op(
        "BatchNormalization", *operands, epsilon=float(node.attrs["epsilon"])
    ),
    "relu6": lambda w, node, x: w.op(
        "Clip", x, *(w.constant(np.array(n, node.dtype)) for n in (0, 6))
    ),
    "cumsum": lambda w, node, x: w.op("CumSum", x, w.constant(np.array(node.attrs["axis"]))),
}
