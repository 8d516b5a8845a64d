"""Finding the large operations in a forward pass, so that they and their gradients stay whole.

This must happen before differentiation, after which nothing shows which operation an equation came
from.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core

from ropeway.devices.graph import normalisation, whole
from ropeway.devices.graph.attention import attention, attention_grad, causality_of
from ropeway.devices.graph.convolution import convolve
from ropeway.devices.graph.pooling import rounds_up
from ropeway.devices.graph.rules import Attributes, operator_p, whole_layers
from ropeway.devices.jaxprs import (
    Atom,
    Producers,
    as_call,
    is_call_of,
    is_float,
    producer_of,
    rewritten,
    shape_of,
)
from ropeway.devices.target import Tree

# (the result's cotangent, the result, *operands, **attributes) -> the operands' cotangents
Gradient = Callable[..., Sequence[Array | None]]


def keep_whole(forward: Callable[[], Tree]) -> Tree:
    """Computes `forward()` with whole operators. It is the `Rewrite` of the graph's back ends."""
    with whole_layers(("BatchNorm", "LayerNorm", "RMSNorm")):
        return rewritten(forward, _replacement)


def _replacement(equation: core.JaxprEqn, producers: Producers) -> core.JaxprEqn | None:
    name, params, operands = equation.primitive.name, equation.params, equation.invars
    if not operands or not is_float(operands[0]):
        return None
    shape = shape_of(operands[0])
    if equation.primitive is operator_p and params["op"] in _GRADIENTS:
        return as_call(functools.partial(_with_gradient, **params), operands, equation)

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


def _rows(
    table: Array, indices: Array, *, mode: lax.GatherScatterMode, fill: float | None
) -> Array:
    wanted = indices.astype(np.int32)
    clipped = jnp.clip(wanted, 0, len(table) - 1)
    rows = whole.embedding(table, clipped.reshape(clipped.shape[:-1]))
    if mode == lax.GatherScatterMode.CLIP:
        return rows
    fills = mode == lax.GatherScatterMode.FILL_OR_DROP
    outside = table.dtype.type(fill) if fills else lax.stop_gradient(rows)
    return jnp.where(clipped == wanted, rows, outside)


def _logits_and_targets(negation: core.JaxprEqn, producers: Producers) -> list[Atom] | None:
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


def _with_gradient(*operands: Array, op: str, attrs: Attributes, **params: object) -> list[Array]:
    """Binds `operator_p` so that JAX takes its gradient from `_GRADIENTS`."""

    @jax.custom_vjp
    def bound(*operands: Array) -> list[Array]:
        return operator_p.bind(*operands, op=op, attrs=attrs, **params)

    def forward(*operands: Array) -> tuple[list[Array], Tree]:
        results = bound(*operands)
        return results, (results if len(results) > 1 else results[0], operands)

    def backward(saved: Tree, cotangents: list[Array]) -> tuple[Array | None, ...]:
        result, operands = saved  # any further results are statistics, which have no gradient
        return tuple(_GRADIENTS[op](cotangents[0], result, *operands, **dict(attrs)))

    bound.defvjp(forward, backward)
    return bound(*operands)


def _from_operands(*gradients: Callable[..., Tree]) -> Gradient:
    """Returns the rule for gradients that take the cotangent and then the operator's operands."""

    def rule(dy: Array, _y: Array, *operands: Array, **attrs: object) -> list[Array | None]:
        found = jax.tree.leaves([gradient(dy, *operands, **attrs) for gradient in gradients])
        return found + [None] * (len(operands) - len(found))  # a mask has no gradient

    return rule


def _from_statistics(gradient: Gradient) -> Gradient:
    """Returns the rule for a batch norm, whose further results are its mean and variance."""
    return lambda dy, results, x, scale, _bias, **attrs: gradient(
        dy, x, scale, *results[1:], **attrs
    )


def _of_cross_entropy(dy: Array, _y: Array, logits: Array, targets: Array) -> list[Array]:
    of_targets = -dy[..., None] * jax.nn.log_softmax(logits)
    return [whole.softmax_cross_entropy_grad(dy, logits, targets), of_targets]


def _of_embedding(dy: Array, _y: Array, table: Array, indices: Array) -> tuple[Array, None]:
    return whole.embedding_grad(dy, indices, rows=len(table)), None


_GRADIENTS: dict[str, Gradient] = {
    "conv": _from_operands(whole.conv_input_grad, whole.conv_kernel_grad),
    "max_pool": _from_operands(whole.max_pool_grad),
    "avg_pool": _from_operands(whole.avg_pool_grad),
    "layer_norm": _from_operands(normalisation.layer_norm_grad),
    "rms_norm": _from_operands(normalisation.rms_norm_grad),
    "attention": _from_operands(attention_grad),
    "batch_norm": _from_statistics(normalisation.batch_norm_grad),
    "sync_batch_norm": _from_statistics(normalisation.sync_batch_norm_grad),
    "relu": lambda dy, y, _x: [whole.relu_grad(dy, y)],
    "relu6": lambda dy, y, _x: [whole.relu6_grad(dy, y)],
    "softmax_cross_entropy": _of_cross_entropy,
    "embedding": _of_embedding,
}
