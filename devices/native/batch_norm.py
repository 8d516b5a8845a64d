"""Native batch norm on [..., channels], with its own gradient and a fused residual and clamp."""

import functools
import math
from typing import NamedTuple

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
    floor: float = -math.inf  # of the result: 0 for a ReLU
    ceiling: float = math.inf  # 6 for a ReLU6

    @property
    def clamp(self) -> dict[str, np.float32]:
        return {"floor": np.float32(self.floor), "ceiling": np.float32(self.ceiling)}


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
    """Returns the batch norm of x, plus any residual, and clamped as the options say."""
    vectors = jnp.stack([mean, scale * lax.rsqrt(variance + options.epsilon), bias])
    apply = kernel("batch_norm_apply", jax.typeof(x))
    return apply(x, vectors, _or_empty(residual), **options.clamp)


def _forward(options: Options, *operands: Array) -> tuple[Array, tuple[Array | None, ...]]:
    y = normalised(options, *operands)
    # Without a residual, x alone tells which values were clamped.
    return y, (*operands[:5], None if operands[5] is None else y)


def _backward(options: Options, saved: tuple[Array, ...], dy: Array) -> tuple[Array | None, ...]:
    x, scale, bias, mean, variance, y = saved
    inverse_std = lax.rsqrt(variance + options.epsilon)
    vectors = jnp.stack([mean, factor := scale * inverse_std, bias])
    sum_up = kernel("batch_norm_gradient_sums", (jax.typeof(_or_empty(y)), _two_vectors(x)))
    of_residual, own = sum_up(dy, _or_empty(y), x, vectors, **options.clamp)
    if y is not None:
        dy, options = of_residual, options._replace(floor=-math.inf, ceiling=math.inf)
    of_statistics: tuple[Array | None, ...] = None, None
    if options.is_training:
        sums = lax.pmean(own, AXIS) if options.replicas > 1 else own
        shift, slope = sums / (x.size // len(mean))
    else:
        shift = slope = jnp.zeros_like(mean)
        of_statistics = -own[0] * factor, -own[1] * factor * inverse_std**2 / 2
    vectors = jnp.stack([*vectors, shift, slope * inverse_std**2])
    dx = kernel("batch_norm_input_gradient", jax.typeof(x))(dy, x, vectors, **options.clamp)
    return dx, own[1] * inverse_std, own[0], *of_statistics, None if y is None else of_residual


normalised.defvjp(_forward, _backward)


def _two_vectors(x: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((2, x.shape[-1]), np.float32)


def _or_empty(x: Array | None) -> Array:
    return jnp.zeros(0, np.float32) if x is None else x
