"""Updating the state as a few flat buffers, in place of array by array.

Arrays whose new values follow from the same elementwise formula share a buffer, and the formula
is computed once, on all of it. This reads the graph and knows no optimizer. So a rule that takes
each array's own norm, as LAMB does, has another formula for each array, and stays as it is.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from ropeway.devices.graph.builder import Builder, copied
from ropeway.devices.graph.inline import MEAN
from ropeway.devices.graph.ir import ELEMENTWISE, Graph, Node

_MOST_DEPTH = 64  # of a formula. A deeper one is an unrolled loop, and no optimizer's


def in_flat_buffers(graph: Graph, replicas: int, has_split: bool) -> Graph:
    """Returns the same step on a state of few buffers, whose inputs say what they hold."""
    builder = _Flattening(graph, replicas, has_split)
    state, groups = [], _groups(graph)
    inputs: dict[Node, Node] = {}
    for group in groups:
        members = [graph.state[position] for position in group]
        state.append(_buffer(members))
        builder.layer = "state"
        inputs.update(zip(members, builder.split(state[-1], members), strict=True))
    made = copied(graph, inputs, builder.copy)
    updates = {}
    for index, group in enumerate(groups):
        if group[0] in graph.updates:
            values = [made[graph.updates[position]] for position in group]
            updates[index] = builder.joined(values) if len(group) > 1 else values[0]
    return builder.finished_copy(graph, made, state, updates)


def _buffer(members: list[Node]) -> Node:
    if len(members) == 1:
        return members[0]
    first, size = members[0], sum(node.size for node in members)
    holds = tuple(node.attrs["holds"][0] for node in members)
    label = f"{first.layer} and {len(members) - 1} more"
    return Node("input", (), (size,), first.dtype, {"holds": holds}, label)


def _groups(graph: Graph) -> list[list[int]]:
    """Positions in the state. Those of a group have one formula, and are read by the same ones."""
    numbers: dict[Hashable, int] = {}
    formulas: dict[Node, int] = {}
    reads = {node: frozenset([position]) for position, node in enumerate(graph.state)}
    for node in graph.nodes:
        if operation := _operation(node):
            terms = tuple(formulas.get(x) for x in _arrays(node))
            formulas[node] = numbers.setdefault((operation, terms), len(numbers))
            reads[node] = frozenset().union(*(reads.get(x, ()) for x in _arrays(node)))
    readers = defaultdict(set)
    for node in graph.updates.values():
        for position in reads.get(node, ()):
            readers[position].add(formulas.get(node))
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for position, node in enumerate(graph.state):
        key: Hashable = position  # what never changes stays apart, and can be shared
        if node.shape and node.size and (update := graph.updates.get(position)) in formulas:
            key = formulas[update], frozenset(readers[position])
        groups[key].append(position)
    return list(groups.values())


def repeated_scalar(x: Node) -> Any:
    """Returns the node or the constant's bytes that x only repeats, or else None."""
    while x.op in ("broadcast", "reshape") and x.inputs[0].size == 1:
        x = x.inputs[0]
    if x.op == "constant" and x.size == 1:
        return x.attrs["value"].tobytes()
    return None if x.shape else x


def _arrays(node: Node) -> list[Node]:
    return [x for x in node.inputs if repeated_scalar(x) is None]


def _operation(node: Node) -> Hashable:
    """What an elementwise node does to its arrays, whatever their shape. None for other nodes."""
    arrays = _arrays(node) if node.op in ELEMENTWISE else []
    if not arrays or any(x.shape != node.shape for x in arrays):
        return None
    return node.op, node.dtype, tuple((repeated_scalar(x), x.dtype) for x in node.inputs)


class _Flattening(Builder):
    """A builder that can compute several arrays as one vector."""

    def __init__(self, graph: Graph, replicas: int, has_split: bool) -> None:
        super().__init__()
        self._replicas, self._has_split = replicas, has_split
        self._joined: dict[tuple[Node, ...], Node] = {}
        self._summed: dict[Node, tuple[Node, ...]] = {}  # the arrays that a scalar is the sum of
        self._used_outside_sums = {*graph.outputs, *graph.updates.values()}
        self._used_outside_sums.update(
            x for node in graph.nodes if node.op != "add" for x in node.inputs
        )

    def copy(self, node: Node, operands: Sequence[Node]) -> Any:
        """A mean over the replicas and a global norm also take all their arrays as one vector."""
        self.layer = node.layer
        if node.op == MEAN:
            vector = self.joined(operands)
            total = self.add("all_reduce", [vector], vector.shape, vector.dtype)
            count = self.constant(np.array(self._replicas, vector.dtype))
            return self.split(self.add("div", [total, count], total.shape, total.dtype), operands)
        made = super().copy(node, operands)
        if node.op == "reduce_sum" and not node.shape:
            self._summed[made] = (operands[0],)
        elif node.op == "add" and all(x in self._summed for x in operands):
            self._summed[made] = self._summed[operands[0]] + self._summed[operands[1]]
            if node in self._used_outside_sums:
                vector = self.joined(self._summed[made])
                return self.add("reduce_sum", [vector], (), node.dtype, axes=(0,))
        return made

    def split(self, vector: Node, like: Sequence[Node]) -> list[Node]:
        """The vector's slices, with these nodes' shapes."""
        sizes, slices = tuple(x.size for x in like), [vector]
        if len(like) > 1 and self._has_split:
            results = tuple(((size,), vector.dtype) for size in sizes)
            slices = self.add_several("split", [vector], results=results, axis=0, sizes=sizes)
        elif len(like) > 1:
            slices = [
                self.add(
                    "slice", [vector], (n,), vector.dtype, start=(end - n,), stop=(end,), step=(1,)
                )
                for n, end in zip(sizes, np.cumsum(sizes).tolist(), strict=True)
            ]
        return [self.reshaped(flat, x.shape) for flat, x in zip(slices, like, strict=True)]

    def joined(self, nodes: Sequence[Node], depth: int = 0) -> Node:
        """The nodes' values in one vector, computed at once as far back as they are alike."""
        if (key := tuple(nodes)) not in self._joined:
            self._joined[key] = self._join(key, depth)
        return self._joined[key]

    def _join(self, nodes: tuple[Node, ...], depth: int) -> Node:
        first, shape = nodes[0], (sum(x.size for x in nodes),)
        if len(nodes) == 1:
            return self.reshaped(first, shape)
        # A node that is not elementwise is like no other, and so a run of its own.
        runs = [(*run,) for _, run in groupby(nodes, lambda x: _operation(x) or object())]
        if len(runs) > 1 or depth > _MOST_DEPTH:
            groups = runs if depth <= _MOST_DEPTH else [(node,) for node in nodes]
            flat = [self.joined(group, depth) for group in groups]
            return self.add("concat", flat, shape, first.dtype, axis=0)
        operands = [
            self.joined(column, depth + 1)
            if repeated_scalar(column[0]) is None
            else self._repeated(column[0], shape)
            for column in zip(*(x.inputs for x in nodes), strict=True)
        ]
        self.layer = first.layer if first.layer == nodes[-1].layer else "state"
        return self.add(first.op, operands, shape, first.dtype)

    def _repeated(self, x: Node, shape: tuple[int, ...]) -> Node:
        while x.size > 1:
            (x,) = x.inputs
        return self.add("broadcast", [self.reshaped(x, (1,))], shape, x.dtype)
