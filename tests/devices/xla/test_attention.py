"""Which calls of attention a target replaces by a kernel of its own."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn

from ropeway.devices.graph.attention import causality_of, dot_product_attention
from ropeway.devices.precision import matmul_precision
from ropeway.devices.xla.nvidia import with_fused_attention

OPTIONS = "is_causal", "scale", "local_window_size"
attention = jax.jit(jax.nn.dot_product_attention, static_argnames=OPTIONS)
HONOURS_WINDOWS = pytest.mark.skipif(
    jax.__version_info__ < (0, 9), reason="this JAX may ignore a window that has no other mask"
)


def operands(dtype="float32", size=8, length=6):
    return [jax.ShapeDtypeStruct((2, length, heads, size), dtype) for heads in (4, 2, 2)]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, False),
        ({"is_causal": True}, True),
        ({"is_causal": True, "scale": 1.0}, None),
        pytest.param({"local_window_size": 2}, None, marks=HONOURS_WINDOWS),
        ({"is_causal": True, "local_window_size": 2}, None),
        ({"mask": np.eye(6, dtype=bool)}, None),
        ({"mask": np.ones((2, 1, 6, 6), bool)}, False),
        ({"bias": np.ones((2, 1, 6, 6), np.float32)}, None),
    ],
)
@pytest.mark.parametrize("precision", ["fp32", "tf32"])
def test_only_plain_causal_and_masked_attention_are_recognised(options, expected, precision):
    with matmul_precision(precision):
        (call,) = jax.make_jaxpr(functools.partial(attention, **options))(*operands()).eqns
    assert causality_of(call) is expected


@pytest.mark.parametrize(
    ("dtype", "size", "length", "is_fused"),
    [
        ("bfloat16", 8, 6, True),
        ("bfloat16", 6, 6, False),
        ("bfloat16", 8, 65, True),  # a ViT's patches and its class token
        ("float32", 8, 6, False),
    ],
)
@pytest.mark.parametrize("is_masked", [False, True])
def test_a_gpu_traces_cudnns_attention_where_that_takes_the_operands(
    dtype, size, length, is_fused, is_masked, monkeypatch
):
    # There is no card here to answer these three, and the kernel is traced but never run.
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91_000)
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda wanted: wanted <= "8.0")
    monkeypatch.setattr(cudnn, "is_cuda_compute_capability_equal", lambda _: False)

    def loss(*heads):
        mask = jnp.ones((2, 1, length, length), bool) if is_masked else None
        block = jax.checkpoint(functools.partial(attention, mask=mask, is_causal=not is_masked))
        return with_fused_attention(lambda: block(*heads)).astype(jnp.float32).sum()

    text = str(jax.make_jaxpr(jax.grad(loss, (0, 1, 2)))(*operands(dtype, size, length)))
    is_fused &= not is_masked
    assert ("dot_product_attention_bwd" in text, "dot_general" in text) == (is_fused, not is_fused)


def test_a_gpus_long_masked_attention_in_fp32_keeps_all_its_bits():
    def forward(*heads):
        with matmul_precision("fp32"):
            return attention(*heads, mask=jnp.ones((2, 1, 512, 512), bool)).sum()

    gradient = jax.grad(lambda *heads: with_fused_attention(lambda: forward(*heads)), (0, 1, 2))
    text = str(jax.make_jaxpr(gradient)(*operands(length=512)))
    assert text.count("(Precision.HIGHEST, Precision.HIGHEST)") == text.count("dot_general[") > 5


@pytest.mark.parametrize("is_causal", [False, True])
def test_the_position_that_is_added_for_cudnn_changes_no_result_or_gradient(is_causal, monkeypatch):
    def by_xla(*operands, implementation, **options):
        assert operands[0].shape[1] % 2 == 0
        return dot_product_attention(*operands, **options)

    monkeypatch.setattr("ropeway.devices.xla.nvidia.dot_product_attention", by_xla)
    random = np.random.default_rng(0)
    heads = [random.normal(size=x.shape).astype("f4") for x in operands(length=5)]
    options = {"is_causal": is_causal}

    def padded(*heads):
        return with_fused_attention(lambda: attention(*heads, **options))

    def results(function):
        output, pull_back = jax.vjp(function, *heads)
        return output, *pull_back(heads[0])

    assert " pad[" in str(jax.make_jaxpr(padded)(*heads))
    expected = results(functools.partial(attention, **options))
    for pair in zip(results(padded), expected, strict=True):
        np.testing.assert_allclose(*pair, atol=1e-5)
