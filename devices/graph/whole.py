"""The whole operators, each defined by its decomposition.

`ir.WHOLE` lists each operator's operands and results. The operators for normalisation and attention
are in `normalisation` and `attention`. `recognition` pairs each operator with its gradient.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ropeway.devices.graph.rules import whole

Pair = tuple[int, int]
Padding = tuple[Pair, Pair]  # before and after, for each of the two axes


def _pulled_back(function: Callable[[Array], Array], x: Array, cotangent: Array) -> Array:
    return jax.vjp(function, x)[1](cotangent)[0]


@whole
def conv_input_grad(
    dy: Array,
    x: Array,
    kernel: Array,
    *,
    strides: Pair,
    dilation: Pair,
    padding: Padding,
    groups: int,
) -> Array:
    """Returns the gradient of a convolution's input."""
    conv = convolution(strides, dilation, padding, groups)
    return _pulled_back(lambda x: conv(x, kernel), x, dy)


@whole
def conv_kernel_grad(
    dy: Array,
    x: Array,
    kernel: Array,
    *,
    strides: Pair,
    dilation: Pair,
    padding: Padding,
    groups: int,
) -> Array:
    """Returns the gradient of a convolution's kernel."""
    conv = convolution(strides, dilation, padding, groups)
    return _pulled_back(lambda kernel: conv(x, kernel), kernel, dy)


def convolution(
    strides: Pair, dilation: Pair, padding: Padding, groups: int
) -> Callable[..., Array]:
    """Returns the function in JAX that a `conv` node with these attributes stands for."""
    return functools.partial(
        lax.conv_general_dilated,
        window_strides=strides,
        padding=padding,
        rhs_dilation=dilation,
        feature_group_count=groups,
    )


@whole
def max_pool(x: Array, *, window: Pair, strides: Pair, padding: Padding) -> Array:
    """Returns the largest entry of each window."""
    return _pooled(lax.max, -np.inf, x, window, strides, padding)


@whole
def max_pool_grad(dy: Array, x: Array, *, window: Pair, strides: Pair, padding: Padding) -> Array:
    """Returns the gradient of max-pooling's input."""
    return _pulled_back(lambda x: _pooled(lax.max, -np.inf, x, window, strides, padding), x, dy)


@whole
def avg_pool(x: Array, *, window: Pair, strides: Pair, padding: Padding) -> Array:
    """Returns the mean of each window."""
    return _pooled(lax.add, 0, x, window, strides, padding) / math.prod(window)


@whole
def avg_pool_grad(dy: Array, x: Array, *, window: Pair, strides: Pair, padding: Padding) -> Array:
    """Returns the gradient of average pooling's input."""
    scaled = dy / math.prod(window)
    return _pulled_back(lambda x: _pooled(lax.add, 0, x, window, strides, padding), x, scaled)


def _pooled(
    combine: Callable[[Array, Array], Array],
    identity: float,
    x: Array,
    window: Pair,
    strides: Pair,
    padding: Padding,
) -> Array:
    start, edges = np.array(identity, x.dtype), ((0, 0), (0, 0), *padding)
    return lax.reduce_window(x, start, combine, (1, 1, *window), (1, 1, *strides), edges)


@whole
def relu(x: Array) -> Array:
    """Returns the larger of x and 0."""
    return jax.nn.relu(x)


@whole
def relu_grad(dy: Array, y: Array) -> Array:
    """Returns the gradient of ReLU from its result, which the next layer keeps anyway."""
    return jnp.where(y > 0, dy, 0)


@whole
def relu6(x: Array) -> Array:
    """Returns x, clipped to between 0 and 6."""
    return jax.nn.relu6(x)


@whole
def relu6_grad(dy: Array, y: Array) -> Array:
    """Returns the gradient of ReLU6 from its result."""
    return jnp.where((y > 0) & (y < 6), dy, 0)


@whole
def softmax_cross_entropy(logits: Array, targets: Array) -> Array:
    """Returns the cross-entropy of the logits' softmax with the targets."""
    return -(targets * jax.nn.log_softmax(logits)).sum(axis=-1)


@whole
def softmax_cross_entropy_grad(dy: Array, logits: Array, targets: Array) -> Array:
    """Returns the gradient of the logits. The targets need not add up to 1."""
    return _pulled_back(jax.nn.log_softmax, logits, -dy[..., None] * targets)


@whole
def embedding(table: Array, indices: Array) -> Array:
    """Returns a table's rows at these indices."""
    return jnp.take(table, indices, axis=0, mode="clip")


@whole
def embedding_grad(dy: Array, indices: Array, *, rows: int) -> Array:
    """Returns the gradient of a table whose rows were looked up."""
    table = jnp.zeros((rows, dy.shape[-1]), dy.dtype)
    return _pulled_back(lambda table: jnp.take(table, indices, axis=0, mode="clip"), table, dy)


@whole
def after(x: Array, earlier: Array) -> Array:
    """Returns x, once `earlier` has been computed."""
    return x
