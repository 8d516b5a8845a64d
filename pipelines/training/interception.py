"""Interception of every layer's call in an NNX model, without a change to the model's code."""

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from flax import nnx

# (the layer's path, the layer, its own method, *args, **kwargs) -> its output
Around = Callable[..., Any]


class Call(NamedTuple):
    """One call of a layer."""

    path: str
    arguments: tuple[Any, ...]
    output: Any


def calls_during(model: Any, paths: Collection[str], inputs: Any) -> list[Call]:
    """Calls a model that is intercepted already, and returns the calls of these layers."""
    calls = []

    def noted(path: str, around: Around, layer: Any, method: Any, *args: Any, **kwargs: Any) -> Any:
        calls.append(Call(path, args, output := around(layer, method, *args, **kwargs)))
        return output

    layer: Any
    for keys, layer in list(nnx.iter_modules(model)):
        if (path := ".".join(map(str, keys))) in paths and callable(layer):
            layer._around = functools.partial(noted, path, layer._around)
    model(inputs)
    return calls


def intercept(model: nnx.Module, around: Around) -> None:
    """Routes each layer's `__call__`, and the model's own public methods, through `around`.

    The model's path is "". It is changed in place, so give this a copy.
    """
    for path, layer in list(nnx.iter_modules(model)):
        if callable(layer) or not path:
            object.__setattr__(layer, "__class__", _intercepting_subclass(type(layer), not path))
            layer._around = functools.partial(around, ".".join(map(str, path)))  # type: ignore[attr-defined]


@functools.cache
def _intercepting_subclass(cls: Any, is_root: bool) -> type:
    def routed(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            return self._around(self, functools.partial(method, self), *args, **kwargs)

        return call

    def is_routed(name: str) -> bool:
        is_model_method = is_root and not name.startswith("_") and not hasattr(nnx.Module, name)
        return name == "__call__" or is_model_method

    methods = inspect.getmembers_static(cls, inspect.isfunction)
    overrides = {name: routed(method) for name, method in methods if is_routed(name)}
    return type(cls)(cls.__name__, (cls,), overrides)
