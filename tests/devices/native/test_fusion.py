"""The CPU's rewritten layers, against JAX's own."""

import jax
import numpy as np
import pytest
from flax import nnx

from ropeway.devices.native.fusion import fused
from tests.support.driving import TINY, train


def convolution(padding, strides, **options):
    layout = "NHWC", "HWIO", "NHWC"
    return lambda x, kernel: jax.lax.conv_general_dilated(
        x, kernel, strides, padding, dimension_numbers=layout, **options
    )


def stack(padding, activation, pool_padding="VALID", strides=(1, 1)):
    def forward(x, kernel, bias):
        y = convolution(padding, strides)(x, kernel)
        y = activation(y + bias.reshape(1, 1, 1, -1)) if activation else y
        return nnx.max_pool(y, (2, 2), (2, 2), pool_padding)

    return forward


def is_fused(forward, *arguments):
    text = jax.jit(lambda *xs: fused(lambda: forward(*xs))).lower(*arguments).as_text()
    return "stablehlo.convolution" not in text


def check_exactly(forward, *shapes, dtype="float32"):
    # Small whole numbers: many windows have several maxima, and no sum is rounded.
    random = np.random.default_rng(0)
    arguments = [random.integers(-1, 2, shape).astype(dtype) for shape in shapes]
    cotangent = random.integers(-3, 4, jax.eval_shape(forward, *arguments).shape).astype(dtype)

    def results(function):
        value, backward = jax.vjp(function, *arguments)
        return value, *backward(cotangent)

    assert is_fused(forward, *arguments)
    ours = jax.jit(lambda: results(lambda *xs: fused(lambda: forward(*xs))))()
    for found, expected in zip(ours, jax.jit(lambda: results(forward))(), strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize(
    ("image", "kernel", "padding", "activation"),
    [
        ((28, 28), (5, 5, 1, 6), "VALID", None),
        ((12, 12), (5, 5, 6, 16), "VALID", None),
        ((9, 23), (3, 3, 3, 5), "SAME", nnx.relu),
        ((7, 8), (2, 4, 2, 64), ((0, 2), (3, -1)), lambda x: x),
        ((2, 3), (1, 1, 8, 1), "VALID", nnx.relu),
    ],
)
def test_values_and_gradients_are_the_same_even_where_maxima_tie(
    image, kernel, padding, activation
):
    check_exactly(stack(padding, activation), (3, *image, kernel[2]), kernel, kernel[3:])


@pytest.mark.parametrize(
    ("window", "padding", "strides", "dtype"),
    [
        ((3, 3), "SAME", (1, 1), "float32"),
        ((3, 3), ((1, 1), (1, 1)), (2, 2), "bfloat16"),
        ((2, 5), ((0, 2), (3, -1)), (3, 2), "float32"),
    ],
)
def test_a_depthwise_convolution_has_the_same_values_and_gradients(window, padding, strides, dtype):
    forward = convolution(padding, strides, feature_group_count=5)
    check_exactly(forward, (2, 8, 9, 5), (*window, 1, 5), dtype=dtype)


@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        ((3, 3, 2, 4), {"feature_group_count": 2}),
        ((3, 3, 1, 8), {"feature_group_count": 4}),
        ((3, 3, 1, 4), {"feature_group_count": 4, "rhs_dilation": (2, 2)}),
    ],
    ids=["grouped", "multiplier", "dilated"],
)
def test_other_grouped_convolutions_are_left_alone(kernel, options):
    arguments = np.ones((2, 7, 7, 4), np.float32), np.ones(kernel, np.float32)
    assert not is_fused(convolution("SAME", (1, 1), **options), *arguments)


@pytest.mark.parametrize(
    ("forward", "channels"),
    [
        (stack("SAME", nnx.gelu), 1),
        (stack("SAME", nnx.relu6), 1),
        (stack("SAME", None, pool_padding="SAME"), 1),
        (stack("SAME", None, strides=(2, 2)), 1),
        (stack("SAME", None), 32),
    ],
    ids=["gelu", "custom", "padded pool", "strided", "wide"],
)
def test_other_forms_are_left_alone(forward, channels):
    shapes = (2, 7, 7, channels), (3, 3, channels, 4), (4,)
    assert not is_fused(forward, *(np.ones(shape, np.float32) for shape in shapes))


@pytest.mark.slow
def test_a_model_passes_parity_with_the_interpreter_which_has_no_fast_path():
    short = "pipeline.steps=1 pipeline.operators=none pipeline.reference.device=interpreter"
    assert train(f"{TINY} pipeline=parity device=cpu {short}").metrics["parity/gradient"] < 1e-5
