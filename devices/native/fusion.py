"""Faster forms of the layers that XLA computes slowly on a CPU.

A narrow convolution and the 2×2 max-pooling after it become one matrix product. A depthwise
convolution becomes a sum of shifted inputs, and a dense layer on sequences becomes a product of two
matrices. The rewrite works on the traced forward pass, so it applies to any model and leaves the
parameters as they are.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

from ropeway.devices.graph.attention import causality_of
from ropeway.devices.graph.rules import DECOMPOSITIONS
from ropeway.devices.jaxprs import (
    Atom,
    Producers,
    as_call,
    aval_of,
    is_call_of,
    producer_of,
    rewritten,
    shape_of,
)
from ropeway.devices.target import Tree

_MOST_CHANNELS = 8  # input channels. With more, XLA's convolution is just as fast
# A tile's columns × channels: enough for an efficient product, and few enough to waste little.
_TILE_OUTPUTS = 48
_MOST_TAPS = 49  # entries of a depthwise kernel. Each one adds to the compile time
_LONG_ATTENTION = 256  # positions, from which the scores are a large part of a layer's memory
_WINDOW = (1, 2, 2, 1)
NHWC_HWIO = lax.ConvDimensionNumbers((0, 3, 1, 2), (3, 2, 0, 1), (0, 3, 1, 2))


def fused(forward: Callable[[], Tree]) -> Tree:
    """Computes `forward()` with its slow layers rewritten. Only the rounding differs."""

    def replacement(equation: core.JaxprEqn, producers: Producers) -> core.JaxprEqn | None:
        return fused_pool(equation, producers, conv_pool) or faster_layer(equation)

    return rewritten(forward, replacement)


def faster_layer(equation: core.JaxprEqn) -> core.JaxprEqn | None:
    """Returns the better form of a depthwise convolution, a dense layer or attention, if any."""
    return _shifted_depthwise(equation) or _flat_dense(equation) or _lean_attention(equation)


def _lean_attention(call: core.JaxprEqn) -> core.JaxprEqn | None:
    """Makes the gradient of a long attention compute the scores again, as a card's kernels do."""
    if (causal := causality_of(call)) is None or shape_of(call.invars[0])[1] < _LONG_ATTENTION:
        return None
    plain = functools.partial(DECOMPOSITIONS["attention"], causal=causal)
    return as_call(jax.checkpoint(plain), call.invars, call)


def _flat_dense(product: core.JaxprEqn) -> core.JaxprEqn | None:
    if product.primitive is not lax.dot_general_p:
        return None
    shape, kernel_shape = map(shape_of, product.invars)
    (_, kernel_axes), _ = product.params["dimension_numbers"]
    is_dense = product.params["dimension_numbers"] == (((len(shape) - 1,), kernel_axes), ((), ()))
    if not (is_dense and len(shape) > 2 and len(kernel_shape) == 2):
        return None

    def dense(x: Array, kernel: Array) -> Array:
        params = product.params | {"dimension_numbers": (((1,), kernel_axes), ((), ()))}
        y = lax.dot_general_p.bind(x.reshape(math.prod(shape[:-1]), -1), kernel, **params)
        return y.reshape(shape_of(product.outvars[0]))

    return as_call(dense, product.invars, product)


def fused_pool(
    pool: core.JaxprEqn, producers: Producers, both: Callable[..., Array]
) -> core.JaxprEqn | None:
    """Returns a call of `both` for this max-pooling and a narrow convolution before it.

    It returns None for any other pattern. A bias and a ReLU may stand between the two layers, as
    both commute with the maximum.
    """
    if not _is_plain_pool(pool):
        return None
    biases: Sequence[Atom] = ()
    source = producer_of(pool.invars[0], producers)
    # The gradient of JAX's own ReLU is 0 at 0, so it does not matter which zero wins a tie.
    has_relu = source is not None and is_call_of(jax.nn.relu, source)
    if source and has_relu:
        source = producer_of(source.invars[0], producers)
    if source and source.primitive is lax.add_p and shape_of(source.invars[1])[:3] == (1, 1, 1):
        biases = source.invars[1:]
        source = producer_of(source.invars[0], producers)
    if not (source and _is_narrow_convolution(source)):
        return None
    padding = source.params["padding"]

    def layers(x: Array, kernel: Array, *bias: Array) -> Array:
        y = sum(bias, both(x, kernel, padding))
        return jax.nn.relu(y) if has_relu else y

    call = as_call(layers, [*source.invars, *biases], pool)
    return call.replace(source_info=source.source_info)


def _shifted_depthwise(conv: core.JaxprEqn) -> core.JaxprEqn | None:
    if not _is_plain_convolution(conv):
        return None
    params, (*window, _, outputs) = conv.params, shape_of(conv.invars[1])
    groups, inputs = params["feature_group_count"], shape_of(conv.invars[0])[3]
    is_depthwise = groups > 1 and groups == inputs == outputs
    if not is_depthwise or math.prod(window) > _MOST_TAPS:
        return None

    def depthwise(x: Array, kernel: Array) -> Array:
        # A convolution also sums in float32, forwards and backwards.
        shifted = _shifts(
            x.astype(jnp.float32), window, params["window_strides"], params["padding"]
        )
        taps = kernel.reshape(-1, outputs).astype(jnp.float32)
        return functools.reduce(jnp.add, map(jnp.multiply, shifted, taps)).astype(x.dtype)

    return as_call(depthwise, conv.invars, conv)


def _is_plain_pool(equation: core.JaxprEqn) -> bool:
    params = equation.params
    return (
        equation.primitive is lax.reduce_window_max_p
        and params["window_dimensions"] == params["window_strides"] == _WINDOW
        and {*params["base_dilation"], *params["window_dilation"]} == {1}
        and not any(map(any, params["padding"]))
    )


def _is_plain_convolution(equation: core.JaxprEqn) -> bool:
    params = equation.params
    return (
        equation.primitive is lax.conv_general_dilated_p
        and params["dimension_numbers"] == NHWC_HWIO
        and {params["batch_group_count"], *params["lhs_dilation"], *params["rhs_dilation"]} == {1}
        and params["preferred_element_type"] in (None, aval_of(equation.invars[0]).dtype)
    )


def _is_narrow_convolution(equation: core.JaxprEqn) -> bool:
    return (
        _is_plain_convolution(equation)
        and {equation.params["feature_group_count"], *equation.params["window_strides"]} == {1}
        and shape_of(equation.invars[0])[3] <= _MOST_CHANNELS
        and min(shape_of(equation.outvars[0])[1:3]) > 1
    )


def _shifts(
    x: Array, window: Sequence[int], strides: Sequence[int], padding: Sequence[tuple[int, int]]
) -> list[Array]:
    """Returns the slice of x that each position in the window reads, in row-major order."""
    edges = [(0, 0, 0), *((*pair, 0) for pair in padding), (0, 0, 0)]
    x = lax.pad(x, jnp.zeros((), x.dtype), edges)
    batch, rows, columns, channels = x.shape
    return [
        lax.slice(
            x,
            (0, row, column, 0),
            (batch, rows - window[0] + 1 + row, columns - window[1] + 1 + column, channels),
            (1, *strides, 1),
        )
        for row, column in itertools.product(*map(range, window))
    ]


def conv_pool(x: Array, kernel: Array, padding: Sequence[tuple[int, int]]) -> Array:
    """Computes a convolution and the 2×2 max-pooling after it as one matrix product.

    The convolution's result is cut into tiles of two rows. Each tile is one patch of x times a
    banded matrix.
    """
    batch, (kernel_rows, kernel_columns, channels, outputs) = len(x), kernel.shape
    rows, columns = (
        (x.shape[1 + axis] + sum(padding[axis]) - kernel.shape[axis] + 1) // 2 for axis in (0, 1)
    )
    tile = 2 * min(columns, math.ceil(_TILE_OUTPUTS / outputs / 2))
    tiles, row_pairs = math.ceil(2 * columns / tile), kernel_rows // 2 + 1
    span = tile + kernel_columns - 1

    # Pad or crop x to whole pairs of rows and whole tiles.
    sides = 2 * (rows + row_pairs - 1), (tiles - 1) * tile + span
    edges = [
        (before, side - before - size, 0)
        for (before, _), side, size in zip(padding, sides, x.shape[1:3], strict=True)
    ]
    x = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *edges, (0, 0, 0)])
    x = x.reshape(batch, -1, 2, sides[1] * channels)
    starts = range(0, tiles * tile * channels, tile * channels)
    strips = jnp.stack([x[..., start : start + span * channels] for start in starts], axis=2)
    strips = strips.reshape(batch, -1, tiles, 2 * span * channels)
    patches = jnp.concatenate([strips[:, n : n + rows] for n in range(row_pairs)], axis=3)

    def band(inputs: int, results: int, taps: int) -> Array:
        """Returns [input, result, tap], which is 1 where that result's tap reads that input."""
        places = jnp.arange(results)[:, None] + jnp.arange(taps)
        return (jnp.arange(inputs)[:, None, None] == places).astype(x.dtype)

    # The columns are ordered so that each quarter of them gives one member of every pooling window.
    across = band(span, tile, kernel_columns).reshape(span, tile // 2, 2, kernel_columns)
    matrix = jnp.einsum(
        "vyh,utxw,hwco->vucyxto", band(2 * row_pairs, 2, kernel_rows), across, kernel
    )
    size = patches.shape[-1]
    members = jnp.split(patches.reshape(-1, size) @ matrix.reshape(size, -1), 4, axis=1)
    return _first_largest(*members).reshape(batch, rows, -1, outputs)[:, :, :columns]


@jax.custom_vjp
def _first_largest(*members: Array) -> Array:
    """Returns the elementwise maximum. In a tie the first gets the gradient, as in XLA."""
    return functools.reduce(jnp.maximum, members)


def _first_largest_forward(*members: Array) -> tuple[Array, Array]:
    largest = _first_largest(*members)
    winner = jnp.full_like(largest, 3)
    for index in 2, 1, 0:
        winner = jnp.where(members[index] == largest, index, winner)
    return largest, winner


def _first_largest_backward(winner: Array, cotangent: Array) -> tuple[Array, ...]:
    return tuple(jnp.where(winner == index, cotangent, 0) for index in range(4))


_first_largest.defvjp(_first_largest_forward, _first_largest_backward)
