"""Small sample calls of each operator that has several forms, for checking those against JAX."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from ropeway.devices.graph import attention, normalisation, whole
from ropeway.devices.target import Tree

_IMAGES = 2, 4, 8, 7
_INDICES = np.array([[3, 0, 3], [1, 4, 3]], np.int32)
_CONVOLUTIONS = (  # the kernel's shape, the strides, the dilation, the padding and the groups
    ((6, 4, 3, 3), (1, 1), (1, 1), ((1, 1), (1, 1)), 1),
    ((5, 4, 3, 2), (2, 2), (1, 2), ((0, 1), (1, 0)), 1),
    ((4, 1, 3, 3), (2, 1), (1, 1), ((1, 1), (0, 0)), 4),
)
_POOLINGS = (  # the window, the strides and the padding
    ((2, 2), (2, 2), ((0, 0), (0, 0))),
    ((3, 3), (2, 2), ((1, 1), (1, 1))),
    ((3, 3), (2, 2), ((0, 1), (1, 1))),  # by rounding up, which only max-pooling does
)


@dataclass(frozen=True)
class Sample:
    """A function whose graph has the operator `op`, and the operands to try it on."""

    op: str
    function: Callable[..., Tree]
    operands: list[np.ndarray]
    least_half_rank: int = 0  # operands with fewer axes stay float32, as they do in a step

    def computed_in(self, dtype: DTypeLike, *operands: jax.Array) -> list[jax.Array]:
        """Calls the function on operands cast to `dtype`, and returns its results in float32."""
        cast = (
            x.astype(dtype) if x.dtype == np.float32 and x.ndim >= self.least_half_rank else x
            for x in operands
        )
        return [x.astype(np.float32) for x in jax.tree.leaves(self.function(*cast))]


def samples() -> Iterator[Sample]:
    """Yields at least one sample of each operator that has several forms."""
    random = np.random.RandomState(0)

    def numbers(*shape: int) -> np.ndarray:
        """Returns random eighths, which every type holds exactly and which often tie."""
        return random.randint(-16, 17, shape).astype(np.float32) / 8

    def like(function: Callable[..., Tree], *operands: np.ndarray) -> np.ndarray:
        return numbers(*jax.eval_shape(function, *operands).shape)

    def of(op: Callable[..., Tree], *operands: np.ndarray, **attrs: object) -> Sample:
        is_norm = op.__module__ == normalisation.__name__
        return Sample(
            op.__name__, functools.partial(op, **attrs), list(operands), 4 if is_norm else 0
        )

    x, matrix, targets = numbers(*_IMAGES), numbers(5, 16), abs(numbers(5, 16))
    yield Sample("matmul", jnp.matmul, [matrix, numbers(16, 8)])
    for shape, strides, dilation, padding, groups in _CONVOLUTIONS:
        attrs = {"strides": strides, "dilation": dilation, "padding": padding, "groups": groups}
        conv, kernel = whole.convolution(strides, dilation, padding, groups), numbers(*shape)
        yield Sample("conv", conv, [x, kernel])
        for gradient in whole.conv_input_grad, whole.conv_kernel_grad:
            yield of(gradient, like(conv, x, kernel), x, kernel, **attrs)
    for pool, gradient, poolings in (
        (whole.max_pool, whole.max_pool_grad, _POOLINGS),
        (whole.avg_pool, whole.avg_pool_grad, _POOLINGS[:2]),
    ):
        for pooling in poolings:
            attrs = dict(zip(("window", "strides", "padding"), pooling, strict=True))
            yield of(pool, x, **attrs)
            yield of(gradient, like(functools.partial(pool, **attrs), x), x, **attrs)

    # Few values and a large epsilon, so that an unbiased variance or a lost epsilon shows.
    few, dy, scale, bias = 2 * numbers(2, 4, 2, 2), numbers(2, 4, 2, 2), numbers(4), numbers(4)
    mean, variance = few.mean((0, 2, 3)), few.var((0, 2, 3))
    gradient_operands = dy, few, scale, mean, variance**-0.5
    yield of(normalisation.batch_norm, few, scale, bias, epsilon=0.5)
    yield of(normalisation.batch_norm_grad, dy, few, scale, mean, variance, epsilon=0.5)
    yield of(normalisation.batch_norm_apply, few, scale, bias, mean + 1, variance, epsilon=0.5)
    yield of(normalisation.batch_moments, few)
    yield of(normalisation.batch_norm_sums, *gradient_operands)
    yield of(
        normalisation.batch_norm_input_grad, *gradient_operands, 8 * bias, 8 * numbers(4), count=16
    )
    rows = numbers(2, 3, 4)
    yield of(normalisation.layer_norm, rows, scale, bias, epsilon=0.5)
    yield of(normalisation.layer_norm_grad, numbers(2, 3, 4), rows, scale, bias, epsilon=0.5)
    yield of(normalisation.rms_norm, rows, scale, epsilon=0.5)
    yield of(normalisation.rms_norm_grad, numbers(2, 3, 4), rows, scale, epsilon=0.5)
    for causal, key_heads in (True, 2), (False, 4):
        query, dy = numbers(2, 2, 5, 4, 16) / 2
        key, value = numbers(2, 2, 5, key_heads, 16) / 2
        yield of(attention.attention, query, key, value, causal=causal)
        yield of(attention.attention_grad, dy, query, key, value, causal=causal)
    mask = (numbers(2, 1, 5, 5) > 0) | np.eye(5, dtype=bool)
    yield of(attention.attention, query, key, value, mask, causal=False)
    yield of(attention.attention_grad, dy, query, key, value, mask, causal=False)

    yield of(whole.relu, x)
    yield of(whole.relu_grad, numbers(*_IMAGES), np.maximum(x, 0))
    yield of(whole.relu6, 4 * x)
    yield of(whole.relu6_grad, numbers(*_IMAGES), np.clip(4 * x, 0, 6))
    yield of(whole.softmax_cross_entropy, matrix, targets)
    yield of(whole.softmax_cross_entropy_grad, numbers(5), matrix, targets)
    yield of(whole.embedding, matrix, _INDICES)
    yield of(whole.embedding_grad, numbers(2, 3, 16), _INDICES, rows=5)
    yield Sample("after", lambda x, y: -whole.after(x, -y), [matrix, targets])
    yield Sample("rsqrt", lax.rsqrt, [targets + 1])
    yield Sample("argmax", lambda x: x.argmax(1), [np.floor(matrix)])
    yield Sample("cumsum", lambda x: x.cumsum(1), [matrix])
    yield Sample("split", lambda x: [-y for y in jnp.split(x, [3, 4], 1)], [matrix])
    yield Sample("slice", lambda x: lax.slice(x, (0, 1, 1, 0), (2, 3, 8, 6), (1, 1, 2, 3)), [x])
    yield Sample("reduce_sum", lambda x: (x.sum((0, 2)), (x > 0).sum()), [x])
    yield Sample("take", lambda x, i: x[i], [numbers(5), _INDICES])
    yield Sample(
        "segment_sum", lambda x, i: jnp.zeros(5, x.dtype).at[i].add(x), [rows[..., 0], _INDICES]
    )
