"""What a PyTorch module computes, as plain data that is stored with the weights."""

import base64
import hashlib
import zlib
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

# Names become attributes of modules, so none may be one of Python's own.
Path = Annotated[str, Field(pattern=r"^(_?[^._][^.]*)(\._?[^._][^.]*)*$")]
Dtype = Literal["float32", "int32", "uint8", "bool"]  # the types that every device holds


class _Data(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Node(_Data):
    """One call of an operator, with the arguments of its schema in PyTorch.

    An argument `%name` is an input, an array, a constant or an earlier node's result.
    """

    name: str
    op: str
    args: list[Any]
    kwargs: dict[str, Any] = {}
    calls: tuple[tuple[Path, int], ...] = ()  # each module that it is in, and which call of it
    batch_axis: int | None = None  # of the result, if that is random

    @property
    def reads(self) -> list[str]:
        return [*names_in([self.args, self.kwargs])]

    @property
    def place(self) -> str:
        """A phrase for messages, which names the innermost module."""
        return f" in the layer {self.calls[-1][0]}" if self.calls else ""


class Pass(_Data):
    """A forward pass, in training or in evaluation."""

    nodes: list[Node]
    output: Any  # a value's name, or lists and dicts of them
    updates: dict[Path, str] = {}  # the new value of each buffer that changes


class Stored(_Data):
    """An entry of the state dict."""

    shape: tuple[int, ...]
    dtype: Dtype
    role: Literal["parameter", "frozen", "buffer"]  # a frozen parameter requires no gradient


class Constant(_Data):
    """A tensor that the module keeps outside its state dict, such as a table of positions."""

    shape: tuple[int, ...]
    dtype: Dtype
    packed: str

    @classmethod
    def of(cls, x: np.ndarray) -> "Constant":
        packed = base64.b64encode(zlib.compress(x.tobytes())).decode()
        return cls.model_validate({"shape": x.shape, "dtype": x.dtype.name, "packed": packed})

    @property
    def values(self) -> np.ndarray:
        content = zlib.decompress(base64.b64decode(self.packed))
        return np.frombuffer(content, self.dtype).reshape(self.shape)


class Graph(_Data):
    """A module's two passes and its arrays, all by PyTorch's names."""

    format: Literal[1] = 1
    train: Pass
    eval: Pass
    inputs: dict[str, str]  # how the module gets each of the model's inputs, for the user
    arrays: dict[Path, Stored]
    constants: dict[str, Constant]
    kinds: dict[Path, str]  # each module's class
    ties: dict[Path, Path]  # each further name of an array
    counters: tuple[Path, ...]  # batch norm's counts of batches, which nothing reads
    ignores_padding: bool = False  # whether a text gives the same with less padding
    head: tuple[Path, ...] = ()  # the arrays that are made anew for other outputs
    has_training_step: bool = False  # as a Lightning module, whose loss is not imported
    published: str | None = None  # the settings from which `model=torch` built the module
    loaded: tuple[Path, ...] | None = None  # those that `model=torch` took from published weights

    @cached_property
    def sha256(self) -> str:
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()

    # JAX and the caches compare modules' attributes often, and a graph has thousands of nodes.

    def __hash__(self) -> int:
        return hash(self.sha256)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and self.sha256 == other.sha256

    def __repr__(self) -> str:
        return f"Graph({self.sha256})"

    def changed(self, **changes: object) -> "Graph":
        """Returns a copy with other values for some fields."""
        fields = {name: getattr(self, name) for name in Graph.model_fields}
        return Graph.model_validate(fields | changes)


def names_in(value: object) -> Iterator[str]:
    """Yields the name of each value that some arguments refer to."""
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from names_in(item)
    elif isinstance(value, str) and value.startswith("%"):
        yield value[1:]


def resolved(value: object, read: Callable[[str], object]) -> Any:
    """Returns arguments with the values in place of their names."""
    if isinstance(value, list | tuple):
        return tuple(resolved(item, read) for item in value)
    if isinstance(value, dict):
        return {key: resolved(item, read) for key, item in value.items()}
    if not isinstance(value, str):
        return value
    if value in ("inf", "-inf", "nan"):  # JSON has no such numbers
        return float(value)
    return read(value[1:]) if value.startswith("%") else value
