"""The products and the norms, where their weights are not those of one of Flax's layers."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ropeway.models.pytorch.layout import Tensor, channels_first, channels_last
from ropeway.models.pytorch.operators.table import Table, in_order, table


def _linear(x: Array, weight: Array, bias: Array | None) -> Array:
    return x @ weight.T if bias is None else x @ weight.T + bias


def _normalised(x: Array, axes: Sequence[int], epsilon: float, *, centres: bool = True) -> Array:
    precise = x.astype(jnp.float32)
    precise -= precise.mean(axes, keepdims=True) if centres else 0
    squares = (precise * precise).mean(axes, keepdims=True)
    return (precise * lax.rsqrt(squares + epsilon)).astype(x.dtype)


def _affine(x: Array, scale: Array | None, bias: Array | None = None) -> Array:
    x = x if scale is None else x * scale
    return x if bias is None else x + bias


def _layer_norm(
    x: Array, shape: Sequence[int], scale: Array | None, bias: Array | None, epsilon: float, _: bool
) -> Array:
    return _affine(_normalised(x, range(-len(shape), 0), epsilon), scale, bias)


def _rms_norm(x: Array, shape: Sequence[int], scale: Array | None, epsilon: float | None) -> Array:
    epsilon = float(np.finfo(np.float32).eps) if epsilon is None else epsilon
    return _affine(_normalised(x, range(-len(shape), 0), epsilon, centres=False), scale)


def _group_norm(
    x: Tensor, groups: int, scale: Array | None, bias: Array | None, epsilon: float, _: bool
) -> Tensor:
    x = channels_last(x)
    y = _normalised(x.reshape(len(x), -1, groups, x.shape[-1] // groups), (1, 3), epsilon)
    return channels_first(_affine(y.reshape(x.shape), scale, bias))


def _batch_norm(
    x: Tensor, scale: Array | None, bias: Array | None, _: bool, __: float, epsilon: float
) -> tuple[Tensor]:
    """Computes a batch norm that keeps no statistics, as instance norm does too."""
    x = channels_last(x)
    return (channels_first(_affine(_normalised(x, range(x.ndim - 1), epsilon), scale, bias)),)


def _fixed_batch_norm(
    x: Tensor,
    scale: Array | None,
    bias: Array | None,
    mean: Array,
    variance: Array,
    _: float,
    epsilon: float,
) -> tuple[Tensor]:
    y = (channels_last(x) - mean) * lax.rsqrt(variance + epsilon)
    return (channels_first(_affine(y, scale, bias)),)


_IN_ORDER: Table = {
    "linear": _linear,
    "matmul mm bmm": jnp.matmul,
    "addmm": lambda bias, x, y, beta=1, alpha=1: beta * bias + alpha * (x @ y),
    "einsum": lambda equation, operands, path=None: jnp.einsum(equation, *operands),
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
}
_IN_EITHER_LAYOUT: Table = {
    "group_norm": _group_norm,
    "_native_batch_norm_legit.no_stats": _batch_norm,
    "_native_batch_norm_legit_no_training": _fixed_batch_norm,
}
TABLE = table(_IN_ORDER, in_order) | table(_IN_EITHER_LAYOUT)
