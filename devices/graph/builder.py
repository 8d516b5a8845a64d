"""Making nodes, and not making the ones that would do nothing or do it again."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ropeway.devices.graph.ir import BINARY, Node


class Builder:
    """A maker of graph nodes that merges duplicates and leaves out those that do nothing."""

    def __init__(self) -> None:
        self.layer = ""  # given to the nodes that are made next
        self._made: dict[Any, Node] = {}

    def constant(self, value: np.ndarray) -> Node:
        first = value.ravel()[:1]
        if value.size > 1 and (value == first).all():
            one = self.constant(first.reshape((1,) * value.ndim))
            return self.add("broadcast", [one], value.shape, one.dtype)
        node = Node("constant", (), value.shape, value.dtype.name, {"value": value}, self.layer)
        return self._made.setdefault((value.shape, value.dtype.name, value.tobytes()), node)

    def add(
        self, op: str, inputs: Iterable[Node], shape: tuple[int, ...], dtype: str, **attrs: Any
    ) -> Node:
        operands = tuple(inputs)
        x = operands[0]
        if op == "transpose":
            order = attrs["permutation"]
            if x.op == "transpose":
                merged = tuple(x.attrs["permutation"][axis] for axis in order)
                return self.add(op, x.inputs, shape, dtype, permutation=merged)
            if (moved := [axis for axis in order if x.shape[axis] > 1]) == sorted(moved):
                return self.add("reshape", operands, shape, dtype)
        elif op == "reshape" and x.op == "reshape":
            return self.add(op, x.inputs, shape, dtype)
        elif op == "reshape" and x.op == "constant":
            return self.constant(x.attrs["value"].reshape(shape))
        elif op in ("reshape", "broadcast", "slice", "cast", "concat", "reduce_sum", "reduce_max"):
            if (x.shape, x.dtype) == (shape, dtype):
                return x
        elif op in BINARY:
            operands = _without_needless_broadcasts(operands, shape)
        key = op, operands, shape, dtype, tuple(attrs.items())
        return self._made.setdefault(key, Node(op, operands, shape, dtype, attrs, self.layer))

    def needed_by(self, results: Iterable[Node]) -> list[Node]:
        needed = set(results)
        for node in reversed(self._made.values()):
            if node in needed:
                needed.update(node.inputs)
        return [node for node in self._made.values() if node in needed]


def _without_needless_broadcasts(
    pair: tuple[Node, ...], shape: tuple[int, ...]
) -> tuple[Node, ...]:
    operands = list(pair)
    for side in 0, 1:
        if operands[side].op == "broadcast":
            (small,) = operands[side].inputs
            if np.broadcast_shapes(small.shape, operands[1 - side].shape) == shape:
                operands[side] = small
    return tuple(operands)
