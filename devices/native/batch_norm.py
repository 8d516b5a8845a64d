"""Native batch norm on [..., channels], with its own gradient and a fused residual and ReLU."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ropeway.devices.native.library import kernel
from ropeway.devices.replicas import AXIS


class Options(NamedTuple):
    """The static settings of a batch norm."""

    epsilon: float
    replicas: int = 1  # how many replicas' rows the statistics cover
    is_training: bool = True  # whether the mean and the variance are those of x
    relu: bool = False


def statistics(x: Array, replicas: int) -> tuple[Array, Array]:
    """Returns each channel's mean and variance. `normalised` accounts for their gradients."""
    moments = kernel("batch_norm_moments", _two_vectors(x))(lax.stop_gradient(x))
    mean, square = lax.pmean(moments, AXIS) if replicas > 1 else moments
    return mean, jnp.maximum(square - mean * mean, 0)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def normalised(
    options: Options,
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    residual: Array | None = None,
) -> Array:
    """Returns the batch norm of x, plus any residual, followed by a ReLU if `options.relu`."""
    factor = scale * lax.rsqrt(variance + options.epsilon)
    apply = kernel("batch_norm_apply", jax.typeof(x))
    return apply(x, mean, factor, bias, _or_empty(residual), relu=options.relu)


def _forward(options: Options, *operands: Array) -> tuple[Array, tuple[Any, ...]]:
    x, scale, _, mean, variance, residual = operands
    y = normalised(options, *operands)
    residual_marker = None if residual is None else ()  # the gradient needs none of its values
    return y, (x, scale, mean, variance, y if options.relu else None, residual_marker)


def _backward(options: Options, saved: tuple[Array, ...], dy: Array) -> tuple[Array | None, ...]:
    x, scale, mean, variance, y, residual_marker = saved
    results = jax.typeof(_or_empty(y)), _two_vectors(x)
    before_relu, own = kernel("batch_norm_gradient_sums", results)(dy, _or_empty(y), x, mean)
    dy = before_relu if options.relu else dy
    inverse_std = lax.rsqrt(variance + options.epsilon)
    factor = scale * inverse_std
    if options.is_training:
        sums = lax.pmean(own, AXIS) if options.replicas > 1 else own
        shift, slope = sums / (x.size // len(mean))
        operands = dy, x, mean, shift, slope * inverse_std**2, factor
        dx = kernel("batch_norm_input_gradient", jax.typeof(x))(*operands)
        of_statistics = None, None
    else:
        dx = dy * factor
        of_statistics = -own[0] * factor, -own[1] * factor * inverse_std**2 / 2
    of_residual = None if residual_marker is None else dy
    return dx, own[1] * inverse_std, own[0], *of_statistics, of_residual


normalised.defvjp(_forward, _backward)


def _two_vectors(x: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((2, x.shape[-1]), np.float32)


def _or_empty(x: Array | None) -> Array:
    return jnp.zeros(0, np.float32) if x is None else x
