"""Building a graph's nodes, while leaving out duplicates and nodes that do nothing."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ropeway.devices.graph.ir import BINARY, ELEMENTWISE, TUPLE, Graph, Node, Shape

# These operators change nothing if their result has their operand's shape and type.
_MAY_DO_NOTHING = ("reshape", "broadcast", "slice", "cast", "concat", "reduce_sum", "reduce_max")
_HALF_PRECISIONS = ("float16", "bfloat16")
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1}  # the second operand that changes nothing


class Builder:
    """A factory of graph nodes that merges duplicates and leaves out nodes that do nothing."""

    def __init__(self) -> None:
        self.layer = ""  # given to the nodes that are made next
        self._made: dict[Hashable, Node] = {}

    def constant(self, value: np.ndarray) -> Node:
        """Returns a node for a constant. An array of equal entries becomes a broadcast scalar."""
        first = value.ravel()[:1]
        if value.size > 1 and (value == first).all():
            one = self.constant(first.reshape((1,) * value.ndim))
            return self.add("broadcast", [one], value.shape, one.dtype)
        node = Node("constant", (), value.shape, value.dtype.name, {"value": value}, self.layer)
        return self._made.setdefault((value.shape, value.dtype.name, value.tobytes()), node)

    def add(self, op: str, inputs: Iterable[Node], shape: Shape, dtype: str, **attrs: Any) -> Node:
        """Returns a node with this operator's result, reusing or simplifying where it can."""
        operands = tuple(inputs)
        if op in BINARY:
            operands = _without_needless_broadcasts(operands, shape)
        if simpler := self._simpler(op, operands, shape, dtype, attrs):
            return simpler
        key = op, operands, shape, dtype, tuple(attrs.items())
        return self._made.setdefault(key, Node(op, operands, shape, dtype, attrs, self.layer))

    def add_several(self, op: str, inputs: Sequence[Node], **attrs: Any) -> list[Node]:
        """Adds an operator with several `results`, and returns a node for each."""
        if op == "split" and (slices := _existing_slices(inputs[0], attrs["axis"], attrs["sizes"])):
            return slices
        node = Builder.add(self, op, inputs, (), TUPLE, **attrs)
        results = enumerate(attrs["results"])
        return [self.add("item", [node], *result, index=index) for index, result in results]

    def reshaped(self, x: Node, shape: Shape) -> Node:
        return self.add("reshape", [x], shape, x.dtype)

    def transposed(self, x: Node, order: Sequence[int]) -> Node:
        shape = tuple(x.shape[axis] for axis in order)
        return self.add("transpose", [x], shape, x.dtype, permutation=tuple(map(int, order)))

    def copy(self, node: Node, *operands: Node) -> Node | list[Node]:
        """Copies another graph's node onto these operands. Several results give a list."""
        self.layer = node.layer
        if node.op == "constant":
            return self.constant(node.attrs["value"])
        if node.dtype == TUPLE:
            return self.add_several(node.op, operands, **node.attrs)
        return self.add(node.op, operands, node.shape, node.dtype, **node.attrs)

    def needed_by(self, results: Iterable[Node]) -> list[Node]:
        """Returns the nodes that these results depend on, in the order in which they were made."""
        needed = set(results)
        for node in reversed(self._made.values()):
            if node in needed:
                needed.update(node.inputs)
        return [node for node in self._made.values() if node in needed]

    def finished_copy(
        self, graph: Graph, made: dict[Node, Any], state: list[Node], updates: dict[int, Node]
    ) -> Graph:
        """Returns the copy of `graph`, with this state and these updates, and no unused node.

        `made` is the result of `Graph.walk`.
        """
        outputs = [made[node] for node in graph.outputs]
        nodes = self.needed_by([*updates.values(), *outputs])
        return replace(graph, state=state, nodes=nodes, updates=updates, outputs=outputs)

    def _simpler(
        self, op: str, operands: tuple[Node, ...], shape: Shape, dtype: str, attrs: dict[str, Any]
    ) -> Node | None:
        x = operands[0]
        if op in _MAY_DO_NOTHING and (x.shape, x.dtype) == (shape, dtype):
            return x
        if op == "reduce_sum" and not x.size:
            return self.constant(np.zeros(shape, dtype))
        if op in ELEMENTWISE:
            return self._simpler_arithmetic(op, operands, shape, dtype)
        if op == "transpose":
            return self._simpler_transpose(x, attrs["permutation"], shape)
        if op in ("reshape", "broadcast") and x.op == op:
            return self.add(op, x.inputs, shape, dtype)
        if op == "reshape" and x.op == "constant":
            return self.constant(x.attrs["value"].reshape(shape))
        if op in ("reshape", "slice") and x.op == "broadcast" and x.inputs[0].size == 1:
            one = self.reshaped(x.inputs[0], (1,) * len(shape))
            return self.add("broadcast", [one], shape, dtype)
        if op == "slice" and x.op == "concat":
            return _operand_at(x, attrs["start"], attrs["stop"], shape)
        if op == "concat" and x.op == "item" and (split := x.inputs[0]).op == "split":
            in_order = [(split, index) for index in range(len(split.attrs["sizes"]))]
            given = [(*each.inputs[:1], each.attrs.get("index")) for each in operands]
            if given == in_order and attrs["axis"] == split.attrs["axis"]:
                return split.inputs[0]
        return None

    def _simpler_arithmetic(
        self, op: str, operands: tuple[Node, ...], shape: Shape, dtype: str
    ) -> Node | None:
        if op == "select":
            return operands[1] if operands[1] is operands[2] else None
        if op == "cast" and (x := operands[0]).op == "cast":
            is_round_trip = x.dtype == "float32" and x.inputs[0].dtype == dtype
            if is_round_trip and dtype in _HALF_PRECISIONS:
                return x.inputs[0]
        if op in _NEUTRAL:
            for x, other in [operands, operands[::-1]] if op in ("add", "mul") else [operands]:
                is_neutral = other.op == "constant" and (other.attrs["value"] == _NEUTRAL[op]).all()
                if is_neutral and x.shape == shape:
                    return x
        if len(operands) == 1 or op in BINARY:  # compute before a broadcast, on the smaller arrays
            small = [x.inputs[0] if x.op == "broadcast" else x for x in operands]
            if (own := np.broadcast_shapes(*(x.shape for x in small))) != shape:
                return self.add("broadcast", [self.add(op, small, own, dtype)], shape, dtype)
        return None

    def _simpler_transpose(self, x: Node, order: Shape, shape: Shape) -> Node | None:
        if x.op == "transpose":
            return self.transposed(x.inputs[0], [x.attrs["permutation"][axis] for axis in order])
        if (moved := [axis for axis in order if x.shape[axis] > 1]) == sorted(moved):
            return self.reshaped(x, shape)
        if x.op == "constant":
            return self.constant(x.attrs["value"].transpose(order))
        if x.op == "broadcast" and (small := self.transposed(x.inputs[0], order)).op != "transpose":
            return self.add("broadcast", [small], shape, x.dtype)
        if x.op == "matmul" and len(shape) == 2:
            flags = {"transpose_a": not x.attrs["transpose_b"]}
            flags["transpose_b"] = not x.attrs["transpose_a"]
            return self.add("matmul", x.inputs[::-1], shape, x.dtype, **flags)
        return None


def _existing_slices(x: Node, axis: int, sizes: Shape) -> list[Node] | None:
    """Returns a split's results if it does nothing or undoes a concatenation, or else None."""
    slices = x.inputs if x.op == "concat" and x.attrs["axis"] == axis else (x,)
    return list(slices) if tuple(operand.shape[axis] for operand in slices) == sizes else None


def _operand_at(concat: Node, start: Shape, stop: Shape, shape: Shape) -> Node | None:
    """Returns the operand of a concatenation that a slice selects exactly, or else None."""
    axis, offset = concat.attrs["axis"], 0
    for operand in concat.inputs:
        end = offset + operand.shape[axis]
        if (start[axis], stop[axis]) == (offset, end) and operand.shape == shape:
            return operand
        offset = end
    return None


def _without_needless_broadcasts(pair: tuple[Node, ...], shape: Shape) -> tuple[Node, ...]:
    operands = list(pair)
    for side in 0, 1:
        if operands[side].op == "broadcast":
            (small,) = operands[side].inputs
            if np.broadcast_shapes(small.shape, operands[1 - side].shape) == shape:
                operands[side] = small
    return tuple(operands)
