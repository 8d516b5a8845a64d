"""LoRA: low-rank adapters on any model's linear layers, and merging them into the kernels."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ropeway.conf.schema import LoraConfig
from ropeway.errors import UserError
from ropeway.pipelines.training.state import Arrays
from ropeway.pipelines.training.trainable import matching_names

_DOWN, _UP = "adapter_down", "adapter_up"  # [inputs, rank] and [rank, outputs]
_ROWS = "adapter_rows"  # [tokens, width]: what is added to some tokens' embeddings
Linear = nnx.Linear | nnx.LinearGeneral


def is_adapter(name: str) -> bool:
    """Returns whether a parameter's path names an array of an adapter."""
    return name.rpartition(".")[2] in (_DOWN, _UP, _ROWS)


def adapt(model: nnx.Module, lora: LoraConfig, key: jax.Array) -> None:
    """Adds the adapters, which change no output at first, and gives the base its type."""
    assert lora.rank
    if lora.base_dtype not in (None, "float32"):
        for _, param in nnx.to_flat_state(nnx.state(model, nnx.Param)):
            if param.ndim > 1:
                param.set_value(param[...].astype(lora.base_dtype))
        for _, layer in nnx.iter_modules(model):
            if isinstance(layer, nnx.Embed):  # or it would widen all its rows to look up a few
                layer.dtype = None
    _add_adapters(model, lora.rank, lora.scale, lora.layers, key)
    if lora.tokens:
        _add_rows(model, lora.tokens)


def matrices(arrays: Arrays) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Returns each adapter's down-projection and up-projection, by its layer."""
    layers = (name.removesuffix(_DOWN) for name in arrays if name.endswith(_DOWN))
    return {layer[:-1]: (arrays[layer + _DOWN], arrays[layer + _UP]) for layer in layers}


def token_rows(arrays: Arrays, tokens: Sequence[int]) -> Arrays:
    """Returns the trained tokens' embeddings [tokens, width], by their layer."""
    found = {}
    for name, added in arrays.items():
        layer, _, leaf = name.rpartition(".")
        if leaf == _ROWS:
            is_head = f"{layer}.kernel" in arrays
            table = arrays[f"{layer}.kernel"].T if is_head else arrays[f"{layer}.embedding"]
            found[layer] = table[[*tokens]].astype(np.float32) + added
    return found


def merged(arrays: Arrays, lora: LoraConfig, names: Iterable[str]) -> Iterator[np.ndarray]:
    """Yields the named arrays of the same model without adapters, one at a time."""
    pairs, rows = matrices(arrays), token_rows(arrays, lora.tokens or ())
    for name in names:
        x, (layer, _, leaf) = arrays[name], name.rpartition(".")
        if layer in pairs and leaf == "kernel":
            x = x + np.float32(lora.scale) * np.matmul(*pairs[layer]).reshape(x.shape)
        if layer in rows and leaf in ("kernel", "embedding"):
            x = x.astype(np.float32)
            (x.T if leaf == "kernel" else x)[[*(lora.tokens or ())]] = rows[layer]
        yield x


def _add_adapters(
    model: nnx.Module, rank: int, scale: float, patterns: Sequence[str], key: jax.Array
) -> None:
    """Adds an adapter to each linear layer that matches a pattern."""
    linear = {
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
        object.__setattr__(layer, "__class__", _with_adapter(type(layer), scale))


def _add_rows(model: nnx.Module, tokens: tuple[int, ...]) -> None:
    """Lets some tokens' embeddings train, and their rows in a head that has no adapter."""
    embed, head = getattr(model, "embed", None), getattr(model, "head", None)
    if not isinstance(embed, nnx.Embed) or max(tokens) >= embed.num_embeddings:
        raise UserError("model.lora.tokens needs a layer `embed` that has those ids. Unset it.")
    layers: list[nnx.Module] = [embed, head] if _is_linear(head) else [embed]
    for layer in layers:
        setattr(layer, _ROWS, nnx.Param(jnp.zeros((len(tokens), embed.features))))
        object.__setattr__(layer, "__class__", _with_rows(type(layer), tokens))


def _is_linear(layer: object) -> TypeGuard[Linear]:
    """Returns whether a layer is a plain linear one, into which an adapter can be merged.

    A subclass with its own `__call__` may do anything to the product, so it does not count.
    """
    is_plain = type(layer).__call__ in (nnx.Linear.__call__, nnx.LinearGeneral.__call__)
    return is_plain and not (isinstance(layer, nnx.LinearGeneral) and layer.batch_axis)


def _matrix_shape(layer: Linear) -> tuple[int, ...]:
    """Returns a kernel's shape as [*stack, inputs, outputs]. `nnx.scan` stacks its layers."""
    sides = [np.atleast_1d(x) for x in (layer.in_features, layer.out_features)]
    return *layer.kernel.shape[: -sum(map(len, sides))], *(int(x.prod()) for x in sides)


@functools.cache
def _with_adapter(kind: Any, scale: float) -> type:
    """Returns a subclass of a linear layer's class, whose call adds the adapter's output."""

    def call(self: Linear, x: jax.Array, *args: object, **kwargs: object) -> jax.Array:
        y = kind.__call__(self, x, *args, **kwargs)
        contracted = self.axis if isinstance(self, nnx.LinearGeneral) else (-1,)
        axes = sorted(axis % x.ndim for axis in contracted)
        down, up = getattr(self, _DOWN)[...], getattr(self, _UP)[...]
        down = down.reshape(*(x.shape[axis] for axis in axes), -1)
        narrow = jnp.tensordot(x, down, (axes, [*range(len(axes))]))  # [..., rank]
        return y + (scale * narrow @ up).reshape(y.shape).astype(y.dtype)

    return type(kind)(f"{kind.__name__}WithAdapter", (kind,), {"__call__": call})


@functools.cache
def _with_rows(kind: Any, tokens: tuple[int, ...]) -> type:
    """Returns a subclass of an embedding's or a head's class, which adds to those tokens' rows."""

    def choice(ids: jax.Array, rows: jax.Array) -> jax.Array:
        """[...] -> [..., tokens]"""
        return (ids[..., None] == np.array(tokens, np.int32)).astype(rows.dtype)

    def embed(self: nnx.Embed, ids: jax.Array) -> jax.Array:
        rows = getattr(self, _ROWS)[...]
        return kind.__call__(self, ids) + choice(ids, rows) @ rows

    def with_logits(method: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
        def call(self: nnx.Module, x: jax.Array) -> jax.Array:
            logits, rows = method(self, x), getattr(self, _ROWS)[...]
            return logits + x @ rows.T @ choice(jnp.arange(logits.shape[-1]), rows).T

        return call

    methods = {"__call__": with_logits(kind.__call__)}
    if issubclass(kind, nnx.Embed):
        methods = {"__call__": embed, "attend": with_logits(kind.attend)}
    return type(kind)(f"{kind.__name__}WithRows", (kind,), methods)
