"""Half precision keeps long sums in float32."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ropeway.devices.precision import DTYPES, with_wide_sums
from tests.support.driving import train


@pytest.mark.parametrize("is_interpreted", [False, True])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_the_gradients_of_a_bias_and_of_a_lookup_count_every_term(precision, is_interpreted):
    def layer(table, bias):
        return table[np.zeros(8192, int)] + bias

    operands = jnp.zeros((2, 3), DTYPES[precision]), jnp.zeros(3, DTYPES[precision])
    output, pull_back = jax.vjp(layer, *operands)
    backward = jax.jit(lambda dy: with_wide_sums(lambda: pull_back(dy), precision))
    with jax.disable_jit(is_interpreted):
        of_table, of_bias = backward(jnp.ones_like(output))
    assert of_table.tolist() == [[8192] * 3, [0] * 3]
    assert of_bias.tolist() == [8192] * 3


@pytest.mark.slow
def test_a_segmentation_head_gets_its_bias_gradient_in_bf16():
    images = np.random.default_rng(0).integers(256, size=(8, 32, 32, 3), dtype="u1")
    np.savez("masks.npz", x=images, y=images[..., 0] // 64)
    data = "dataset=npz dataset.path=masks.npz dataset.val_fraction=0 dataset.test_fraction=0"
    model = "model=unet model.levels=1 train.batch_size=8 train.precision=bf16"
    run = train(f"{data} {model} pipeline=parity pipeline.operators=none pipeline.steps=1")
    assert run.tags["parity.verdict"] == "ok"
