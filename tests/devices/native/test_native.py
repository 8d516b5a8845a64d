"""The CPU's native kernels, against XLA's, and what happens where they cannot be had."""

import functools
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from ropeway.devices.agreement import relative_error
from ropeway.devices.native import library
from ropeway.devices.native.rewrite import with_native_kernels
from ropeway.disk_cache import cache_folder
from ropeway.models.attention import fused_attention
from ropeway.pipelines.data.fields.preprocessing import Preprocessing
from ropeway.pipelines.training.network import Network
from tests.support.driving import ROOT, TINY, needs, ropeway, runs, stage, train, wait_for
from tests.support.matching import largest_difference

RESNET = f"{TINY} model=resnet20 model.blocks=[1,1] model.width=16 train.steps=4"
LAYOUT = "NHWC", "HWIO", "NHWC"
NO_COMPILER = {"CXX": "no-such-compiler", "ROPEWAY_CACHE": "empty"}
pairs = lambda low, high: st.tuples(st.integers(low, high), st.integers(low, high))  # noqa: E731


@pytest.fixture(autouse=True, scope="module")
def _loaded():
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        pytest.skip("the native kernels are for Linux on x86")
    try:
        library.loaded()
    except library.Unavailable as error:
        needs(False, f"the native kernels: {error}")


def natively(function):
    return lambda *operands: with_native_kernels(lambda: function(*operands))


def value_and_gradients(function, operands, cotangent):
    def both(operands, cotangent):
        value, backward = jax.vjp(function, *operands)
        return value, backward(cotangent)

    lowered = jax.jit(both).lower(operands, cotangent)
    return lowered.compile()(operands, cotangent), lowered.as_text()


@pytest.mark.slow
@settings(max_examples=120)
@given(
    batch=st.sampled_from([1, 3, 13]),
    size=pairs(1, 19),
    channels=st.tuples(*[st.sampled_from([1, 3, 8, 17, 40])] * 2),
    groups=st.sampled_from([1, 1, 2, 9]),
    window=pairs(1, 5),
    strides=pairs(1, 3),
    dilation=st.one_of(st.just((1, 1)), pairs(1, 3)),
    padding=st.one_of(st.sampled_from(["SAME", "VALID"]), st.tuples(pairs(0, 2), pairs(0, 2))),
)
def test_a_convolution_and_its_gradients_are_xlas(
    batch, size, channels, groups, window, strides, dilation, padding
):
    def convolution(x, kernel):
        return jax.lax.conv_general_dilated(
            x, kernel, strides, padding, None, dilation, LAYOUT, groups
        )

    # Small whole numbers, so that no sum is rounded.
    random, (inputs, outputs) = np.random.default_rng(0), channels
    shapes = (batch, *size, inputs * groups), (*window, inputs, outputs * groups)
    operands = [random.integers(-3, 4, shape).astype("f4") for shape in shapes]
    cotangent = random.integers(-3, 4, jax.eval_shape(convolution, *operands).shape).astype("f4")
    ours, text = value_and_gradients(natively(convolution), operands, cotangent)
    assume(text.count("@ropeway_convolution") == 3)
    theirs, _ = value_and_gradients(convolution, operands, cotangent)
    jax.tree.map(np.testing.assert_array_equal, ours, theirs)


@pytest.mark.slow
@settings(max_examples=25)
@given(
    size=pairs(3, 12),
    channels=st.sampled_from([1, 8, 19]),
    window=pairs(1, 3),
    strides=pairs(1, 3),
    padding=st.sampled_from(["SAME", "VALID"]),
)
def test_max_pooling_is_xlas_even_where_maxima_tie(size, channels, window, strides, padding):
    def pool(x):
        return nnx.max_pool(x, window, strides, padding)

    random = np.random.default_rng(0)
    x = random.integers(-3, 1, (3, *size, channels)).astype("f4")
    cotangent = random.integers(1, 9, jax.eval_shape(pool, x).shape).astype("f4")
    ours, text = value_and_gradients(natively(pool), [x], cotangent)
    assert "@ropeway_pooling_gradient" in text
    jax.tree.map(np.testing.assert_array_equal, ours, value_and_gradients(pool, [x], cotangent)[0])
    with_nans = jax.jit(natively(pool))(np.where(x == -2, np.nan, x))
    np.testing.assert_array_equal(np.isnan(with_nans), pool(np.float32(x == -2)))


@pytest.mark.slow
@pytest.mark.parametrize(("window", "stride", "dilation"), [(3, 1, 1), (5, 2, 1), (7, 1, 2)])
def test_a_depthwise_kernels_gradient_is_xlas(window, stride, dilation):
    def convolution(x, kernel):
        options = (stride,) * 2, "SAME", None, (dilation,) * 2, LAYOUT, 19
        return jax.lax.conv_general_dilated(x, kernel, *options)

    assert_same_on_whole_numbers(convolution, (18, 14, 15, 19), (window, window, 1, 19))


@pytest.mark.slow
@settings(max_examples=20)
@given(
    batch=st.sampled_from([8, 16, 35]),
    size=pairs(6, 15),
    channels=st.tuples(st.sampled_from([1, 3, 8]), st.sampled_from([1, 6, 16, 40])),
    window=pairs(1, 5),
    padding=st.one_of(st.sampled_from(["SAME", "VALID"]), st.tuples(pairs(0, 2), pairs(0, 2))),
)
def test_a_narrow_convolution_with_its_pooling_is_xlas_even_where_maxima_tie(
    batch, size, channels, window, padding
):
    def layers(x, kernel):
        y = jax.lax.conv_general_dilated(x, kernel, (1, 1), padding, None, None, LAYOUT)
        return nnx.max_pool(y, (2, 2), (2, 2))

    shapes = (batch, *size, channels[0]), (*window, *channels)
    assert "@ropeway_conv_pool_input_gradient" in assert_same_on_whole_numbers(layers, *shapes)


def assert_same_on_whole_numbers(function, *shapes, dtype="f4"):
    """The sums are exact in float32, and both sides round them once."""
    random = np.random.default_rng(0)
    operands = [random.integers(-3, 4, shape).astype(dtype) for shape in shapes]
    cotangent = random.integers(-3, 4, jax.eval_shape(function, *operands).shape).astype(dtype)
    ours, text = value_and_gradients(natively(function), operands, cotangent)
    assert "@ropeway_" in text
    wide = jax.tree.map(lambda x: x.astype("f4"), (operands, cotangent))
    for found, exact in zip(
        *map(jax.tree.leaves, (ours, value_and_gradients(function, *wide)[0])), strict=True
    ):
        np.testing.assert_array_equal(found, exact.astype(dtype))
    return text


def check_bfloat16():
    """Runs in a process whose oneDNN is not held to AVX2."""
    random, is_native = np.random.default_rng(0), library.loaded().computes_in_bfloat16()
    assert is_native == ("avx512_bf16" in Path("/proc/cpuinfo").read_text())
    for _ in range(8):
        batch, side, window, stride = map(random.choice, ([1, 5], [6, 9], [2, 3], [1, 2]))
        inputs, outputs, groups = map(random.choice, ([1, 3, 16, 35], [1, 8, 33], [1, 1, 4]))
        convolution = functools.partial(
            jax.lax.conv_general_dilated,
            window_strides=(stride, stride),
            padding="SAME",
            dimension_numbers=LAYOUT,
            feature_group_count=groups,
        )
        shapes = (batch, side, 7, inputs * groups), (window, window, inputs, outputs * groups)
        assert_same_on_whole_numbers(convolution, *shapes, dtype=jnp.bfloat16)
    for rows, inputs, outputs in [(2, 2, 2), (3, 17, 5), (67, 130, 77), (9, 1100, 33)] * is_native:
        shapes = (1, rows, inputs), (inputs, outputs)
        assert_same_on_whole_numbers(jnp.dot, *shapes, dtype=jnp.bfloat16)
        tied = shapes[0], shapes[1][::-1]
        assert_same_on_whole_numbers(lambda x, y: jnp.dot(x, y.T), *tied, dtype=jnp.bfloat16)


@pytest.mark.slow
def test_convolutions_and_dense_layers_in_bfloat16_round_once():
    script = f"from {__name__} import check_bfloat16; check_bfloat16()"
    variables = os.environ | {"ONEDNN_MAX_CPU_ISA": "ALL"}
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, env=variables, check=True)


@pytest.mark.slow
@settings(max_examples=30)
@given(
    length=st.sampled_from([1, 5, 16, 37, 65]),
    size=st.sampled_from([3, 16, 40]),
    heads=st.sampled_from([(1, 1), (3, 3), (6, 2)]),
    is_causal=st.booleans(),
    seen=st.sampled_from([None, 0.1, 0.6]),  # at 0.1, some queries see nothing
    dtype=st.sampled_from([jnp.float32, jnp.float32, jnp.bfloat16, jnp.float16]),
)
def test_attention_and_its_gradients_are_jaxs(length, size, heads, is_causal, seen, dtype):
    random = np.random.default_rng(0)
    mask = seen and random.random((2, 1, length, length)) < seen
    shapes = [(2, length, heads[n], size) for n in (0, 1, 1, 0)]
    *operands, cotangent = (random.normal(0, 2, shape).astype(dtype) for shape in shapes)
    function = functools.partial(fused_attention, mask=mask, is_causal=is_causal)
    ours, text = value_and_gradients(natively(function), operands, cotangent)
    assert "@ropeway_attention_gradient" in text
    wide = jax.tree.map(lambda x: x.astype("f4"), (operands, cotangent))
    theirs, _ = value_and_gradients(function, *wide)
    for found, expected in zip(*map(jax.tree.leaves, (ours, theirs)), strict=True):
        assert relative_error(found, expected, floor=1) < max(jnp.finfo(dtype).eps, 1e-5)


def test_a_function_with_kernels_can_be_mapped():
    heads = np.random.default_rng(0).normal(size=(3, 2, 1, 5, 2, 8)).astype("f4")
    found, expected = (jax.vmap(x)(*heads) for x in (natively(fused_attention), fused_attention))
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_attention_passes_a_nan_on():
    heads = np.ones((3, 1, 20, 2, 8), "f4")
    heads[1, 0, 18, 1, 0] = np.nan
    function = functools.partial(fused_attention, is_causal=True)
    expected = np.isnan(function(*heads))
    np.testing.assert_array_equal(np.isnan(jax.jit(natively(function))(*heads)), expected)


class Normed(nnx.Module):
    def __init__(self, channels, after, rngs):
        self.norm, self.after = nnx.BatchNorm(channels, rngs=rngs), after

    def __call__(self, x):
        return self.after(self.norm(x), jnp.cos(x))


AFTER = {
    "nothing": lambda y, _: y,
    "relu": lambda y, _: nnx.relu(y),
    "residual": lambda y, other: nnx.relu(other + y),
    "used twice": lambda y, other: nnx.relu(y + other) * y,
    "relu6": lambda y, _: nnx.relu6(y),
    "relu6 of a residual": lambda y, other: nnx.relu6(y + 3 * other),
    "broadcast": lambda y, other: nnx.relu(y + other[:1]),
}


@pytest.mark.slow
@settings(max_examples=40)
@given(
    rows=st.sampled_from([(7,), (3, 5), (2, 3, 5), (5, 31, 33)]),
    channels=st.sampled_from([1, 3, 16, 300]),
    after=st.sampled_from(list(AFTER)),
    training=st.booleans(),
    precision=st.sampled_from(["fp32", "fp32", "bf16"]),
)
def test_batch_norm_its_statistics_and_its_gradients_are_flaxs(
    rows, channels, after, training, precision
):
    # In bf16, only one side rounds before a residual, which moves some values across the kink.
    assume(precision == "fp32" or after in ("nothing", "relu"))
    network, random = (
        Network(lambda rngs: Normed(channels, AFTER[after], rngs), lambda x: x, precision),
        np.random.default_rng(0),
    )
    weights = jax.tree.map(lambda x: random.uniform(0.5, 2, x.shape).astype("f4"), network.shapes)
    x, cotangent = random.normal(0.5, 2, (2, *rows, channels)).astype("f4")

    def forward(params, x):
        given = weights._replace(params=params)
        done = network.call(lambda model, x: model(x), given, x, training=training)
        return done.result, jax.lax.stop_gradient(done.statistics)

    arguments = (weights.params, x), (cotangent, weights.statistics)
    ours, text = value_and_gradients(natively(forward), *arguments)
    assert "@ropeway_batch_norm_gradient_sums" in text
    theirs, _ = value_and_gradients(forward, *arguments)
    tolerance = {"fp32": 1e-3, "bf16": 2e-2}[precision]
    for found, expected in zip(*map(jax.tree.leaves, (ours, theirs)), strict=True):
        assert np.linalg.norm(found - expected) <= tolerance * np.linalg.norm(expected) + 1e-5


@pytest.mark.parametrize("x", [np.arange(12).reshape(4, 3) * (1 + 2j), np.zeros((0, 3))])
def test_batch_norm_of_complex_numbers_or_of_nothing_is_left_to_flax(x):
    def build(rngs):
        return nnx.BatchNorm(3, use_running_average=True, rngs=rngs)

    def forward():
        return network.call(lambda model, _: model(jnp.asarray(x)), weights, np.ones((1, 3))).result

    network = Network(build, Preprocessing((3,), (3,), kind="tokens", dtype="float32"))
    weights = network.initial_weights(0)
    np.testing.assert_allclose(with_native_kernels(forward), build(nnx.Rngs(0))(x), rtol=1e-6)


@pytest.mark.slow
def test_a_library_that_was_cut_short_is_compiled_again():
    files = list(shutil.copytree(cache_folder("native"), Path("cache/native")).rglob("*.so"))
    assert files
    for file in files:
        os.truncate(file, 100_000)
    assert "kernels: oneDNN" in ropeway("devices device=cpu", env={"ROPEWAY_CACHE": "cache"}).stdout


@pytest.mark.slow
def test_the_kernels_are_used_without_a_cache_that_cannot_be_written():
    Path("a-file").touch()
    assert (
        "kernels: oneDNN" in ropeway("devices device=cpu", env={"ROPEWAY_CACHE": "a-file"}).stdout
    )


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_resnet_calls_one_kernel_for_each_norm_with_its_residual_and_relu(precision):
    with stage(f"{RESNET} train.precision={precision}") as built:
        built.trainer.compile()
        text = built.trainer.program._call.as_text()
    layers = sum(kind is nnx.BatchNorm for kind in built.assembly.network.kinds.values())
    assert text.count('target="ropeway_batch_norm_apply"') == layers == 6
    applied = [line for line in text.splitlines() if '"ropeway_batch_norm_apply"' in line]
    assert (" convolution(" in text, sum("floor = 0.0" in x for x in applied)) == (False, 5)


def test_a_shape_at_which_onednn_would_overwrite_memory_is_left_to_xla():
    with stage(f"{RESNET} model.width=5") as built:  # a shortcut of 1×1, with stride 2
        built.trainer.compile()
        assert "stablehlo.convolution" in built.trainer.program.listings()["stablehlo.txt"]


def thread_count():
    return len([*Path("/proc/self/task").iterdir()])


@pytest.mark.slow
def test_it_trains_as_xla_does_with_the_same_bits_each_time_and_no_further_threads():
    plain = train(f"{RESNET} device.native=false")
    threads = thread_count()
    first, second = train(RESNET), train(RESNET)
    wait_for(lambda: thread_count() <= threads, 10)  # those of a run may still be ending
    assert (first.tags["device.kernels"], plain.tags["device.kernels"]) == ("oneDNN 3.2", "default")
    assert first.tags["weights.sha256"] == second.tags["weights.sha256"]
    assert 0 < largest_difference(first.weights, plain.weights) < 1e-5
    served = (first.journal.artifacts / "model/data/forward.stablehlo").read_bytes()
    assert b"ropeway_" not in served


@pytest.mark.slow
def test_parity_holds_against_plain_xla():
    run = train(f"{RESNET} pipeline=parity pipeline.operators=short")
    assert run.tags["parity.verdict"] == "ok"
    assert run.metrics["parity/gradient"] > 0  # as it would not be against itself


@pytest.mark.slow
def test_without_a_compiler_a_run_goes_on_and_says_that_its_kernels_changed(mlflow):
    ropeway(RESNET)
    resumed = ropeway("resume latest train.steps=6", env=NO_COMPILER)
    assert "The kernels changed from oneDNN 3.2 to default" in resumed.stderr
    tags = runs(mlflow)[0].data.tags
    assert (tags["device.kernels"], tags["identity.mixed"]) == ("default", "kernels")
    listed = " ".join(ropeway("devices device=cpu", env=NO_COMPILER).stdout.split())
    assert "there is no compiler no-such-compiler. Install g++" in listed


@pytest.mark.slow
def test_a_trial_is_not_reused_with_other_kernels(mlflow):
    ropeway(sweep := f"-m {TINY} model=mlp train.steps=1 seed=range(1)")
    assert "kernels changed" in ropeway(f"{sweep} pipeline.dry_run=true", env=NO_COMPILER).stdout
