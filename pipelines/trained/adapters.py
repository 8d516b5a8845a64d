"""LoRA: low-rank adapters on any model's linear layers, and merging them into the kernels."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ropeway.errors import UserError
from ropeway.pipelines.training.state import Arrays
from ropeway.pipelines.training.trainable import matching_names

_DOWN, _UP = "adapter_down", "adapter_up"  # [inputs, rank] and [rank, outputs]


def is_adapter(name: str) -> bool:
    """Returns whether a parameter's path names one of an adapter's two matrices."""
    return name.rpartition(".")[2] in (_DOWN, _UP)


def add_adapters(
    model: nnx.Module, rank: int, scale: float, patterns: Sequence[str], key: jax.Array
) -> None:
    """Adds an adapter to each linear layer that matches a pattern.

    The up-projection starts at zero, so the model's outputs are unchanged at first.
    """
    linear: dict[str, Any] = {
        ".".join(map(str, (*path, "kernel"))): layer
        for path, layer in nnx.iter_modules(model)
        if _is_linear(layer)
    }
    if not linear:
        raise UserError("model.lora.rank needs linear layers, and the model has none. Unset it.")
    chosen = {
        x for pattern in patterns for x in matching_names(pattern, [*linear], "model.lora.layers")
    }
    layers = [layer for name, layer in linear.items() if name in chosen]
    shapes = list(map(_matrix_shape, layers))
    sizes = [math.prod(shape[:-1]) * rank for shape in shapes]
    # All layers share one random draw, as each draw takes a while to compile.
    noise = jnp.split(jax.random.uniform(key, [sum(sizes)], minval=-1), np.cumsum(sizes)[:-1])
    for layer, (*stack, inputs, outputs), values in zip(layers, shapes, noise, strict=True):
        setattr(layer, _DOWN, nnx.Param(values.reshape(*stack, inputs, rank) / math.sqrt(inputs)))
        setattr(layer, _UP, nnx.Param(jnp.zeros((*stack, rank, outputs))))
        object.__setattr__(layer, "__class__", _with_adapter(layer.__class__, scale))


def merged(arrays: Arrays, scale: float) -> Arrays:
    """Returns the arrays of the same model without adapters, by adding each to its kernel."""
    plain = {name: x for name, x in arrays.items() if not is_adapter(name)}
    for layer in (name.removesuffix(_DOWN) for name in arrays if name.endswith(_DOWN)):
        kernel, change = plain[f"{layer}kernel"], arrays[layer + _DOWN] @ arrays[layer + _UP]
        plain[f"{layer}kernel"] = kernel + np.float32(scale) * change.reshape(kernel.shape)
    return plain


def _is_linear(layer: Any) -> bool:
    """Returns whether a layer is a plain linear one, into which an adapter can be merged.

    A subclass with its own `__call__` may do anything to the product, so it does not count.
    """
    is_plain = type(layer).__call__ in (nnx.Linear.__call__, nnx.LinearGeneral.__call__)
    return is_plain and not getattr(layer, "batch_axis", None)


def _matrix_shape(layer: Any) -> tuple[int, ...]:
    """Returns a kernel's shape as [*stack, inputs, outputs]. `nnx.scan` stacks its layers."""
    sides = [np.atleast_1d(x) for x in (layer.in_features, layer.out_features)]
    return *layer.kernel.shape[: -sum(map(len, sides))], *(int(x.prod()) for x in sides)


@functools.cache
def _with_adapter(kind: Any, scale: float) -> type:
    """Returns a subclass of a linear layer's class, whose call adds the adapter's output."""

    def call(self: Any, x: jax.Array, *args: Any, **kwargs: Any) -> jax.Array:
        y = kind.__call__(self, x, *args, **kwargs)
        axes = sorted(axis % x.ndim for axis in getattr(self, "axis", (-1,)))
        down, up = getattr(self, _DOWN)[...], getattr(self, _UP)[...]
        down = down.reshape(*(x.shape[axis] for axis in axes), -1)
        narrow = jnp.tensordot(x, down, (axes, [*range(len(axes))]))  # [..., rank]
        return y + (scale * narrow @ up).reshape(y.shape).astype(y.dtype)

    return type(kind)(f"{kind.__name__}WithAdapter", (kind,), {"__call__": call})
