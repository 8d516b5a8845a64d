"""A way to stand around every layer's call in an NNX model, which need not know of it."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from flax import nnx

# (the layer's path, the layer, its own method, *args, **kwargs) -> its output
Around = Callable[..., Any]


def intercept(model: nnx.Module, around: Around) -> None:
    """Routes each layer's `__call__`, and the model's own public methods, through `around`.

    The model's path is "". It is changed in place, so give this a copy.
    """
    for path, layer in list(nnx.iter_modules(model)):
        if callable(layer) or not path:
            object.__setattr__(layer, "__class__", _intercepted(type(layer), not path))
            layer._around = functools.partial(around, ".".join(map(str, path)))  # type: ignore[attr-defined]


@functools.cache
def _intercepted(kind: Any, is_root: bool) -> type:
    def routed(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            return self._around(self, functools.partial(method, self), *args, **kwargs)

        return call

    def is_routed(name: str) -> bool:
        is_own = is_root and not name.startswith("_") and not hasattr(nnx.Module, name)
        return name == "__call__" or is_own

    methods = inspect.getmembers_static(kind, inspect.isfunction)
    overrides = {name: routed(method) for name, method in methods if is_routed(name)}
    return type(kind)(kind.__name__, (kind,), overrides)
