"""The MindSpore calls of a step, as lines of source."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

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


def primitive(kind: str, *settings: Any, **named: Any) -> str:
    """Returns the expression that makes an operator with its settings, such as `ops.MatMul()`."""
    return f"{kind}({', '.join([*map(repr, settings), *(f'{k}={x!r}' for k, x in named.items())])})"


class Calls:
    """A collector of a step's lines, one call each. A call that is repeated is made only once."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.definitions: dict[str, Name] = {}  # the name of each expression outside the step
        self.counts: Counter[str] = Counter()  # by operator
        self._results: dict[str, Name] = {}

    def __call__(self, function: str, *arguments: Any) -> Name:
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

    def cast(self, x: Any, kind: str) -> Name:
        return self(primitive("ops.Cast"), x, dtype(kind))

    def spare_statistics(self, channels: int) -> list[Name]:
        """Returns dummy running statistics for MindSpore's batch norm to update in place.

        The step computes the real ones itself.
        """
        ones = f"np.ones({channels}, 'float32')"
        names = "spare_mean", "spare_variance"
        return [self.define(x, f"ms.Parameter({ones}, '{x}{channels}')") for x in names]

    def tensor(self, values: Any, kind: str) -> Name:
        return self.define("constant", f"ms.Tensor(np.array({values}), {dtype(kind)})")


# (the calls, the node, its operands) -> the result, or a list of several
Lowering = Callable[..., Name | list[Name]]
