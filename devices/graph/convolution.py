"""Rewriting every convolution, gradients included, into the plain form that all back ends have."""

import itertools
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ropeway.devices.graph.rules import Unsupported, ints, operator

Pair = tuple[int, ...]


def convolve(
    x: Array,
    kernel: Array,
    *,
    window_strides: Pair,
    padding: Sequence[Pair],
    lhs_dilation: Pair,
    rhs_dilation: Pair,
    dimension_numbers: lax.ConvDimensionNumbers,
    feature_group_count: int,
    batch_group_count: int,
    preferred_element_type: np.dtype | None,
    **_: object,
) -> Array:
    """Rewrites `conv_general_dilated`, over one or two axes, with the core `conv` operator."""
    if x.ndim not in (3, 4):
        raise Unsupported(f"over {x.ndim - 2} axes")
    dtype = preferred_element_type or x.dtype
    x = x.astype(dtype).transpose(dimension_numbers.lhs_spec)
    kernel = kernel.astype(dtype).transpose(dimension_numbers.rhs_spec)
    if is_1d := x.ndim == 3:
        x, kernel, padding = x[..., None], kernel[..., None], (*padding, (0, 0))
        window_strides, lhs_dilation, rhs_dilation = (
            (*p, 1) for p in (window_strides, lhs_dilation, rhs_dilation)
        )

    # Back ends pad by themselves only within the kernel's size, and never between entries.
    is_within_kernel = (
        n in range(size) for pair, size in zip(padding, kernel.shape[2:], strict=True) for n in pair
    )
    if not all(is_within_kernel) or max(lhs_dilation) > 1 or batch_group_count > 1:
        spatial = [(lo, hi, gap - 1) for (lo, hi), gap in zip(padding, lhs_dilation, strict=True)]
        x = lax.pad(x, np.zeros((), dtype), [(0, 0, 0), (0, 0, 0), *spatial])
        padding = ((0, 0), (0, 0))
    reach = (np.array(kernel.shape[2:]) - 1) * rhs_dilation + 1
    sides = tuple(((x.shape[2:] + np.sum(padding, axis=1) - reach) // window_strides + 1).tolist())

    if batch_group_count > 1:
        y = _grouped_kernel_gradient(
            x, kernel, batch_group_count, sides, window_strides, rhs_dilation
        )
    else:
        attrs = {
            "strides": ints(window_strides),
            "dilation": ints(rhs_dilation),
            "padding": tuple(map(ints, padding)),
        }
        y = _grouped(x, kernel, feature_group_count, sides, **attrs)
    return (y[..., 0] if is_1d else y).transpose(np.argsort(dimension_numbers.out_spec).tolist())


def _grouped(x: Array, kernel: Array, groups: int, sides: Pair, /, **attrs: object) -> Array:
    """Emits one `conv` for each group unless it is depthwise, the only grouping on Ascend."""
    if groups == 1 or groups == x.shape[1] == len(kernel):
        return operator(
            "conv", x, kernel, shape=(len(x), len(kernel), *sides), groups=groups, **attrs
        )
    pairs = zip(jnp.split(x, groups, axis=1), jnp.split(kernel, groups), strict=True)
    return jnp.concatenate([_grouped(*pair, 1, sides, **attrs) for pair in pairs], axis=1)


def _grouped_kernel_gradient(
    x: Array, cotangent: Array, groups: int, sides: Pair, strides: Pair, dilation: Pair
) -> Array:
    """Computes a grouped convolution's kernel gradient, with one product for each position.

    That is cheap, because the result has only as many positions as the kernel.
    """
    terms = math.prod(cotangent.shape[1:])
    reach = (np.array(cotangent.shape[2:]) - 1) * dilation + 1
    products = []
    for position in itertools.product(*map(range, sides)):
        start = np.multiply(position, strides)
        window = lax.slice(x, (0, 0, *start), (*x.shape[:2], *(start + reach)), (1, 1, *dilation))
        by_group = window.reshape(groups, -1, terms), cotangent.reshape(groups, -1, terms)
        products.append(jnp.einsum("gnt,got->ngo", *by_group).reshape(-1, len(cotangent), 1))
    return jnp.concatenate(products, axis=2).reshape(-1, len(cotangent), *sides)
