"""Published weights in our networks, and what of them learns."""

import os
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file
from sklearn.datasets import load_sample_images

from ropeway.errors import UserError
from ropeway.pipelines.trained.pretrained import from_published
from tests.support.driving import ROOT, TINY, assembly_of, needs, train

SMALL_RESNET = f"{TINY} model=resnet20 model.blocks=[1,1] model.width=4 train.steps=3"


@pytest.fixture(scope="module")
def timm(tmp_path_factory):
    needs((python := ROOT / ".venv-oracles/bin/python").exists(), "timm: run `make install`")
    folder = tmp_path_factory.mktemp("timm")
    photos = np.stack([image[100:324, 200:424] for image in load_sample_images().images])
    np.save(folder / "photos.npy", photos)
    command = [python, ROOT / "tests/support/oracles/timm_oracle.py", folder]
    quiet = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"}
    done = subprocess.run(command, env=quiet, capture_output=True, text=True)
    needs(not done.returncode, f"the Hugging Face hub: {done.stderr[-1000:]}")
    return folder


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize(
    ("model", "weights"),
    [
        ("resnet18", "timm/resnet18.a1_in1k"),
        ("resnet50", "true"),
        ("vit", "true"),
        ("mobilenet_v2", "{}/mobilenet/model.safetensors"),
    ],
)
def test_the_logits_are_timms(timm, model, weights):
    imagenet = "dataset.shape=[224,224,3] dataset.classes=1000 dataset.train_size=2 dataset.fill=0"
    assembly = assembly_of(
        f"{TINY} {imagenet} model={model} model.pretrained={weights.format(timm)}"
    )
    forward = jax.jit(assembly.network.apply)
    ours = forward(assembly.weights(), np.load(timm / "photos.npy") / np.float32(255))
    theirs = np.load(timm / f"{model}.npy")
    print(f"{model}: {np.abs(ours - theirs).max():.1e}")
    assert np.abs(theirs[0] - theirs[1]).max() > 0.1
    np.testing.assert_allclose(ours, theirs, atol=1e-3, rtol=0)


def test_resnet20_has_the_published_size():
    assert (
        assembly_of(f"{TINY} dataset.shape=[32,32,3] model=resnet20").network.parameter_count
        == 272_474
    )


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    run = train(f"{SMALL_RESNET} tracking.dir={tmp_path_factory.mktemp('first')}")
    return run.weights, f"model.pretrained={run.journal.artifacts / 'weights.safetensors'}"


@pytest.mark.slow
def test_other_classes_get_a_new_head_and_a_frozen_body_keeps_every_bit(first):
    before, pretrained = first
    other = "dataset.classes=3 dataset.shape=[12,12,3] optimizer.weight_decay=0.1"
    run = train(f"{SMALL_RESNET} {pretrained} {other} model.freeze=body")
    assert run.weights["head.kernel"].shape == (8, 3)
    assert np.abs(run.weights["head.bias"]).max() > 0
    for name in [name for name in before if name.startswith("body.")]:
        np.testing.assert_array_equal(run.weights[name], before[name])


@pytest.mark.slow
def test_the_same_classes_keep_the_head_and_a_pattern_scales_the_step(first):
    before, pretrained = first
    step = f"{SMALL_RESNET} {pretrained} optimizer=sgd optimizer.lr=1 train.steps=1"
    whole, scaled = train(step).weights, train(step + " 'model.lr_scale={*.stem:0.25}'").weights
    for name, share in ("body.stem.conv.kernel", 0.25), ("head.kernel", 1):
        moved = whole[name] - before[name]
        assert 0 < np.abs(moved).max() < np.abs(before[name]).max()
        np.testing.assert_allclose(scaled[name] - before[name], share * moved, atol=1e-6)


def test_weights_that_do_not_fit_are_listed_with_both_shapes(first):
    with pytest.raises(UserError) as refusal:
        train(f"{SMALL_RESNET} {first[1]} model.width=6")
    assert "body.stem.conv.kernel is 3×3×1×4 in the file and 3×3×1×6 in the model" in str(
        refusal.value
    )
    assert "body.stages.1.0.shortcut.norm.var is 8 in the file and 12" in str(refusal.value)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model.pretrained=true", "no usual weights"),
        ("model.pretrained=gone.safetensors", "No such file"),
        ("model.pretrained=old.pth", "are never opened"),
        ("model.pretrained=other.safetensors", "stray.weight is 2 in the file and absent"),
        ("model.freeze=[bdy]", "fits no layer. The layers are body.stages.0"),
        ("'model.freeze=[*]'", "no parameter to train"),
    ],
)
def test_mistakes(overrides, message):
    Path("old.pth").write_bytes(b"\x80\x02}q\x00.")
    save_file({"stray.weight": np.zeros(2, np.float32)}, "other.safetensors")
    with pytest.raises(UserError, match=message):
        train(f"{SMALL_RESNET} {overrides}")


def test_a_bare_file_says_that_its_inputs_are_a_guess():
    save_file({"stray.weight": np.zeros(2, np.float32)}, weights := Path("model.safetensors"))
    assert from_published(weights, "mine", accept=len).is_guessed
    Path("config.json").write_text('{"pretrained_cfg": {"input_size": [3, 96, 64]}}')
    assert not from_published(weights, "mine", accept=len).is_guessed


def test_timms_card_gives_the_preprocessing_or_says_where_it_is_broken():
    save_file({"stray.weight": np.zeros(2, np.float32)}, weights := Path("model.safetensors"))
    card = '{"pretrained_cfg": {"input_size": [3, 96, 64], "mean": [0.1, 0.2, 0.3]}}'
    Path("config.json").write_text(card, encoding="utf-8-sig")
    found = from_published(weights, "mine", accept=len).schema.preprocessing
    assert (found.input_shape, found.mean) == ((96, 64, 3), (0.1, 0.2, 0.3))
    Path("config.json").write_text(card.replace("]}}", "],\n}}"))
    with pytest.raises(UserError, match=r"config\.json is not valid JSON .* line [12]"):
        from_published(weights, "mine", accept=len)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "device"),
    [
        (
            "resnet18 model.blocks=[1,1] model.width=8",
            "mindspore_cpu device.threads=1 parallel=data",
        ),
        ("resnet50 model.blocks=[2,1] model.width=4", "openvino"),
    ],
)
def test_the_new_models_pass_parity(model, device):
    small = "dataset.shape=[64,64,3] train.batch_size=8 pipeline.steps=2 pipeline.operators=none"
    run = train(f"{TINY} pipeline=parity {small} model={model} device={device}")
    assert run.tags["parity.verdict"] == "ok"
