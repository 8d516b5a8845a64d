"""Functions with seeded shapes and attributes, which between them use every lowering and rewrite.

Each case is `(function, operands)`.
"""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import lax

from ropeway.devices.target import Signature

random = np.random.RandomState(0)
REWRITE = jax.make_user_context(operator.call)  # of each function, before it is differentiated


def normal(*shape):
    return random.standard_normal(shape).astype(np.float32)


def with_ties(*shape):
    return random.randint(-2, 3, shape).astype(np.float32)


def sizes(count, low=1, high=5):
    return tuple(random.randint(low, high + 1, count).tolist())


def with_gradients(function):
    def both(*operands):
        result, pull_back = jax.vjp(lambda *xs: REWRITE.value(lambda: function(*xs)), *operands)
        weights = np.cos(np.arange(result.size, dtype=np.float32)).reshape(result.shape)
        return result, [g for g in pull_back(weights) if g.dtype != jax.dtypes.float0]

    return both


def together(*functions):
    return lambda *operands: [function(*operands) for function in functions]


def convolution(layout, groups):
    spatial = len(layout[0]) - 2
    window, dilation, strides = sizes(spatial, 1, 3), sizes(spatial, 1, 2), sizes(spatial, 1, 3)
    inputs, outputs = (groups, groups) if groups == 3 else (groups * n for n in sizes(2, 1, 3))
    x = dict(zip("NCHW", (2, inputs, *sizes(spatial, 6, 9)), strict=False))
    kernel = dict(zip("OIHW", (outputs, inputs // groups, *window), strict=False))
    padding = ["SAME", "VALID", [sizes(2, 0, 3) for _ in window]][random.randint(3)]

    def function(x, kernel):
        return lax.conv_general_dilated(x, kernel, strides, padding, None, dilation, layout, groups)

    return with_gradients(function), [
        normal(*map(x.get, layout[0])),
        normal(*map(kernel.get, layout[1])),
    ]


def pooling(pool, padding):
    function = functools.partial(
        pool, window_shape=sizes(2, 2, 3), strides=sizes(2, 1, 3), padding=padding
    )
    return with_gradients(function), [with_ties(2, *sizes(2, 4, 8), 3)]


def product(subscripts):
    size = dict(zip("abcdef", sizes(6, 2), strict=True))
    operands = [normal(*map(size.get, side)) for side in subscripts.split("->")[0].split(",")]
    return with_gradients(functools.partial(jnp.einsum, subscripts)), operands


def rearranging():
    shape = sizes(3, 3, 6)
    config = [(*sizes(2, -1, 2), *sizes(1, 0, 2)) for _ in shape]
    start, step, order, axis = (
        sizes(3, 0, 2),
        sizes(3, 1, 3),
        random.permutation(3),
        random.randint(3),
    )
    functions = (
        lambda x: lax.pad(x, np.float32(1.5), config),
        lambda x: lax.slice(x, start, shape, step),
        lambda x: jnp.flip(x.transpose(order), (0, axis) if axis else 0).reshape(-1, 1).squeeze(),
        lambda x: jnp.concatenate([x, 2 * x, jnp.split(x, [1], axis)[1]], axis),
        lambda x: jnp.stack(jnp.unstack(jnp.tile(x, step), axis=axis)),
        lambda x: jnp.broadcast_to(x[:, None], (2, shape[0], 3, *shape[1:])),
    )
    return together(*map(with_gradients, functions)), [normal(*shape)]


def reductions():
    axis = random.randint(3)
    smooth = jnp.sum, jnp.mean, jnp.var, jnp.max, jnp.min, jax.nn.softmax, jax.nn.log_softmax
    return together(
        *(with_gradients(functools.partial(f, axis=axis)) for f in smooth),
        lambda x: (x.argmax(axis), x.argmin(axis), x.sum(), x.max((0, 2)), (x > 0).sum(axis)),
        lambda x: ((x > 1).any(axis), (x < 2).all(axis)),
    ), [with_ties(*sizes(3, 2))]


def recurrence(reverse, xs, weights):
    def cell(carry, x):
        return nnx.relu(carry @ weights + x), carry * x

    last, outputs = lax.scan(cell, xs[0], xs, reverse=reverse)
    return last + outputs


def between_convolutions(x, kernel):
    """Everything that a transpose is moved through."""

    def conv(x):
        return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=NHWC) / 4

    x = conv(x)
    x = conv(x.repeat(2, axis=1).repeat(2, axis=2)[:, 1:-1, ::2] * x.max((1, 2), keepdims=True))
    x = conv(jnp.concatenate(jnp.split(jnp.flip(x, 2), [1], 3)[::-1], 3).cumsum(1))
    x = conv(jnp.where(x > 0, x, x.mean(3, keepdims=True)).reshape(2, 4, 9, 3))
    return x.sum(2) + x.reshape(2, 4, 3, 9).sum(3) + x.sum(0).sum(1)


ACTIVATIONS = [
    getattr(jax.nn, name)
    for name in [
        "relu",
        "relu6",
        "leaky_relu",
        "elu",
        "selu",
        "gelu",
        "silu",
        "sigmoid",
        "softplus",
        "hard_swish",
        "mish",
    ]
]
DIVIDENDS = np.int32([7, -7, 6, 0, 2**24 + 1, 2**31 - 1, 2**31 - 1, 2**31 - 2, -(2**30) - 5])
DIVISORS = np.int32([3, 3, -3, 5, 2, 1, 1000, 2**31 - 1, 7])
REMAINDERS = np.fmod(DIVIDENDS, DIVISORS)
NHWC, NCHW, ONE_AXIS = ("NHWC", "HWIO", "NHWC"), ("NCHW", "OIHW", "NCHW"), ("NHC", "HIO", "NHC")

CASES = {
    "activations": (
        together(
            *map(with_gradients, [*ACTIVATIONS, functools.partial(jax.nn.gelu, approximate=False)])
        ),
        [3 * normal(*sizes(2, 3))],
    ),
    "unary": (
        together(
            *map(with_gradients, (jnp.tanh, jnp.sin, jnp.cos, jnp.exp2, jnp.square, lax.erf)),
            with_gradients(lambda x: lax.rsqrt(abs(x) + 1) + jnp.sqrt(abs(x)) + jnp.log(abs(x))),
            with_gradients(lambda x: jnp.log2(abs(x) + 1)),
            lambda x: (
                jnp.floor(x),
                jnp.ceil(x),
                jnp.sign(x),
                x**3,
                x**-2,
                lax.clamp(-0.5, x, 0.5),
            ),
        ),
        [normal(*sizes(3))],
    ),
    "binary": (
        together(
            *map(with_gradients, (jnp.add, jnp.subtract, jnp.multiply, jnp.maximum, jnp.minimum)),
            with_gradients(lambda x, y: x / (abs(y) + 1) + (abs(x) + 1) ** y),
            lambda x, y: (x == y, x != y, x < y, x <= y, (x > y) | (x >= 1) & ~(y > 0)),
            lambda x, y: (
                jnp.where(x > y, x > 0, y > 0),
                lax.select_n(abs(x).astype(int), x, -x, 2 * x),
            ),
        ),
        [with_ties(3, 1, 4), with_ties(5, 1)],
    ),
    "not_finite": (jnp.isfinite, [np.float32([0, 1e38, np.inf, -np.inf, np.nan])]),
    "tiny": (
        lambda x: (jnp.log1p(x) / x, jnp.expm1(x) / x),
        [np.float32([1e-8, -1e-5, 4e-3, 0.1])],
    ),
    "unsigned": (lambda u: (u.min(), u.argmin()), [np.uint8([3, 0, 255])]),
    "argmax_of_nan": (jnp.argmax, [np.float32([np.nan, np.nan])]),
    "scalars": (
        lambda n, x: (optax.safe_increment(n), x**n, x * n),
        [np.int32(3), np.float32(0.9)],
    ),
    "casts": (
        lambda u, x: (u / 255, x.astype(int), x.astype(bool), x.astype(np.float16).astype(float)),
        [np.uint8([0, 127, 255]), np.float32([-1.75, 0, 2.625])],
    ),
    "resize": (
        with_gradients(lambda x: jax.image.resize(x, (2, 7, 3, 2), "bilinear")),
        [normal(2, 4, 5, 2)],
    ),
    "indexing": (
        together(
            with_gradients(optax.softmax_cross_entropy_with_integer_labels),
            with_gradients(lambda x, i: x[:, i]),
            with_gradients(lambda x, i: jnp.take(x, 2 * i, axis=0, fill_value=7)),
            with_gradients(lambda x, i: x.at[i].add(x)),
            lambda x, i: lax.dynamic_slice(x, (i[0], i[1]), (2, 3)),
        ),
        [normal(4, 5), np.int32([3, 0, 1, 1])],
    ),
    "transposed_conv": (
        with_gradients(lambda x, kernel: lax.conv_transpose(x, kernel, (2, 3), "SAME")),
        [normal(2, 3, 4, 2), normal(3, 3, 2, 4)],
    ),
    "cross_entropy": (
        with_gradients(optax.softmax_cross_entropy),
        [40 * normal(3, 2, 5), np.maximum(with_ties(3, 2, 5), 0)],
    ),
    "embedding": (
        together(
            with_gradients(lambda table, i: jnp.take(table, i, axis=0, fill_value=7)),
            with_gradients(lambda table, i: jnp.take(table, i, axis=0, mode="clip")),
            with_gradients(lambda table, i: table[i]),
        ),
        [normal(5, 3), np.int32([[4, 0, -1], [0, 9, 2]])],
    ),
    "remainders": (
        lambda x, y: (lax.rem(x, y) == REMAINDERS, x[:4] % y[:4]),
        [DIVIDENDS, DIVISORS],
    ),
    "empty_sum": (lambda x: x[:0].sum(0) + x[0], [normal(2, 3)]),
    "symmetric": (with_gradients(lambda x, y: x + x.mT + y.mT), [normal(2, 3, 3), normal(2, 3, 3)]),
    "cumsum": (
        together(
            with_gradients(lambda x: x.cumsum(1)),
            with_gradients(lambda x: lax.cumsum(x, 0, reverse=True)),
            lambda x: (x > 0).cumsum(1),
        ),
        [normal(3, 7)],
    ),
    "scan": (
        together(*(with_gradients(functools.partial(recurrence, x)) for x in (False, True))),
        [normal(4, 2, 3), normal(3, 3)],
    ),
    "cond": (
        together(
            with_gradients(lambda x, i: lax.cond(i[0] > 0, jnp.sin, jnp.log, x)),
            with_gradients(lambda x, i: lax.switch(i[1], [jnp.sqrt, jnp.tanh, nnx.relu], x)),
            with_gradients(lambda x, i: lax.fori_loop(0, 3, lambda n, y: y * x + n, x)),
        ),
        [normal(3, 2), np.int32([1, 7])],
    ),
    "dynamic_slices": (
        together(
            with_gradients(lambda x, y, i: lax.dynamic_update_slice(x, y, (i[0], 0, i[1]))),
            with_gradients(lambda x, y, i: lax.dynamic_slice(x, (i[1], 0, i[0]), y.shape)),
        ),
        [normal(4, 2, 5), normal(2, 2, 3), np.int32([1, 4])],
    ),
    "between_convolutions": (
        with_gradients(between_convolutions),
        [normal(2, 4, 6, 3), normal(3, 3, 3, 3)],
    ),
    "pooling_one_axis": (
        with_gradients(
            lambda x: nnx.max_pool(x, (3,), (2,), ((2, 2),)) + nnx.avg_pool(x, (1,))[:, :4]
        ),
        [with_ties(2, 6, 3)],
    ),
    **{
        f"conv_{layout[0]}_groups{groups}_{n}": convolution(layout, groups)
        for layout, repeats in ((NHWC, 4), (NCHW, 1), (ONE_AXIS, 1))
        for groups in (1, 2, 3)
        for n in range(repeats)
    },
    **{
        f"{pool.__name__}_{padding}_{n}": pooling(pool, padding)
        for pool in (nnx.max_pool, nnx.avg_pool, nnx.min_pool)
        for padding in ("SAME", "VALID")
        for n in range(2)
    },
    **{
        s: product(s) for s in ("ab,bc->ac", "ba,cb->ac", "a,a->", "abc,acd->abd", "abcd,dbea->cae")
    },
    **{f"rearranging_{n}": rearranging() for n in range(3)},
    **{f"reductions_{n}": reductions() for n in range(3)},
}


def as_step(function, operands, rewrite=operator.call):
    """The arguments of `Target.load`, for a step whose state is the operands."""

    def step(state, _shared, _rows):
        with REWRITE(rewrite):
            return state, function(*state)

    return step, Signature.of(operands, (), np.zeros(1, np.float32))
