"""Updating the state as a few flat buffers, and not array by array.

Arrays whose new values follow from the same elementwise formula share a buffer, and the formula is
computed once, on the whole buffer. This module reads the graph and knows no optimizer. An optimizer
that uses each array's own norm, such as LAMB, has a different formula for each array, so its arrays
stay separate.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from itertools import groupby

import numpy as np

from ropeway.devices.graph.builder import Builder
from ropeway.devices.graph.ir import ELEMENTWISE, MEAN, Graph, Node

_MOST_DEPTH = 64  # a deeper formula is an unrolled loop, and not an optimizer's update


def in_flat_buffers(graph: Graph, replicas: int, has_split: bool) -> Graph:
    """Returns the same step with its state in a few buffers.

    The attribute `holds` of each state input lists the arrays in that buffer.
    """
    builder = _Flattening(graph, replicas, has_split)
    state, groups = [], _groups(graph)
    inputs: dict[Node, Node] = {}
    for group in groups:
        members = [graph.state[position] for position in group]
        state.append(_buffer(members))
        builder.layer = "state"
        inputs.update(zip(members, builder.split(state[-1], members), strict=True))
    made = graph.walk(inputs, builder.copy)
    updates = {}
    for index, group in enumerate(groups):
        if group[0] in graph.updates:
            values = [made[graph.updates[position]] for position in group]
            updates[index] = builder.joined(values) if len(group) > 1 else values[0]
    return builder.finished_copy(graph, made, state, updates)


def packed(state_input: Node, leaves: Mapping[int, np.ndarray]) -> np.ndarray:
    """Returns a new buffer for a state input, from the state's leaves by their positions."""
    transposed = [
        np.asarray(leaves[x.position], state_input.dtype).transpose(x.permutation)
        for x in state_input.holds
    ]
    return np.concatenate([x.ravel() for x in transposed]).reshape(state_input.shape)


def unpacked(state: Sequence[Node], buffers: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Returns the state's leaves, from a buffer for each state input."""
    leaves = {}
    for node, buffer in zip(state, buffers, strict=True):
        ends = np.cumsum([math.prod(x.shape) for x in node.holds])
        for x, flat in zip(node.holds, np.split(np.ravel(buffer), ends[:-1]), strict=True):
            turned_back = flat.reshape(x.shape).transpose(np.argsort(x.permutation))
            leaves[x.position] = np.asarray(turned_back, order="C")
    return [leaves[position] for position in sorted(leaves)]


def _buffer(members: list[Node]) -> Node:
    if len(members) == 1:
        return members[0]
    first, size = members[0], sum(node.size for node in members)
    holds = tuple(node.holds[0] for node in members)
    label = f"{first.layer} and {len(members) - 1} more"
    return Node("input", (), (size,), first.dtype, {"holds": holds}, label)


def _groups(graph: Graph) -> list[list[int]]:
    """Groups the positions in the state whose arrays can share a buffer.

    The arrays of a group are updated by the same formula, and are read by the same formulas.
    """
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
        key: Hashable = position  # a fixed array stays separate, so that programs can share it
        if node.shape and node.size and (update := graph.updates.get(position)) in formulas:
            key = formulas[update], frozenset(readers[position])
        groups[key].append(position)
    return list(groups.values())


def repeated_scalar(x: Node) -> Node | bytes | None:
    """Returns the scalar that x is or broadcasts, as a node or a constant's bytes, or else None."""
    while x.op in ("broadcast", "reshape") and x.inputs[0].size == 1:
        x = x.inputs[0]
    if x.op == "constant" and x.size == 1:
        return x.attrs["value"].tobytes()
    return None if x.shape else x


def _arrays(node: Node) -> list[Node]:
    """Returns a node's operands, without those that only repeat a scalar."""
    return [x for x in node.inputs if repeated_scalar(x) is None]


def _operation(node: Node) -> Hashable:
    """Returns a key for what an elementwise node computes, whatever its shape, or else None."""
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

    def copy(self, node: Node, *operands: Node) -> Node | list[Node]:
        """Copies a node. A mean over the replicas or a global norm takes its arrays as a vector."""
        self.layer = node.layer
        if node.op == MEAN:
            vector = self.joined(operands)
            total = self.add("all_reduce", [vector], vector.shape, vector.dtype)
            count = self.constant(np.array(self._replicas, vector.dtype))
            return self.split(self.add("div", [total, count], total.shape, total.dtype), operands)
        made = super().copy(node, *operands)
        if isinstance(made, list):
            return made
        if node.op == "reduce_sum" and not node.shape:
            self._summed[made] = (operands[0],)
        elif node.op == "add" and all(x in self._summed for x in operands):
            self._summed[made] = self._summed[operands[0]] + self._summed[operands[1]]
            if node in self._used_outside_sums:
                vector = self.joined(self._summed[made])
                return self.add("reduce_sum", [vector], (), node.dtype, axes=(0,))
        return made

    def split(self, vector: Node, like: Sequence[Node]) -> list[Node]:
        """Splits a vector into arrays with the shapes of `like`."""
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
        """Returns the nodes' values as one vector.

        Where the nodes come from the same elementwise operation, their operands are joined instead,
        and the operation is computed once.
        """
        if (key := tuple(nodes)) not in self._joined:
            self._joined[key] = self._join(key, depth)
        return self._joined[key]

    def _join(self, nodes: tuple[Node, ...], depth: int) -> Node:
        first, shape = nodes[0], (sum(x.size for x in nodes),)
        if len(nodes) == 1:
            return self.reshaped(first, shape)
        # Consecutive nodes of one operation form a run. A node that is not elementwise is alone.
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
