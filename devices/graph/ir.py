"""The neutral graph, in which every shape is static."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

FORMAT = 4
Shape = tuple[int, ...]

# The operands of an elementwise operator have one type, and broadcast as in NumPy.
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
    "take": "(int32 indices of any shape, a vector): the entries at those indices",
    "segment_sum": "(int32 indices, a vector as long): its entries, summed by index",
    "all_reduce": "the sum over the replicas",
}
OPERATORS = (*UNARY, *BINARY, *OTHERS)  # the core, which every back end lowers

# The whole operators, of which a back end names those that it has. They all compute on floats,
# and images are NCHW.
WHOLE = {
    "conv_input_grad": "(cotangent, x, kernel), with the attributes of the `conv`",
    "conv_kernel_grad": "(cotangent, x, kernel), likewise",
    "max_pool": "by `window`, `strides` and `padding`, which is at most half the window",
    "max_pool_grad": "(cotangent, x): each window's cotangent goes to its first largest entry",
    "avg_pool": "as `max_pool`; its padding is the same on both sides, and counts as zeros",
    "avg_pool_grad": "(cotangent, x)",
    "batch_norm": "(x, scale, bias), with `epsilon` -> y, and x's mean and biased variance",
    "batch_norm_grad": "(cotangent, x, scale, mean, variance) -> the gradients of x, scale, bias",
    "batch_norm_apply": "(x, scale, bias, mean, variance): with statistics that are given",
    "batch_moments": "(x) -> each channel's mean and biased variance",
    "batch_norm_sums": "(cotangent, x, scale, mean, 1 / std) -> each channel's sum of the "
    "cotangent, and of its product with x - mean",
    "batch_norm_input_grad": "(cotangent, x, scale, mean, 1 / std, those sums), over `count` "
    "values on all replicas",
    "layer_norm": "(x, scale, bias), over the last axis, with `epsilon`",
    "layer_norm_grad": "(cotangent, x, scale, bias) -> the gradients of x, scale and bias",
    "rms_norm": "(x, scale), over the last axis, with `epsilon`",
    "rms_norm_grad": "(cotangent, x, scale) -> the gradients of x and scale",
    "attention": "(query, key, value), each [batch, length, heads, size], scaled by 1 / sqrt(size) "
    "and maybe `causal`. Neighbouring query heads may share a key and value head. A fourth operand "
    "[batch, 1, length, length] says which keys each query sees",
    "attention_grad": "(cotangent, and attention's operands) -> the gradients of the first three",
    "relu": "the larger of x and 0",
    "relu_grad": "(cotangent, the ReLU's result)",
    "relu6": "x, clipped to between 0 and 6",
    "relu6_grad": "(cotangent, the ReLU6's result)",
    "softmax_cross_entropy": "(logits, targets), over the last axis, which is dropped",
    "softmax_cross_entropy_grad": "(cotangent, logits, targets) -> the gradient of the logits",
    "embedding": "(table, int32 indices of any shape that are in range): the rows at those indices",
    "embedding_grad": "(cotangent, indices) -> the gradient of a table with `rows` rows",
    "after": "(x, earlier) -> x, once `earlier` has been computed",
    "rsqrt": "1 / sqrt(x)",
    "argmax": "the first largest entry's place along `axis`",
    "cumsum": "along `axis`",
    "split": "along `axis` -> slices of `sizes`",
}
# The collectives of `parallel=fsdp`. For a back end that lacks one, it is built from `all_reduce`.
SHARDING = {
    "all_gather": "all replicas' operands, in their order along the first axis",
    "reduce_scatter": "this replica's shard of the first axis of the sum over the replicas",
}
COLLECTIVES = ("all_reduce", *SHARDING)
MEAN = "mean_over_replicas"  # of several arrays. It stays one node only until the layout is settled
_ACTIVATIONS = ("relu", "relu_grad", "relu6", "relu6_grad")
ELEMENTWISE = frozenset({*UNARY, *BINARY, *_ACTIVATIONS, "select", "cast", "rsqrt"})
# A node with several results has this type, and lists their shapes and types as `results`. A node
# with the operator "item" stands for the one at its `index`.
TUPLE = "tuple"
_FREE = ("input", "constant", "item", "reshape", "after")  # these neither compute nor move data


class StoredArray(NamedTuple):
    """The description of one array of the step's state inside a state input's buffer."""

    name: str
    position: int  # its index among the state's leaves
    shape: Shape  # its shape on the device, after the transpose
    permutation: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Node:
    """An input, a constant or an operator's call in the graph, with its shape and type."""

    op: str
    inputs: tuple["Node", ...] = field(repr=False)
    shape: Shape
    dtype: str
    attrs: dict[str, Any] = field(default_factory=dict)
    layer: str = ""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The result's size in bytes. Several results count only in their "item" nodes."""
        return 0 if self.dtype == TUPLE else self.size * np.dtype(self.dtype).itemsize

    @property
    def holds(self) -> tuple[StoredArray, ...]:
        """The arrays in a state input's buffer."""
        return self.attrs["holds"]


@dataclass(frozen=True)
class Graph:
    """One replica's step, as nodes from its state and inputs to its new state and outputs."""

    state: list[Node]  # inputs that stay on the device
    fed: list[Node]  # inputs that the host sends for each step
    nodes: list[Node]  # all the others, in an order in which they can run
    updates: dict[int, Node]  # new values, by position in `state`; the rest stays as it is
    outputs: list[Node]

    def names(self) -> dict[Node, str]:
        """Returns each node's name, as in graph.json."""
        groups = {"state": self.state, "fed": self.fed, "v": self.nodes}
        return {n: f"{prefix}{i}" for prefix, nodes in groups.items() for i, n in enumerate(nodes)}

    def walk(self, inputs: Mapping[Node, Any], compute: Callable[..., Any]) -> dict[Node, Any]:
        """Calls `compute(node, *operands)` for each node in order, and returns every node's value.

        An input that `inputs` lacks stands for itself. A node with several results must give a
        list, from which its "item" nodes are taken.
        """
        made: dict[Node, Any] = {x: inputs.get(x, x) for x in (*self.state, *self.fed)}
        for node in self.nodes:
            operands = [made[operand] for operand in node.inputs]
            if node.op == "item":
                made[node] = operands[0][node.attrs["index"]]
            else:
                made[node] = compute(node, *operands)
        return made

    @property
    def collectives(self) -> list[Node]:
        return [node for node in self.nodes if node.op in COLLECTIVES]

    def peak_bytes(self) -> int:
        """Returns the most bytes alive at once, if nodes run in order and none works in place."""
        last_use = {x: node for node in self.nodes for x in node.inputs}
        lasting = {*self.state, *self.fed, *self.updates.values(), *self.outputs}
        peak = alive = sum(node.nbytes for node in (*self.state, *self.fed))
        for node in self.nodes:
            alive += node.nbytes
            ended = sum(x.nbytes for x in {*node.inputs} - lasting if last_use[x] is node)
            peak = max(peak, alive - ended * (node.op in _FREE))
            alive -= ended
        return peak

    def traffic(self, replicas: int) -> dict[str, float]:
        """Counts one step's operators and collectives, and the bytes that it moves."""
        sizes = [max(node.nbytes, node.inputs[0].nbytes) for node in self.collectives]
        return {
            "operators_per_step": sum(node.op not in _FREE for node in self.nodes),
            "collectives_per_step": len(sizes),
            "collective_bytes_per_step": sum(sizes),
            "host_bytes_per_step": replicas * sum(node.nbytes for node in self.fed),
        }

    def to_json(self) -> str:
        """Returns JSON with a line for each node. Constants are text, as JSON has no infinity."""
        names = self.names()

        def line(node: Node) -> str:
            attrs = node.attrs
            if node.op == "constant":
                attrs = {"value": " ".join(map(str, attrs["value"].ravel()))}
            elif "holds" in attrs:
                attrs = {"holds": [array._asdict() for array in node.holds]}
            inputs = [names[operand] for operand in node.inputs]
            entry = {"name": names[node], "op": node.op, "inputs": inputs, "shape": node.shape}
            return json.dumps(entry | {"dtype": node.dtype, "layer": node.layer, **attrs})

        head = {
            "format": FORMAT,
            "updates": {names[self.state[i]]: names[node] for i, node in self.updates.items()},
            "outputs": [names[node] for node in self.outputs],
        }
        return json.dumps(head)[:-1] + ', "nodes": [\n' + ",\n".join(map(line, names)) + "\n]}\n"
