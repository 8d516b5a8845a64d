"""Flax's normalisation layers as whole operators.

In a jaxpr they are dozens of small equations, so they are recognised where they are called.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.typing import DTypeLike

from ropeway.devices.graph import normalisation
from ropeway.devices.graph.rules import whole_layers
from ropeway.devices.replicas import AXIS

Norm = nnx.BatchNorm | nnx.LayerNorm | nnx.RMSNorm


def as_whole_operator(
    layer: Any, method: functools.partial[Any], dtype: DTypeLike
) -> Callable[..., Any]:
    """Returns a layer's bound method, made to emit a whole operator if `whole_layers` names it.

    `dtype` is the type of the activations between layers.
    """
    calls = {getattr(nnx, name).__call__: _CALLS[name] for name in whole_layers.value}
    whole_form = calls.get(method.func)
    if whole_form is None:
        return method

    def call(x: Array, *args: object, **kwargs: object) -> Array:
        is_plain = kwargs.get("mask") is None and layer.axis_index_groups is None
        is_eligible = is_plain and _is_usual(layer, x)
        y = whole_form(layer, dtype, x, *args, **kwargs) if is_eligible else None
        return method(x, *args, **kwargs) if y is None else y

    return call


def _is_usual(layer: Norm, x: Array) -> bool:
    """Returns whether x is a non-empty batch, and no type in the layer is wider than float32."""
    dtypes = (
        jnp.dtype(each) for each in (x.dtype, layer.dtype, layer.param_dtype) if each is not None
    )
    return x.ndim > 1 and x.size > 0 and all(each.itemsize <= 4 for each in dtypes)


def _batch_norm(
    layer: nnx.BatchNorm,
    dtype: DTypeLike,
    x: Array,
    use_running_average: bool | None = None,
    *,
    mask: None = None,
) -> Array | None:
    if not isinstance(layer.axis, int) or layer.axis_name not in (None, AXIS):
        return None
    if not layer.use_fast_variance:  # vendors' kernels and the all-reduce may use the fast form
        return None
    if x.shape[layer.axis] != layer.num_features:  # let Flax report the error
        return None
    channels_first = jnp.moveaxis(x, layer.axis, 1)
    shape = channels_first.shape
    images = channels_first if x.ndim == 4 else channels_first.reshape(*shape[:2], -1, 1)
    (precise, scale, bias), _ = _operands(layer, images, shape[1])
    images = images if x.dtype == dtype and layer.dtype is None else precise
    running = layer.mean[...], layer.var[...]
    if use_running_average is None:
        use_running_average = layer.use_running_average
    if use_running_average:
        y = normalisation.batch_norm_apply(images, scale, bias, *running, epsilon=layer.epsilon)
    else:
        normalise = normalisation.batch_norm
        if layer.axis_name:
            replicas = lax.axis_size(AXIS)
            normalise = functools.partial(normalisation.sync_batch_norm, replicas=replicas)
        y, *statistics = normalise(images, scale, bias, epsilon=layer.epsilon)
        layer.mean[...], layer.var[...] = (
            layer.momentum * old + (1 - layer.momentum) * lax.stop_gradient(new)
            for old, new in zip(running, statistics, strict=True)
        )
    return jnp.moveaxis(y.reshape(shape), 1, layer.axis).astype(layer.dtype or jnp.float32)


def _layer_norm(
    layer: nnx.LayerNorm, _dtype: DTypeLike, x: Array, *, mask: None = None
) -> Array | None:
    if not _is_over_the_last_axis(layer, x):
        return None
    operands, dtype = _operands(layer, x, x.shape[-1])
    return normalisation.layer_norm(*operands, epsilon=layer.epsilon).astype(dtype)


def _rms_norm(layer: nnx.RMSNorm, _dtype: DTypeLike, x: Array, mask: None = None) -> Array | None:
    if mask is not None or not _is_over_the_last_axis(layer, x):
        return None
    (x, scale, _), dtype = _operands(layer, x, x.shape[-1])
    return normalisation.rms_norm(x, scale, epsilon=layer.epsilon).astype(dtype)


def _is_over_the_last_axis(layer: nnx.LayerNorm | nnx.RMSNorm, x: Array) -> bool:
    last = -1, (-1,), x.ndim - 1
    return layer.reduction_axes in last and layer.feature_axes in last and not layer.axis_name


def _operands(layer: Norm, x: Array, features: int) -> tuple[list[Array], DTypeLike]:
    """Returns the input, scale and bias in float32, as Flax normalises, and their common type."""
    own = layer.scale, getattr(layer, "bias", None)
    scale, bias = (None if each is None else each[...] for each in own)
    x, scale, bias = layer.promote_dtype((x, scale, bias), dtype=layer.dtype)
    scale = jnp.ones(features) if scale is None else scale
    bias = jnp.zeros(features) if bias is None else bias
    return jax.tree.map(lambda each: each.astype(jnp.float32), [x, scale, bias]), x.dtype


_CALLS: dict[str, Callable[..., Array | None]] = {
    "BatchNorm": _batch_norm,
    "LayerNorm": _layer_norm,
    "RMSNorm": _rms_norm,
}
