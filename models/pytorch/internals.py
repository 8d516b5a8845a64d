"""All that Ropeway uses of PyTorch's private and experimental API, which an upgrade may change."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, free_unbacked_symbols
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["GuardOnDataDependentSymNode", "TorchDispatchMode", "tree_map_only"]


def tensors_in(value: object) -> list[torch.Tensor]:
    """Returns the tensors in an operator's result, which may be a tuple or a plain number."""
    return [x for x in tree_leaves(value) if isinstance(x, torch.Tensor)]


def schema_of(target: object) -> torch.FunctionSchema | None:
    """Returns the schema of a node's operator, or None if that is a function of Python's."""
    return getattr(target, "_schema", None)


def expression_of(size: torch.SymInt) -> Any:
    """Returns a size that is not fixed as an expression of SymPy's."""
    return size.node.expr


def depends_on_values(result: object) -> bool:
    """Returns whether a traced result has a size that only a tensor's values decide."""
    return bool(free_unbacked_symbols(result))


@contextlib.contextmanager
def without_validation() -> Iterator[None]:
    """Keeps `torch.distributions` from checking its arguments, which branches on their values."""
    base = torch.distributions.Distribution
    before = base._validate_args
    base.set_default_validate_args(False)
    try:
        yield
    finally:
        base.set_default_validate_args(before)
