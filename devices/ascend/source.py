"""A graph as the source of a MindSpore module. `ms.jit` is fastest when it can read source."""

from ropeway.devices.ascend.lowerings import LOWERINGS, Primitive, dtype
from ropeway.devices.graph.ir import Graph, Node

_HEAD = '''"""One replica's step, written by Ropeway. It needs only NumPy and MindSpore.

Call `step`, or `ms.jit(step)`, with a tensor for each entry of STATE and then of FED. It returns
the new values of the state's entries that UPDATED lists, and then the step's outputs.
"""

import mindspore as ms
import numpy as np
from mindspore import ops
from numpy import inf, nan
'''


def module_source(graph: Graph) -> str:
    """Returns the source of a Python module whose `step` computes the graph in MindSpore."""
    names = graph.names()
    primitives: dict[str, str] = {}
    constants, body = [], []
    layer = last_collective = None
    for node in graph.nodes:
        if node.op == "constant":
            constants.append(f"{names[node]} = {_tensor(node)}")
            continue
        operands = [names[operand] for operand in node.inputs]
        if node.op == "all_reduce":
            # Left free, two ranks could start independent collectives in different orders.
            if last_collective:
                operands = [f"ops.Depend()({operands[0]}, {last_collective})"]
            last_collective = names[node]
        call = LOWERINGS[node.op](node, *operands)
        if isinstance(call, Primitive):
            name = primitives.setdefault(call.constructor, f"{node.op}{len(primitives)}")
            call = f"{name}({call.arguments})"
        if node.layer != layer:
            layer = node.layer
            body.append(f"\n    # {layer or 'between layers'}")
        body.append(f"    {names[node]} = {call}  # {node.dtype}{list(node.shape)}")
    results = [*graph.updates.values(), *graph.outputs]
    return "\n".join(
        [
            _HEAD,
            _table("STATE", graph.state),
            _table("FED", graph.fed),
            f"UPDATED = {list(graph.updates)}\n",
            *(f"{name} = {constructor}" for constructor, name in primitives.items()),
            *constants,
            f"\n\ndef step({', '.join(names[node] for node in (*graph.state, *graph.fed))}):",
            *body,
            f"    return ({''.join(f'{names[node]}, ' for node in results)})\n",
        ]
    )


def _table(name: str, inputs: list[Node]) -> str:
    rows = "".join(f"    {(node.layer, node.shape, node.dtype)},\n" for node in inputs)
    return f"{name} = [\n{rows}]"


def _tensor(node: Node) -> str:
    return f"ms.Tensor(np.array({node.attrs['value'].tolist()}), {dtype(node.dtype)})"
