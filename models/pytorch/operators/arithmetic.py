"""The operators that work on each entry of a tensor alone."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from ropeway.models.pytorch.operators.table import elementwise, table

_AS_IN_NUMPY = """
exp expm1 log log1p log2 log10 sqrt reciprocal sin cos tan sinh cosh tanh asin acos atan atan2
floor ceil round trunc sign isnan isinf maximum minimum
logical_and logical_or logical_xor logical_not
"""
_AS_IN_PYTHON = "eq ne lt le gt ge mul"


def _clamp(x: Array, low: ArrayLike | None = None, high: ArrayLike | None = None) -> Array:
    # At a bound, jnp.clip would pass half of the gradient, and PyTorch passes all of it.
    x = x if low is None else jnp.where(x < low, low, x)
    return x if high is None else jnp.where(x > high, high, x)


def _divide(x: Any, y: Any, rounding_mode: str | None = None) -> Array:
    if rounding_mode == "floor":
        return jnp.floor_divide(x, y)
    return jnp.trunc(x / y).astype(jnp.result_type(x, y)) if rounding_mode else x / y


def power(x: Any, exponent: Any) -> Array:
    """Raises to a power. A whole exponent gives a plain product."""
    is_whole = isinstance(exponent, float) and exponent.is_integer() and x.dtype.kind not in "biu"
    return x ** (int(exponent) if is_whole else exponent)


def _elu(x: Array, alpha: float, scale: float, input_scale: float) -> Array:
    return scale * jnp.where(x > 0, x, alpha * jnp.expm1(input_scale * jnp.where(x > 0, 0, x)))


TABLE = table(
    {name: getattr(jnp, name) for name in _AS_IN_NUMPY.split()}
    | {f"{name}.Tensor {name}.Scalar": getattr(operator, name) for name in _AS_IN_PYTHON.split()}
    | {
        "clone alias lift_fresh_copy": lambda x: x,
        "stop_gradient": lax.stop_gradient,
        "_to_copy": lambda x, dtype=None: jnp.asarray(x, dtype),
        "copy": lambda x, y, _: jnp.broadcast_to(y, x.shape).astype(x.dtype),
        "full_like": lambda x, value, dtype=None: jnp.full_like(x, value, dtype),
        "empty_like": jnp.zeros_like,
        "neg": operator.neg,
        "abs": lambda x: x * jnp.sign(x),  # whose gradient at 0 is 0, as in PyTorch
        "rsqrt": lambda x: lax.rsqrt(x * 1.0 if x.dtype.kind in "biu" else x),
        "erf": lax.erf,
        "add.Tensor add.Scalar": lambda x, y, alpha=1: x + (y if alpha == 1 else alpha * y),
        "sub.Tensor sub.Scalar": lambda x, y, alpha=1: x - (y if alpha == 1 else alpha * y),
        "div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode": _divide,
        "remainder.Tensor remainder.Scalar": jnp.remainder,
        "fmod.Tensor fmod.Scalar": jnp.fmod,
        "pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar": power,
        "bitwise_not": operator.invert,
        "bitwise_and.Tensor bitwise_and.Scalar": operator.and_,
        "bitwise_or.Tensor bitwise_or.Scalar": operator.or_,
        "bitwise_xor.Tensor bitwise_xor.Scalar": operator.xor,
        "where.self": jnp.where,
        "clamp clamp.Tensor": _clamp,
        "hardtanh": lambda x, *ends: jax.nn.relu6(x) if ends == (0, 6) else _clamp(x, *ends),
        "relu": jax.nn.relu,
        "relu6": jax.nn.relu6,
        "leaky_relu": lambda x, slope: jnp.where(x > 0, x, slope * x),
        "elu": _elu,
        "gelu": lambda x, approximate="none": jax.nn.gelu(x, approximate == "tanh"),
        "sigmoid": jax.nn.sigmoid,
        "silu": jax.nn.silu,
        "softplus": lambda x, beta, _: jax.nn.softplus(beta * x) / beta,
        "hardsigmoid": jax.nn.hard_sigmoid,
        "hardswish": jax.nn.hard_swish,
    },
    elementwise,
)
