"""The wrapper around each layer's call, which names it, casts it and records its output."""

from collections import Counter, OrderedDict
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.tracers import TraceState

from ropeway.devices.graph.layers import as_whole_operator
from ropeway.devices.target import Tree
from ropeway.pipelines.training.randomness import Randomness
from ropeway.pipelines.training.state import Arrays


class LayerCalls:
    """Wraps every layer's call during one forward pass.

    Layers compute in `dtype`, and the outermost call returns float32 to the task. In training,
    `dropout` supplies the dropout masks. A layer whose output is `known` is not computed.
    """

    def __init__(self, dtype: Any, dropout: Randomness | None, known: Arrays) -> None:
        self.activations: Arrays = OrderedDict()  # JAX would sort a plain dict's keys
        self.output: Tree = None  # what the first outermost call returned
        self._dtype, self._dropout, self._known = dtype, dropout, known
        self._trace, self._depth, self._calls = TraceState(), 0, Counter[str]()

    def __call__(
        self, path: str, layer: Any, method: partial[Any], /, *args: Any, **kwargs: Any
    ) -> Any:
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

    def _record(self, path: str, output: Any) -> None:
        is_arrays = all(isinstance(x, jax.Array) for x in jax.tree.leaves(output))
        if not self._depth and self.output is None and is_arrays:
            self.output = output
        if path and isinstance(output, jax.Array):
            self._calls[path] += 1
            count = self._calls[path]
            self.activations[f"{path}#{count}" if count > 1 else path] = output


def cast(tree: Tree, dtype: Any) -> Tree:
    """Casts a tree's floating-point arrays to `dtype`. NNX modules and variables stay unchanged."""

    def is_object(x: Any) -> bool:
        return isinstance(x, nnx.Pytree | nnx.Variable)

    def is_float(x: Any) -> bool:
        return not is_object(x) and hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating)

    return jax.tree.map(lambda x: x.astype(dtype) if is_float(x) else x, tree, is_leaf=is_object)
