"""Writing a graph as the source of a MindSpore module, since `ms.jit` is fastest on source.

An operator's lowering writes its lines through `Calls`, and `module_of` joins them.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ropeway.devices.graph.ir import COLLECTIVES, TUPLE, Graph, Node

_HEAD = '''"""One replica's step, written by Ropeway. It needs only NumPy and MindSpore.

Call `step`, or `ms.jit(step)`, with a tensor for each entry of STATE and then of FED. It returns
the new values of the state's entries that UPDATED lists, and then the step's outputs. An entry of
the state may hold several arrays, and graph.json says which.
"""

import mindspore as ms
import numpy as np
from mindspore import mint, ops
from mindspore.ops import auto_generate as aclnn
from mindspore.ops.operations import _grad_ops as gradients
from numpy import inf, nan
'''
_BF16 = "bfloat16"
_FREE = ("reshape", "Depend")  # these neither compute nor move data


class Name(str):
    """An expression in the generated module. Its `repr` has no quotes, so it is written as code."""

    def __repr__(self) -> str:
        return str(self)

    def item(self, index: int) -> "Name":
        return Name(f"{self}[{index}]")

    def items(self, *indices: int) -> list["Name"]:
        return [self.item(index) for index in indices]


def dtype(name: str) -> Name:
    """Returns the MindSpore expression for a NumPy type's name, such as `ms.float32`."""
    return Name(f"ms.{'bool_' if name == 'bool' else name}")


def primitive(kind: str, *settings: object, **named: object) -> str:
    """Returns the expression that makes an operator with its settings, such as `ops.MatMul()`."""
    return f"{kind}({', '.join([*map(repr, settings), *(f'{k}={x!r}' for k, x in named.items())])})"


class Calls:
    """A collector of a step's lines, one call each. A call that is repeated is made only once."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.definitions: dict[str, Name] = {}  # the name of each expression outside the step
        self.counts: Counter[str] = Counter()  # by operator
        self._results: dict[str, Name] = {}

    def __call__(self, function: str, *arguments: object) -> Name:
        """Calls a function, or a `primitive`, and returns the name of the result."""
        operator = function.partition("(")[0].rpartition(".")[2]
        callee = self.define(operator.lower(), function) if function.endswith(")") else function
        return self._line(operator, primitive(callee, *arguments))

    def sliced(self, x: Name, *bounds: Iterable[int]) -> Name:
        """Slices x by starts, stops and any steps. It indexes, as the functions are deprecated."""
        axes = (":".join(map(str, axis)) for axis in zip(*bounds, strict=True))
        return self._line("StridedSlice", f"{x}[{', '.join(axes)}]")

    def _line(self, operator: str, call: str) -> Name:
        if call not in self._results:
            self._results[call] = Name(f"v{len(self._results)}")
            self.lines.append(f"    {self._results[call]} = {call}")
            if operator not in _FREE:
                self.counts[operator] += 1
        return self._results[call]

    def define(self, prefix: str, expression: str) -> Name:
        """Defines an expression once, outside the step, and returns its name."""
        return self.definitions.setdefault(expression, Name(f"{prefix}_{len(self.definitions)}"))

    def cast(self, x: object, kind: str) -> Name:
        return self(primitive("ops.Cast"), x, dtype(kind))

    def spare_statistics(self, channels: int) -> list[Name]:
        """Returns dummy running statistics for MindSpore's batch norm to update in place.

        The step computes the real ones itself.
        """
        ones = f"np.ones({channels}, 'float32')"
        names = "spare_mean", "spare_variance"
        return [self.define(x, f"ms.Parameter({ones}, '{x}{channels}')") for x in names]

    def tensor(self, values: object, kind: str) -> Name:
        return self.define("constant", f"ms.Tensor(np.array({values}), {dtype(kind)})")


# (the calls, the node, its operands) -> the result, or a list of several
Lowering = Callable[..., Name | list[Name]]


@dataclass(frozen=True)
class Module:
    """The source of a Python module whose `step` computes a graph, and a count of its calls."""

    source: str
    calls: dict[str, int]  # by MindSpore's operator, without those that only reshape


def module_of(graph: Graph, forms: Mapping[str, Lowering], *, has_bf16: bool = True) -> Module:
    """Writes a graph as a module, with the lowering that `forms` gives for each operator.

    Without `has_bf16`, a bfloat16 result is computed in float32 and then rounded.
    """
    call, inputs = Calls(), {node: Name(name) for node, name in graph.names().items()}
    cast = call.cast

    def lowered(node: Node, *operands: object) -> Name | list[Name]:
        if node.op == "constant":
            values = node.attrs["value"].astype(on_the_wire(node.dtype)).tolist()
            return call.tensor(values, node.dtype if has_bf16 else on_the_wire(node.dtype))
        form: Lowering = _item if node.op == "item" else forms[node.op]
        if has_bf16 or node.dtype != _BF16:
            return form(call, node, *operands)
        precise = form(call, replace(node, dtype="float32"), *operands)
        return cast(cast(precise, _BF16), "float32")

    made: dict[Node, Any] = {
        node: cast(inputs[node], _BF16) if has_bf16 and node.dtype == _BF16 else inputs[node]
        for node in (*graph.state, *graph.fed)
    }
    layer = last_collective = None
    for node in graph.nodes:
        operands, start = [made[operand] for operand in node.inputs], len(call.lines)
        if node.op in COLLECTIVES and last_collective:
            # Without this dependency, two ranks could start collectives in different orders.
            operands = [call(primitive("ops.Depend"), *operands, last_collective)]
        made[node] = lowered(node, *operands)
        last_collective = made[node] if node.op in COLLECTIVES else last_collective
        if len(call.lines) > start and node.dtype != TUPLE:
            call.lines[-1] += f"  # {node.dtype}{list(node.shape)}"
        if len(call.lines) > start and node.layer != layer:
            layer = node.layer
            call.lines.insert(start, f"\n    # {layer or 'between layers'}")
    results = tuple(
        cast(made[node], "float32") if has_bf16 and node.dtype == _BF16 else made[node]
        for node in (*graph.updates.values(), *graph.outputs)
    )
    lines = [
        _HEAD,
        _table("STATE", graph.state),
        _table("FED", graph.fed),
        f"UPDATED = {list(graph.updates)}\n",
        *(f"{name} = {expression}" for expression, name in call.definitions.items()),
        f"\n\ndef step({', '.join(inputs[node] for node in (*graph.state, *graph.fed))}):",
        *call.lines,
        f"    return {results}\n",
    ]
    return Module("\n".join(lines), dict(call.counts.most_common()))


def _item(_call: Calls, node: Node, results: list[Name]) -> Name:
    return results[node.attrs["index"]]


def on_the_wire(kind: str) -> str:
    """Returns the type in which arrays travel to and from a rank, whose NumPy has no bfloat16."""
    return "float32" if kind == _BF16 else kind


def _table(name: str, inputs: list[Node]) -> str:
    rows = "".join(f"    {(node.layer, node.shape, on_the_wire(node.dtype))},\n" for node in inputs)
    return f"{name} = [\n{rows}]"
