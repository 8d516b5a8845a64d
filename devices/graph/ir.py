"""The neutral graph. Every shape is static, and every node has one result."""

import json
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

FORMAT = 1

# Operands of these broadcast as NumPy's do, and have one type.
UNARY = (
    "neg",
    "abs",
    "exp",
    "log",
    "sqrt",
    "tanh",
    "logistic",
    "erf",
    "floor",
    "sin",
    "cos",
    "not",
)
BINARY = ("add", "sub", "mul", "div", "pow", "max", "min", "eq", "lt", "le", "and", "or")
OTHERS = {
    "select": "(condition, if_true, if_false), all of one shape",
    "cast": "to the node's type",
    "reshape": "to the node's shape",
    "broadcast": "to the node's shape, from the same rank",
    "transpose": "by `permutation`",
    "reverse": "along `axes`",
    "slice": "from `start` to `stop` by `step`, each with an entry for every axis",
    "concat": "along `axis`",
    "reduce_sum": "over `axes`, which are dropped",
    "reduce_max": "over `axes`, which are dropped",
    "matmul": "of two matrices or two stacks of them, with `transpose_a` and `transpose_b`",
    "conv": "of NCHW with OIHW, by `strides`, `dilation` and `padding` (before and after, for "
    "each axis, and less than the kernel's size); `groups` is 1, or both channel counts",
    "take": "(int32 indices of any shape, a vector): its entries there",
    "segment_sum": "(int32 indices, a vector as long): its entries, added up at those",
    "all_reduce": "the sum over the replicas",
}
OPERATORS = (*UNARY, *BINARY, *OTHERS)  # a back end lowers these, besides "input" and "constant"


@dataclass(frozen=True, eq=False)
class Node:
    """An input, a constant or an operator's call in the graph, with its shape and type."""

    op: str
    inputs: tuple["Node", ...] = field(repr=False)
    shape: tuple[int, ...]
    dtype: str
    attrs: dict[str, Any] = field(default_factory=dict)
    layer: str = ""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


@dataclass(frozen=True)
class Graph:
    """One replica's step, as nodes from its state and inputs to its new state and outputs."""

    state: list[Node]  # inputs that stay on the device
    fed: list[Node]  # inputs that the host sends for each step
    nodes: list[Node]  # all the others, in an order in which they can run
    updates: dict[int, Node]  # new values, by position in `state`; the rest stays as it is
    outputs: list[Node]

    def names(self) -> dict[Node, str]:
        groups = {"state": self.state, "fed": self.fed, "v": self.nodes}
        return {n: f"{prefix}{i}" for prefix, nodes in groups.items() for i, n in enumerate(nodes)}

    def traffic(self, replicas: int) -> dict[str, float]:
        """What one step moves: among the replicas, and from the host to all of them."""
        collectives = [node for node in self.nodes if node.op == "all_reduce"]
        return {
            "collectives_per_step": len(collectives),
            "collective_bytes_per_step": sum(node.nbytes for node in collectives),
            "host_bytes_per_step": replicas * sum(node.nbytes for node in self.fed),
        }

    def to_json(self) -> str:
        """One node a line. A constant's values are text, as JSON has no infinity."""
        names = self.names()

        def line(node: Node) -> str:
            attrs = node.attrs
            if node.op == "constant":
                attrs = {"value": " ".join(map(str, attrs["value"].ravel()))}
            inputs = [names[operand] for operand in node.inputs]
            entry = {"name": names[node], "op": node.op, "inputs": inputs, "shape": node.shape}
            return json.dumps(entry | {"dtype": node.dtype, "layer": node.layer, **attrs})

        head = {
            "format": FORMAT,
            "updates": {names[self.state[i]]: names[node] for i, node in self.updates.items()},
            "outputs": [names[node] for node in self.outputs],
        }
        return json.dumps(head)[:-1] + ', "nodes": [\n' + ",\n".join(map(line, names)) + "\n]}\n"
