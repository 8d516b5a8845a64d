"""Putting the native kernels into a traced forward pass, which works for any model."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core

from ropeway.devices.graph.attention import causality_of
from ropeway.devices.graph.rules import operator_p, whole_layers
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
from ropeway.devices.native import batch_norm, fusion, library, products, windows
from ropeway.devices.target import Tree

_WINDOWED: dict[
    core.Primitive, tuple[Callable[..., windows.Geometry | None], Callable[..., Array]]
] = {
    lax.conv_general_dilated_p: (windows.convolution_geometry, windows.convolve),
    lax.reduce_window_max_p: (windows.pooling_geometry, windows.max_pool),
}
_BATCH_NORMS = "batch_norm", "sync_batch_norm", "batch_norm_apply"
_CLAMPS = (jax.nn.relu, math.inf), (jax.nn.relu6, 6.0)  # each with its largest result
_TO_NCHW, _TO_NHWC = (0, 3, 1, 2), (0, 2, 3, 1)


def with_native_kernels(forward: Callable[[], Tree]) -> Tree:
    """Computes `forward()` with the native kernels. Only the rounding differs."""

    def replacement(equation: core.JaxprEqn, producers: Producers) -> core.JaxprEqn | None:
        return (
            fusion.fused_pool(equation, producers, windows.conv_pool)
            or _windowed(equation)
            or _batch_norm(equation)
            or _norm_relu(equation, producers)
            or _narrow_dense(equation, producers)
            or _attention(equation)
            or fusion.faster_layer(equation)
        )

    with whole_layers(("BatchNorm",)):
        return rewritten(forward, replacement)


def _windowed(equation: core.JaxprEqn) -> core.JaxprEqn | None:
    """Replaces a convolution or a max-pooling. Half precision is widened where it must be."""
    if equation.primitive not in _WINDOWED:
        return None
    avals = list(map(aval_of, (*equation.invars, *equation.outvars)))
    if any(x.dtype.name not in library.FLOATS for x in avals):
        return None
    geometry_of, function = _WINDOWED[equation.primitive]
    if not (geometry := geometry_of(*avals, **equation.params)):
        return None

    def native(*operands: Array) -> Array:
        y = function(geometry, *(x.astype(geometry.dtype) for x in operands))
        return y.astype(avals[-1].dtype)

    return as_call(native, equation.invars, equation)


def _narrow_kernel(product: core.JaxprEqn, producers: Producers) -> tuple[Atom, int] | None:
    """Returns a dense layer's kernel in bfloat16, if it has one, and its axis of inputs."""
    if product.primitive is not lax.dot_general_p:
        return None
    x, kernel = product.invars
    (axes, kernel_axes), batch_axes = product.params["dimension_numbers"]
    if (
        len(shape_of(kernel)) != 2
        or not aval_of(x).size
        or axes != (len(shape_of(x)) - 1,)
        or any(batch_axes)
    ):
        return None
    axis = kernel_axes[0]
    if transposed := producer_of(kernel, producers, lax.transpose_p):
        kernel, axis = transposed.invars[0], transposed.params["permutation"][axis]
    if {aval_of(each).dtype.name for each in (x, kernel, *product.outvars)} == {"bfloat16"}:
        # oneDNN has slow or no code for a matrix that is only a vector.
        is_matrix = min(aval_of(x).size // shape_of(x)[-1], *shape_of(kernel)) > 1
        return (kernel, axis) if is_matrix and library.loaded().computes_in_bfloat16() else None
    if not (widened := producer_of(kernel, producers, lax.convert_element_type_p)):
        return None
    types = [aval_of(each).dtype.name for each in (*widened.invars, x, kernel, *product.outvars)]
    is_widened = types == ["bfloat16", *["float32"] * 3]
    return (widened.invars[0], axis) if is_widened else None


def _narrow_dense(product: core.JaxprEqn, producers: Producers) -> core.JaxprEqn | None:
    """Replaces a dense layer with a kernel in bfloat16. XLA would hold all such kernels widened."""
    if not (found := _narrow_kernel(product, producers)):
        return None
    (kernel, axis), result = found, aval_of(product.outvars[0])

    def native(x: Array, kernel: Array) -> Array:
        return products.dense(axis, x.reshape(-1, x.shape[-1]), kernel).reshape(result.shape)

    return as_call(native, [product.invars[0], kernel], product)


def _attention(call: core.JaxprEqn) -> core.JaxprEqn | None:
    if (causal := causality_of(call)) is None:
        return None
    query, _, value = map(aval_of, call.invars[:3])
    if query.dtype.name not in library.FLOATS or not query.size or query.shape[3] != value.shape[3]:
        return None

    def native(*operands: Array) -> Array:
        mask = operands[3] if operands[3:] else jnp.zeros(0, bool)
        return products.attend(causal, *map(_readable, operands[:3]), mask).astype(query.dtype)

    return as_call(native, call.invars, call)


def _readable(x: Array) -> Array:
    """Returns an array in a type that the kernels read: float32 or bfloat16."""
    return x if x.dtype == jnp.bfloat16 else x.astype(np.float32)


def _options(equation: core.JaxprEqn | None) -> batch_norm.Options | None:
    """Returns the options of a whole batch norm, whose images are NCHW, or None for any other."""
    if not (equation and equation.primitive is operator_p):
        return None
    op, images = equation.params["op"], aval_of(equation.outvars[0])
    if op not in _BATCH_NORMS or not images.size:
        return None
    return batch_norm.Options(
        **dict(equation.params["attrs"]), is_training=op != "batch_norm_apply"
    )


def _batch_norm(equation: core.JaxprEqn) -> core.JaxprEqn | None:
    if not (options := _options(equation)):
        return None

    def norm(images: Array, scale: Array, bias: Array, *given: Array) -> tuple[Array, ...]:
        # XLA cancels this transpose against the layer's own.
        x = _readable(images.transpose(_TO_NHWC))
        measured = () if given else batch_norm.statistics(x, options.replicas)
        y = batch_norm.normalised(options, x, scale, bias, *given, *measured, None)
        return y.astype(images.dtype).transpose(_TO_NCHW), *measured

    return as_call(norm, equation.invars, equation)


def _norm_relu(relu: core.JaxprEqn, producers: Producers) -> core.JaxprEqn | None:
    """Fuses a ReLU or ReLU6 with the batch norm before it, and any residual added in between.

    The original equations stay in the jaxpr, and XLA drops those that are unused.
    """
    if not (ceiling := next((x for clamp, x in _CLAMPS if is_call_of(clamp, relu)), None)):
        return None
    (value,) = relu.invars
    candidates: list[list[Atom]] = [[value]]
    total = producer_of(value, producers, lax.add_p)
    if total and len({x.aval for x in total.invars}) == 1:
        candidates = [total.invars, total.invars[::-1]]
    for first, *residual in candidates:
        dtype = aval_of(first).dtype
        # In half precision, a norm's result is widened and narrowed again.
        while (cast := producer_of(first, producers, lax.convert_element_type_p)) and (
            aval_of(first).dtype in (dtype, np.float32)
        ):
            first = cast.invars[0]
        back = producer_of(first, producers, lax.transpose_p)
        norm = back and producer_of(back.invars[0], producers, operator_p)
        if not (back and norm and (options := _options(norm))):
            continue
        if back.params["permutation"] == _TO_NHWC and aval_of(first).dtype == dtype:
            fused = functools.partial(_fused, options._replace(floor=0.0, ceiling=ceiling))
            return as_call(fused, [*norm.invars, *norm.outvars[1:], *residual], relu)
    return None


def _fused(options: batch_norm.Options, images: Array, *others: Array) -> Array:
    x = _readable(images.transpose(_TO_NHWC))
    residual = _readable(others[4]) if others[4:] else None
    return batch_norm.normalised(options, x, *others[:4], residual).astype(images.dtype)
