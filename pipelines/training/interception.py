"""Interception of every layer's call in an NNX model, without a change to the model's code.

This is the one module that reaches into Flax: it changes a copy's classes, and asks about traces.
"""

import functools
import inspect
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.tracers import TraceState
from jax.typing import DTypeLike

from ropeway.devices.graph.layers import as_whole_operator
from ropeway.devices.target import Tree
from ropeway.pipelines.training.randomness import Randomness
from ropeway.pipelines.training.state import Arrays

# (the layer's path, the layer, its own method, *args, **kwargs) -> its output
Around = Callable[..., Tree]


def dotted(path: tuple[object, ...]) -> str:
    """Returns the name of a layer or an array, such as "blocks.0.kernel", for Flax's path."""
    return ".".join(map(str, path))


def intercept(model: nnx.Module, around: Around) -> None:
    """Routes each layer's `__call__`, and the model's own public methods, through `around`.

    The model's path is "". It is changed in place, so give this a copy.
    """
    for path, layer in list(nnx.iter_modules(model)):
        object.__setattr__(layer, "__class__", _intercepting_subclass(type(layer), not path))
        if callable(layer) or not path:
            layer._around = functools.partial(around, dotted(path))  # type: ignore[attr-defined]


@functools.cache
def _intercepting_subclass(cls: Any, is_root: bool) -> type:
    def routed(method: Callable[..., Tree]) -> Callable[..., Tree]:
        @functools.wraps(method)
        def call(self: Any, *args: Tree, **kwargs: Tree) -> Tree:
            return self._around(self, functools.partial(method, self), *args, **kwargs)

        return call

    def is_routed(name: str) -> bool:
        is_model_method = is_root and not name.startswith("_") and not hasattr(nnx.Module, name)
        return name == "__call__" or is_model_method

    methods = inspect.getmembers_static(cls, inspect.isfunction)
    overrides = {name: routed(method) for name, method in methods if is_routed(name)}
    if cls.sow is nnx.Module.sow:
        overrides["sow"] = _sow
    return type(cls)(cls.__name__, (cls,), overrides)


def _sow(
    self: nnx.Module,
    variable_type: type[nnx.Variable] | str,
    name: str,
    value: Tree,
    reduce_fn: Callable[[Tree, Tree], Tree] = lambda earlier, value: (*earlier, value),
    init_fn: Callable[[], Tree] = tuple,
) -> bool:
    """Keeps a sown value in a variable of its layer, which Flax's own `sow` is ceasing to do.

    `nnx.capture` is no substitute. It drops a value of a type that it was not told of, and it adds
    an entry to every `nnx.Dict`, which would change what a model computes.
    """
    if hasattr(self, "__captures__"):  # the user's own code is capturing
        return nnx.Module.sow(self, variable_type, name, value, reduce_fn, init_fn)
    if isinstance(variable_type, str):
        variable_type = nnx.variable_type_from_name(variable_type, allow_register=True)
    if hasattr(self, name):
        variable = getattr(self, name)
        variable.set_value(reduce_fn(variable.get_value(), value))
    else:
        setattr(self, name, variable_type(reduce_fn(init_fn(), value)))
    return True


class LayerCalls:
    """Wraps every layer's call during one forward pass.

    Layers compute in `dtype`, and the outermost call returns float32 to the task. In training,
    `dropout` supplies the dropout masks. A layer whose output is `known` is not computed.
    """

    def __init__(self, dtype: DTypeLike, dropout: Randomness | None, known: Arrays) -> None:
        self.activations: Arrays = OrderedDict()  # JAX would sort a plain dict's keys
        self.output: Tree = None  # what the first outermost call returned
        self._dtype, self._dropout, self._known = dtype, dropout, known
        self._trace, self._depth, self._calls = TraceState(), 0, Counter[str]()

    def __call__(
        self,
        path: str,
        layer: nnx.Module,
        method: functools.partial[Tree],
        /,
        *args: Tree,
        **kwargs: Tree,
    ) -> Tree:
        uncast_args = args
        output: Tree
        with jax.named_scope(path or "model"):
            if self._dtype != jnp.float32:  # one float32 operand would promote a whole product
                args, kwargs = cast((args, kwargs), self._dtype)
            self._depth += 1
            try:
                if path in self._known:
                    output = self._known[path]
                elif isinstance(layer, nnx.Dropout) and self._dropout:
                    output = self._dropout.dropout(method, *args, **kwargs)
                else:
                    output = as_whole_operator(layer, method, self._dtype)(*args, **kwargs)
            finally:
                self._depth -= 1
            output = cast(output, self._dtype if self._depth else jnp.float32)
            if isinstance(layer, nnx.RNNCellBase) and uncast_args:
                # A scan's carry must keep its type.
                carry = jax.tree.map(
                    lambda new, old: new.astype(old.dtype), output[0], uncast_args[0]
                )
                output = carry, *output[1:]
        # A value from inside `nnx.scan`, `nnx.remat` or `nnx.vmap` may not leave it.
        if self._trace.is_valid():
            self._record(path, output)
        return output

    def _record(self, path: str, output: Tree) -> None:
        is_arrays = all(isinstance(x, jax.Array) for x in jax.tree.leaves(output))
        if not self._depth and self.output is None and is_arrays:
            self.output = output
        if path and isinstance(output, jax.Array):
            self._calls[path] += 1
            count = self._calls[path]
            self.activations[f"{path}#{count}" if count > 1 else path] = output


def cast(tree: Tree, dtype: DTypeLike) -> Tree:
    """Casts a tree's floating-point arrays to `dtype`. NNX modules and variables stay unchanged."""

    def is_object(x: object) -> bool:
        return isinstance(x, nnx.Pytree | nnx.Variable)

    def is_float(x: Any) -> bool:
        return not is_object(x) and hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating)

    return jax.tree.map(lambda x: x.astype(dtype) if is_float(x) else x, tree, is_leaf=is_object)


class Call(NamedTuple):
    """One call of a layer."""

    path: str
    arguments: tuple[Tree, ...]
    output: Tree


def calls_during(model: Any, paths: Collection[str], inputs: Tree) -> list[Call]:
    """Calls a model that is intercepted already, and returns the calls of these layers."""
    calls = []

    def noted(path: str, around: Around, *given: Tree, **kwargs: Tree) -> Tree:
        _layer, _method, *args = given
        calls.append(Call(path, tuple(args), output := around(*given, **kwargs)))
        return output

    layer: Any
    for keys, layer in list(nnx.iter_modules(model)):
        if (path := dotted(keys)) in paths and callable(layer):
            layer._around = functools.partial(noted, path, layer._around)
    model(inputs)
    return calls
