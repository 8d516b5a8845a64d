"""Finding the large operations in a forward pass, so that they and their gradients stay whole.

This must happen before differentiation, after which nothing shows which operation an equation came
from.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core

from ropeway.devices.graph import whole
from ropeway.devices.graph.attention import attention, causality_of
from ropeway.devices.graph.convolution import convolve
from ropeway.devices.graph.pooling import rounds_up
from ropeway.devices.graph.rules import GRADIENTS, with_gradient
from ropeway.devices.jaxprs import (
    Producers,
    as_call,
    aval_of,
    is_call_of,
    producer_of,
    rewritten,
    shape_of,
)
from ropeway.devices.target import Tree

whole_layers = jax.make_user_context(())  # the names of the layers that are traced as one operator


def keep_whole(forward: Callable[[], Tree]) -> Tree:
    """Computes `forward()` with whole operators. It is the `Rewrite` of the graph's back ends."""
    with whole_layers(("BatchNorm", "LayerNorm", "RMSNorm")):
        return rewritten(forward, _replacement)


def _replacement(equation: core.JaxprEqn, producers: Producers) -> core.JaxprEqn | None:
    name, params, operands = equation.primitive.name, equation.params, equation.invars
    if not operands or not jnp.issubdtype(aval_of(operands[0]).dtype, jnp.floating):
        return None
    shape = shape_of(operands[0])
    if name == "graph_operator" and params["op"] in GRADIENTS:
        return as_call(functools.partial(with_gradient, **params), operands, equation)

    function: Callable[..., Array] | None = None
    if name == "conv_general_dilated" and len(shape) in (3, 4):
        function = functools.partial(convolve, **params)
    elif name in ("reduce_window_max", "reduce_window_sum"):
        function = _pooling(name == "reduce_window_max", shape, **params)
    elif name == "gather" and _looks_up_rows(equation):
        function = functools.partial(_rows, mode=params["mode"], fill=params["fill_value"])
    elif name == "neg" and (pair := _logits_and_targets(equation, producers)):
        function, operands = whole.softmax_cross_entropy, pair
    elif is_call_of(jax.nn.relu, equation):
        function = whole.relu
    elif is_call_of(jax.nn.relu6, equation):
        function = whole.relu6
    elif (causal := causality_of(equation)) is not None:
        function = functools.partial(attention, causal=causal)
    if function is None:
        return None
    return as_call(lambda *xs: keep_whole(lambda: function(*xs)), operands, equation)


def _pooling(
    is_max: bool,
    shape: tuple[int, ...],
    *,
    window_dimensions: tuple[int, ...],
    window_strides: tuple[int, ...],
    padding: tuple[tuple[int, int], ...],
    base_dilation: tuple[int, ...],
    window_dilation: tuple[int, ...],
) -> Callable[[Array], Array] | None:
    """Returns a `reduce_window` as a whole pooling, or None if it has no such form.

    The window must cover one or two axes, beside a batch axis and a channel axis.
    """
    by_axis = list(zip(window_dimensions, window_strides, padding, strict=True))
    order = sorted(range(len(shape)), key=lambda axis: by_axis[axis] != (1, 1, (0, 0)))
    is_plain = {*base_dilation, *window_dilation} == {1} and np.min(padding, initial=0) == 0
    if len(shape) not in (3, 4) or by_axis[order[1]] != (1, 1, (0, 0)) or not is_plain:
        return None
    spatial = [by_axis[axis] for axis in order[2:]] + [(1, 1, (0, 0))] * (4 - len(shape))
    window, strides, edges = jax.tree.map(int, tuple(zip(*spatial, strict=True)))

    def pool(x: Array) -> Array:
        x = x.transpose(order)
        images, own_edges = x if x.ndim == 4 else x[..., None], edges
        mode = rounds_up(images.shape[2:], window, strides, edges)
        if mode is None or (not is_max and any(before != after for before, after in edges)):
            # CANN's pooling takes no infinity.
            fill = np.array(jnp.finfo(x.dtype).min if is_max else 0, x.dtype)
            images = jnp.pad(images, ((0, 0), (0, 0), *edges), constant_values=fill)
            own_edges = (0, 0), (0, 0)
        attrs = {"window": window, "strides": strides, "padding": own_edges}
        y = (whole.max_pool if is_max else whole.avg_pool)(images, **attrs)
        y = y if is_max else y * math.prod(window)
        return y.reshape(y.shape[: x.ndim]).transpose(np.argsort(order).tolist())

    return pool


def _looks_up_rows(gather: core.JaxprEqn) -> bool:
    table, indices = map(shape_of, gather.invars)
    of_rows = lax.GatherDimensionNumbers((len(indices) - 1,), (0,), (0,))
    numbers, sizes = gather.params["dimension_numbers"], gather.params["slice_sizes"]
    return len(indices) > 1 and numbers == of_rows and sizes == (1, *table[1:])


def _rows(table: Array, indices: Array, *, mode: lax.GatherScatterMode, fill: Any) -> Array:
    wanted = indices.astype(np.int32)
    clipped = jnp.clip(wanted, 0, len(table) - 1)
    rows = whole.embedding(table, clipped.reshape(clipped.shape[:-1]))
    if mode == lax.GatherScatterMode.CLIP:
        return rows
    fills = mode == lax.GatherScatterMode.FILL_OR_DROP
    outside = table.dtype.type(fill) if fills else lax.stop_gradient(rows)
    return jnp.where(clipped == wanted, rows, outside)


def _logits_and_targets(negation: core.JaxprEqn, producers: Producers) -> list[Any] | None:
    """Returns the operands if `negation` ends `-(targets * log_softmax(logits)).sum(-1)`."""
    if not (total := producer_of(negation.invars[0], producers, lax.reduce_sum_p)):
        return None
    shape = shape_of(total.invars[0])
    if not (product := producer_of(total.invars[0], producers, lax.mul_p)):
        return None
    if total.params["axes"] != (len(shape) - 1,) or {*map(shape_of, product.invars)} != {shape}:
        return None
    for targets, other in product.invars, product.invars[::-1]:
        if (call := producer_of(other, producers)) and is_call_of(jax.nn.log_softmax, call):
            return [call.invars[0], targets]
    return None
