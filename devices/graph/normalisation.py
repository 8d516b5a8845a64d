"""Batch, layer and RMS norm as whole operators, each defined by its decomposition.

On one replica, batch norm is one operator and its gradient is another. Over several replicas, each
of them is two operators with an all-reduce in between. Batch norm's images may have half precision.
Its vectors are float32, and it computes in float32.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from ropeway.devices.graph.rules import whole
from ropeway.devices.replicas import AXIS

_ALL_BUT_CHANNELS = 0, 2, 3


def _by_channel(x: Array) -> Array:
    return x.reshape(1, -1, 1, 1)


@whole
def batch_moments(x: Array) -> tuple[Array, Array]:
    """Returns each channel's mean and variance."""
    x = x.astype(jnp.float32)
    mean = x.mean(_ALL_BUT_CHANNELS)
    centred = x - _by_channel(mean)
    return mean, (centred * centred).mean(_ALL_BUT_CHANNELS)


@whole
def batch_norm_apply(
    x: Array, scale: Array, bias: Array, mean: Array, variance: Array, *, epsilon: float
) -> Array:
    """Computes batch norm with the given statistics."""
    factor = scale * lax.rsqrt(variance + epsilon)
    return ((x - _by_channel(mean)) * _by_channel(factor) + _by_channel(bias)).astype(x.dtype)


@whole
def batch_norm(x: Array, scale: Array, bias: Array, *, epsilon: float) -> tuple[Array, ...]:
    """Computes batch norm with the statistics of x, and also returns those."""
    statistics = batch_moments(x)
    return batch_norm_apply(x, scale, bias, *statistics, epsilon=epsilon), *statistics


@whole
def sync_batch_norm(
    x: Array, scale: Array, bias: Array, *, epsilon: float, replicas: int
) -> tuple[Array, ...]:
    """Computes batch norm with the statistics of all replicas. It is always decomposed."""
    mean, variance = batch_moments(x)
    sums = lax.psum(jnp.concatenate([mean, variance + mean * mean]), AXIS)
    mean, square = jnp.split(sums / replicas, 2)
    variance = jnp.maximum(square - mean * mean, 0)
    return batch_norm_apply(x, scale, bias, mean, variance, epsilon=epsilon), mean, variance


@whole
def batch_norm_sums(
    dy: Array, x: Array, _scale: Array, mean: Array, _inverse_std: Array
) -> tuple[Array, Array]:
    """Returns the two sums through which each value's gradient depends on the rest of the batch."""
    dy = dy.astype(jnp.float32)
    return dy.sum(_ALL_BUT_CHANNELS), (dy * (x - _by_channel(mean))).sum(_ALL_BUT_CHANNELS)


@whole
def batch_norm_input_grad(
    dy: Array, x: Array, scale: Array, mean: Array, inverse_std: Array, *sums: Array, count: int
) -> Array:
    """Returns the gradient of batch norm's input, from the sums over the whole batch."""
    shift, slope = sums[0] / count, sums[1] * inverse_std * inverse_std / count
    centred = dy - _by_channel(shift) - (x - _by_channel(mean)) * _by_channel(slope)
    return (centred * _by_channel(scale * inverse_std)).astype(x.dtype)


@whole
def batch_norm_grad(
    dy: Array, x: Array, scale: Array, mean: Array, variance: Array, *, epsilon: float
) -> tuple[Array, ...]:
    """Returns the gradients of batch norm's input, scale and bias."""
    return sync_batch_norm_grad(dy, x, scale, mean, variance, epsilon, replicas=1)


def sync_batch_norm_grad(
    dy: Array, x: Array, scale: Array, mean: Array, variance: Array, epsilon: float, replicas: int
) -> tuple[Array, ...]:
    """Returns those gradients where the statistics are of all replicas. It is no operator."""
    inverse_std = lax.rsqrt(variance + epsilon)
    operands = dy, x, scale, mean, inverse_std
    sums = own = batch_norm_sums(*operands)
    if replicas > 1:
        sums = jnp.split(lax.psum(jnp.concatenate(own), AXIS), 2)
    dx = batch_norm_input_grad(*operands, *sums, count=replicas * x.size // len(scale))
    return dx, own[1] * inverse_std, own[0]


@whole
def layer_norm(x: Array, scale: Array, bias: Array, *, epsilon: float) -> Array:
    """Computes layer norm over the last axis."""
    return _standardised(x, epsilon) * scale + bias


@whole
def layer_norm_grad(
    dy: Array, x: Array, scale: Array, bias: Array, *, epsilon: float
) -> tuple[Array, ...]:
    """Returns the gradients of layer norm's input, scale and bias."""
    return jax.vjp(lambda x, a, b: _standardised(x, epsilon) * a + b, x, scale, bias)[1](dy)


def _standardised(x: Array, epsilon: float) -> Array:
    centred = x - x.mean(-1, keepdims=True)
    return centred * lax.rsqrt((centred * centred).mean(-1, keepdims=True) + epsilon)


@whole
def rms_norm(x: Array, scale: Array, *, epsilon: float) -> Array:
    """Computes RMS norm over the last axis."""
    return x * _inverse_rms(x, epsilon) * scale


@whole
def rms_norm_grad(dy: Array, x: Array, scale: Array, *, epsilon: float) -> tuple[Array, Array]:
    """Returns the gradients of RMS norm's input and scale."""
    inverse = _inverse_rms(x, epsilon)
    normalised, scaled = x * inverse, dy * scale
    dx = (scaled - normalised * (scaled * normalised).mean(-1, keepdims=True)) * inverse
    return dx, (dy * normalised).sum(tuple(range(x.ndim - 1)))


def _inverse_rms(x: Array, epsilon: float) -> Array:
    return lax.rsqrt((x * x).mean(-1, keepdims=True) + epsilon)
