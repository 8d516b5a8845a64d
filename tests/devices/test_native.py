"""The CPU's native kernels, against XLA's, and what happens where they cannot be had."""

import os
import platform
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from ropeway.devices.native import library
from ropeway.devices.native.rewrite import with_native_kernels
from ropeway.disk_cache import cache_folder
from ropeway.pipelines.data.fields.preprocessing import Preprocessing
from ropeway.pipelines.training.network import Network
from tests.driving import TINY, needs, ropeway, runs, stage, train, wait_for
from tests.matching import largest_difference

RESNET = f"{TINY} model=resnet20 model.blocks=[1,1] model.width=16 train.steps=4"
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
        layout = "NHWC", "HWIO", "NHWC"
        return jax.lax.conv_general_dilated(
            x, kernel, strides, padding, None, dilation, layout, groups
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
    "broadcast": lambda y, other: nnx.relu(y + other[:1]),
}


@pytest.mark.slow
@settings(max_examples=30)
@given(
    rows=st.sampled_from([(7,), (3, 5), (2, 3, 5), (5, 31, 33)]),
    channels=st.sampled_from([1, 3, 16, 300]),
    after=st.sampled_from(list(AFTER)),
    training=st.booleans(),
)
def test_batch_norm_its_statistics_and_its_gradients_are_flaxs(rows, channels, after, training):
    network, random = (
        Network(lambda rngs: Normed(channels, AFTER[after], rngs), lambda x: x),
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
    for found, expected in zip(*map(jax.tree.leaves, (ours, theirs)), strict=True):
        assert np.linalg.norm(found - expected) <= 1e-3 * np.linalg.norm(expected) + 1e-5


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


def test_a_resnet_calls_one_kernel_for_each_norm_with_its_residual_and_relu():
    with stage(RESNET) as built:
        built.trainer.compile()
        text = built.trainer.program._call.as_text()
    layers = sum(kind is nnx.BatchNorm for kind in built.assembly.network.kinds.values())
    assert text.count('target="ropeway_batch_norm_apply"') == layers == 6
    assert (" convolution(" in text, text.count("relu = true")) == (False, 5)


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
