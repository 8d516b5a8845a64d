"""A shorter graph for the calls in which a step discards a collective's result.

The graph has no branches. So a step that averages its gradients only after the last microbatch
would average them after every microbatch, and then select the old values.
"""

from typing import NamedTuple

from ropeway.devices.graph.buffers import repeated_scalar
from ropeway.devices.graph.builder import Builder
from ropeway.devices.graph.ir import Graph, Node


class Shortcut(NamedTuple):
    """A graph with the same inputs, which gives the same results while one fed input is false."""

    condition: int  # the position of that input among the fed inputs
    graph: Graph


def shortcut_of(graph: Graph) -> Shortcut | None:
    """Returns the shortcut with the fewest collectives, if any has fewer than the graph."""
    shortcuts = (
        Shortcut(position, _while_false(graph, node))
        for position, node in enumerate(graph.fed)
        if graph.collectives and (node.shape, node.dtype) == ((), "bool")
    )
    saving = (x for x in shortcuts if len(x.graph.collectives) < len(graph.collectives))
    return min(saving, key=lambda x: (len(x.graph.collectives), len(x.graph.nodes)), default=None)


def _while_false(graph: Graph, condition: Node) -> Graph:
    builder = Builder()

    def copy(node: Node, *operands: Node) -> Node | list[Node]:
        is_decided = node.op == "select" and repeated_scalar(node.inputs[0]) is condition
        return operands[2] if is_decided else builder.copy(node, *operands)

    made = graph.walk({}, copy)
    updates = {n: made[x] for n, x in graph.updates.items() if made[x] is not graph.state[n]}
    return builder.finished_copy(graph, made, graph.state, updates)
