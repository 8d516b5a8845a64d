"""A way to stand around every layer's call in an NNX model, which need not know of it."""

import functools
from collections.abc import Callable
from typing import Any

from flax import nnx

# (the layer's path, the layer, its own __call__, *args, **kwargs) -> its output
Around = Callable[..., Any]


def intercept(model: nnx.Module, around: Around) -> None:
    """Changes `model` in place, so give it a copy."""
    for path, layer in list(nnx.iter_modules(model)):
        if path and callable(layer):
            object.__setattr__(layer, "__class__", _intercepted(type(layer)))
            layer._around = functools.partial(around, ".".join(map(str, path)))  # type: ignore[attr-defined]


@functools.cache
def _intercepted(kind: Any) -> type:
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self._around(self, functools.partial(kind.__call__, self), *args, **kwargs)

    return type(kind)(kind.__name__, (kind,), {"__call__": call})
