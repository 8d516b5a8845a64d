"""LoRA: what trains, what is stored, and that merging changes no result."""

import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

from ropeway.conf.schema import LoraConfig
from ropeway.errors import UserError
from ropeway.pipelines.trained import adapters, checkpoints, weights_file
from ropeway.pipelines.trained.base import Base
from tests.support import texts
from tests.support.driving import TINY, stage, train

LORA = "model=gpt model.pretrained=llama model.lora.rank=2 optimizer=adamw optimizer.lr=0.02"


class Squashed(nnx.Linear):
    def __call__(self, x):
        return nnx.tanh(super().__call__(x))


class Mixed(nnx.Module):
    """Each kind of linear layer: plain, with several axes, and stacked for a scan. And another."""

    def __init__(self, rngs):
        self.attention = nnx.MultiHeadAttention(2, 6, 4, decode=False, rngs=rngs)
        self.stack = nnx.vmap(lambda key: nnx.Linear(6, 6, rngs=nnx.Rngs(key)))(
            jax.random.split(rngs.params(), 3)
        )
        self.across = nnx.LinearGeneral(5, (2, 3), axis=1, rngs=rngs)
        self.last = Squashed(3, 3, rngs=rngs)

    def __call__(self, x):
        layer_by_layer = nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)
        return self.last(self.across(layer_by_layer(self.attention(x), self.stack)))


def named(model):
    return {".".join(map(str, path)): x for path, x in nnx.to_flat_state(nnx.state(model))}


@pytest.mark.slow
def test_adapters_start_as_nothing_and_merge_into_any_linear_layer():
    plain, adapted = Mixed(nnx.Rngs(0)), Mixed(nnx.Rngs(0))
    adapters.adapt(adapted, lora := LoraConfig(rank=2, alpha=1), jax.random.key(1))
    draw = np.random.RandomState(0)
    x = draw.normal(size=(4, 5, 6)).astype(np.float32)
    np.testing.assert_array_equal(adapted(x), before := plain(x))

    ups = [variable for name, variable in named(adapted).items() if name.endswith("adapter_up")]
    for variable in ups:
        variable[...] = draw.normal(size=variable.shape).astype(np.float32)
    arrays = {name: np.asarray(variable[...]) for name, variable in named(adapted).items()}
    names = [name for name in arrays if not adapters.is_adapter(name)]
    merged = dict(zip(names, adapters.merged(arrays, lora, names), strict=True))
    assert (len(ups), merged.keys()) == (6, named(plain).keys())
    for name, variable in named(plain).items():
        variable[...] = merged[name]
    np.testing.assert_allclose(adapted(x), plain(x), atol=1e-5)
    assert np.abs(plain(x) - before).max() > 0.1


@pytest.mark.slow
def test_only_the_chosen_adapters_have_gradients_moments_and_a_place_in_the_files():
    arrays = texts.write_llama()
    chosen = "'model.lora.layers=[*.query,blocks.1.mlp]' train.ema=0.9 train.accumulate=2"
    overrides = f"{texts.write_prose()} {LORA} {chosen} train.steps=3 task=language_model"
    layers = ["0.attention.query", "1.attention.query", "1.mlp.gate", "1.mlp.up", "1.mlp.down"]
    expected = {f"blocks.{x}.adapter_{side}" for x in layers for side in ("down", "up")}
    run = train(overrides := f"{overrides} task.sample_tokens=0")
    assert run.weights.keys() == expected
    assert all(x.any() for x in run.weights.values())

    with stage(overrides) as built:
        step, base = built.trainer.step, built.assembly.start.base
    shapes = step.state_shapes()
    gradients = jax.eval_shape(lambda *x: step.gradients(*x)[0], shapes, *built.batches.first())
    assert gradients[0].total.keys() == shapes.optimizer[-1][0].mu.keys() == expected

    (file,) = (run.journal.artifacts / "checkpoints").iterdir()
    assert (
        checkpoints.load([file], shapes, base).state.weights.params.keys()
        == shapes.weights.params.keys()
    )
    other = Base(jax.tree.map(lambda x: x + 1, base.weights))
    with pytest.raises(UserError, match=f"hash {run.tags['weights.base_sha256'][:12]}, and those"):
        checkpoints.load([file], shapes, other)
    stored = load_file(_unpacked(file) / "arrays.safetensors")
    assert not [name for name in stored if name.endswith(("kernel", "scale", "embedding"))]

    files = weights_file.beside(run.journal.artifacts / "weights.safetensors")
    whole = weights_file.read(files, "the run")
    np.testing.assert_array_equal(whole.arrays["head.kernel"], arrays["lm_head.weight"].T)
    (run.journal.artifacts / "base.safetensors").write_bytes(b"")
    with pytest.raises(UserError, match=r"needs the base\.safetensors with the hash"):
        weights_file.read(files, "the run")


def _unpacked(file):
    shutil.unpack_archive(file, "checkpoint")
    return Path("checkpoint").resolve()


@pytest.mark.slow
def test_a_new_head_trains_whole_and_batch_norm_keeps_its_statistics():
    model = f"{TINY} model=resnet_block model.channels=4 train.steps=2"
    first = train(model)
    pretrained = f"model.pretrained={first.journal.artifacts / 'weights.safetensors'}"
    run = train(f"{model} {pretrained} dataset.classes=3 model.lora.rank=2")
    assert run.weights.keys() == {
        f"head.{x}" for x in ("kernel", "bias", "adapter_down", "adapter_up")
    }
    assert run.weights["head.bias"].any()
    base = load_file(run.journal.artifacts / "base.safetensors")
    assert base.keys() == first.weights.keys() - {"head.kernel", "head.bias"}
    for name, x in base.items():
        np.testing.assert_array_equal(x, first.weights[name])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model.lora.rank=2 model.lora.layers=conv1", "has conv1, which fits no layer. .* dense1"),
        ("model.lora.alpha=16", "no rank. Add model.lora.rank=8"),
        ("model.lora.rank=0", "model.lora.rank"),
    ],
)
def test_mistakes(overrides, message):
    with pytest.raises(UserError, match=message):
        train(f"{TINY} {overrides}")
