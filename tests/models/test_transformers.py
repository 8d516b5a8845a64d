"""The GPT and the ViT against their arithmetic in NumPy, and the files that they load."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file
from scipy.special import erf, softmax

from ropeway.errors import UserError
from ropeway.models.gpt import Gpt
from ropeway.models.vit import Vit
from ropeway.pipelines.data.fields.sampling import Sampling, generate_tokens
from ropeway.pipelines.tasks.decoding import decoder_of
from tests.support import texts
from tests.support.driving import TINY, assembly_of, stage

LLAMA = "model=gpt model.pretrained=llama"
QWEN = {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"]}
TOKENS = np.random.RandomState(0).randint(260, size=(2, 16), dtype=np.int32)


@pytest.mark.parametrize(("tied", "shards"), [(False, 1), (True, 3)])
def test_a_llama_folder_gives_the_logits_of_its_arithmetic(tied, shards):
    arrays = texts.write_llama(shards=shards, tie_word_embeddings=tied)
    assembly = assembly_of(f"{texts.write_prose()} {LLAMA}")
    found = jax.jit(assembly.network.apply)(assembly.weights(), TOKENS)
    expected = [texts.llama_logits(arrays, texts.CONFIG, row) for row in TOKENS]
    np.testing.assert_allclose(found, expected, atol=2e-5)


def test_no_position_sees_a_later_token_and_each_sees_every_earlier_one():
    texts.write_llama()
    assembly = assembly_of(f"{texts.write_prose()} {LLAMA}")
    changed = np.where(np.eye(16, dtype=bool), TOKENS[0] + 1, TOKENS[0])
    logits = jax.jit(assembly.network.apply)(assembly.weights(), np.vstack([TOKENS[:1], changed]))
    has_moved = (logits[1:] != logits[0]).any(axis=-1)  # [changed position, position]
    np.testing.assert_array_equal(has_moved, np.triu(np.ones((16, 16), bool)))


@pytest.mark.parametrize("temperature", [0, 1.0])
def test_generation_with_the_cache_equals_generation_without_it_also_past_the_context(temperature):
    arrays = texts.write_llama(max_position_embeddings=48)
    assembly = assembly_of(f"{texts.write_prose()} {LLAMA}")
    tokenizer, prompt = assembly.blueprint.schema.language.tokenizer, list(range(60, 95))
    decoder = decoder_of(assembly.network.bound(assembly.weights()), 16, 35 + 20)
    found = list(generate_tokens(decoder, tokenizer, prompt, 20, Sampling(temperature, seed=3)))

    tokens, draw = list(prompt), np.random.RandomState(3)
    for _ in range(20):
        logits = texts.llama_logits(arrays, texts.CONFIG, tokens[-48:])[-1, : tokenizer.size]
        tokens.append(draw.choice(262, p=softmax(logits)) if temperature else logits.argmax())
    assert found == tokens[35:]
    assert len(set(found)) > 5


@pytest.mark.slow
@pytest.mark.parametrize("model", ["gpt", "vit"])
def test_rematerialising_keeps_fewer_values_and_changes_no_gradient(model):
    data = texts.write_prose() if model == "gpt" else TINY

    def traced(remat):
        sizes = f"model.layers=2 model.width=16 model.dropout=0.2 model.remat={remat}"
        with stage(f"{data} model={model} {sizes}") as built:
            step, weights, first = (
                built.trainer.step,
                built.assembly.weights(),
                built.batches.first(),
            )

        def loss(params):
            state = step.state_shapes()._replace(weights=weights._replace(params=params))
            return step.forward(state, *first).result["loss"][0].total

        kept = jax.eval_shape(lambda params: jax.vjp(loss, params)[1], weights.params)
        return jax.jit(jax.grad(loss))(weights.params), sum(x.size for x in jax.tree.leaves(kept))

    (plain, plain_size), (again, size) = traced(False), traced(True)
    assert size < plain_size / 3
    for name, expected in plain.items():
        np.testing.assert_allclose(again[name], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("changes", "overrides", "message"),
    [
        ({"rope_scaling": {"rope_type": "llama3"}}, "", "needs original_max_position_embeddings"),
        (
            {"rope_parameters": {"rope_type": "longrope"}},
            "",
            r'rope_parameters.rope_type="longrope" \(supported: "default", .*"yarn"\)',
        ),
        (
            {"hidden_act": "gelu", "mlp_bias": True},
            "",
            r'hidden_act="gelu" \(supported: "silu", "swish"\) and mlp_bias=true',
        ),
        ({"partial_rotary_factor": 0.5}, "", "partial_rotary_factor=0.5"),
        ({"quantization_config": {"bits": 4}}, "", "quantization_config="),
        ({"auto_map": {"AutoModel": "their.Code"}}, "", "auto_map="),
        ({"model_type": "gemma"}, "", 'model_type="gemma" .*"llama", .*"qwen3"'),
        (QWEN | {"use_sliding_window": True}, "", "use_sliding_window=true"),
        (QWEN | {"layer_types": ["sliding_attention"]}, "", 'layer_types="sliding_attention"'),
        ({}, "model.sliding_window=4", "does not apply to model.family=llama"),
        ({}, "model.heads=2", "model.heads=2, and model.pretrained=.*llama has 4. Unset it"),
        ({}, "dataset.context=97", "dataset.context=97 exceeds the 96 positions"),
        ({}, "dataset.tokenizer=characters", "does not have the 262 tokens that the model"),
        ({"vocab_size": 200}, "", "tokenizer has 262 tokens, and the model embeds 200"),
        ({"num_hidden_layers": 3}, "", "blocks.2.mlp.up.kernel is absent in the file"),
        ({}, "model=mlp", "is a language model. Add model=gpt"),
    ],
)
def test_a_model_that_would_be_misread_is_refused_by_name(changes, overrides, message):
    texts.write_llama(**changes)
    with pytest.raises(UserError, match=message):
        assembly_of(f"{texts.write_prose()} {LLAMA} {overrides}").weights()


@pytest.mark.parametrize(
    ("lost", "message"),
    [
        ("model-1.safetensors", "model-1.safetensors: No such file"),
        ("tokenizer.json", "has no tokenizer.json. Set dataset.tokenizer"),
    ],
)
def test_a_missing_file_is_named(lost, message):
    texts.write_llama(shards=2)
    Path("llama", lost).unlink()
    with pytest.raises(UserError, match=message):
        assembly_of(f"{texts.write_prose()} {LLAMA}")


def test_harmless_keys_change_nothing():
    harmless = {"max_length": 20, "tokenizer_class": "X", "_from_model_config": True}
    harmless |= {"partial_rotary_factor": 1.0, "rope_scaling": {"rope_type": "default"}}
    assert Gpt.options_from(texts.CONFIG | harmless) == Gpt.options_from(texts.CONFIG)


def test_the_config_of_transformers_5_means_the_same():
    texts.write_llama(rope_theta=None, rope_parameters={"rope_type": "default", "rope_theta": 7})
    assert assembly_of(f"{texts.write_prose()} {LLAMA}").blueprint.model.options["rope_base"] == 7


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("{text} model=gpt model.heads=3", "model.width=128 does not divide among model.heads=3"),
        ("{text} model=gpt model.kv_heads=3", "model.heads=4 does not divide among model.kv_h"),
        ("{text} model=gpt model.width=12", "heads of an even size, and these have 3"),
        ("{text} model=mlp", "logits for each. Use model=gpt"),
        (f"{TINY} model=gpt", "reads a row of token ids. Use dataset=text"),
        (f"{TINY} model=gpt task=language_model", "needs rows of token ids"),
    ],
)
def test_sizes_and_data_that_do_not_fit_are_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        assert assembly_of(overrides.format(text=texts.write_prose())).summary


def vit_logits(p, image):
    """One block with two heads, on an image of 8×8×3 in patches of 4, from timm's arrays."""

    def linear(x, name):
        return x @ p[f"{name}.weight"].T + p[f"{name}.bias"]

    def norm(x, name):
        x = x - x.mean(1, keepdims=True)
        return x / np.sqrt(x.var(1, keepdims=True) + 1e-6) * p[f"{name}.weight"] + p[f"{name}.bias"]

    patches = np.einsum(
        "aibjc,ocij->abo", image.reshape(2, 4, 2, 4, 3), p["patch_embed.proj.weight"]
    )
    x = np.vstack([p["cls_token"][0], patches.reshape(4, 8) + p["patch_embed.proj.bias"]])
    x = x + p["pos_embed"][0]
    projected = linear(norm(x, "blocks.0.norm1"), "blocks.0.attn.qkv")
    q, k, v = projected.reshape(5, 3, 2, 4).transpose(1, 2, 0, 3)
    x = x + linear(np.hstack(softmax(q @ k.mT / 2, axis=-1) @ v), "blocks.0.attn.proj")
    hidden = linear(norm(x, "blocks.0.norm2"), "blocks.0.mlp.fc1")
    x = x + linear(hidden * (1 + erf(hidden / np.sqrt(2))) / 2, "blocks.0.mlp.fc2")
    return linear(norm(x, "norm"), "head")[0]


def test_a_vit_with_timms_arrays_gives_the_logits_of_its_arithmetic():
    layers = {"patch_embed.proj": (8, 3, 4, 4), "norm": (8,), "head": (10, 8)}
    block = {"norm1": (8,), "attn.qkv": (24, 8), "attn.proj": (8, 8), "norm2": (8,)}
    block |= {"mlp.fc1": (32, 8), "mlp.fc2": (8, 32)}
    shapes = {"cls_token": (1, 1, 8), "pos_embed": (1, 5, 8)}
    for name, shape in (layers | {f"blocks.0.{k}": x for k, x in block.items()}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    draw = np.random.RandomState(0)
    arrays = {name: draw.normal(0, 0.5, x).astype(np.float32) for name, x in shapes.items()}
    save_file(arrays, "vit.safetensors")
    data = f"{TINY} dataset.shape=[8,8,3] dataset.image_size=8 dataset.mean=0 dataset.std=1"
    sizes = "model.layers=1 model.width=8 model.heads=2 model.patch=4"
    assembly = assembly_of(f"{data} model=vit {sizes} model.pretrained=vit.safetensors")
    images = draw.normal(size=(2, 8, 8, 3)).astype(np.float32)
    found = jax.jit(assembly.network.apply)(assembly.weights(), images)
    np.testing.assert_allclose(found, [vit_logits(arrays, x) for x in images], atol=1e-5)


@pytest.mark.parametrize(
    "changes",
    [
        {"architecture": "vit_base_patch16_clip_224"},
        {"global_pool": "avg"},
        {"model_args": {"x": 1}},
    ],
)
def test_another_kind_of_timms_vits_is_refused_by_name(changes):
    config = {"architecture": "vit_base_patch16_224", "global_pool": "token"}
    sizes = {"layers": 12, "width": 768, "heads": 12, "hidden": 3072, "patch": 16}
    assert Vit.options_from(config) == sizes
    ((key, value),) = changes.items()
    with pytest.raises(ValueError, match=f"^{key}={json.dumps(value)}$"):
        Vit.options_from(config | changes)
