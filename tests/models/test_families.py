"""Every family in the table computes what transformers does, and reads what it writes."""

import json
import re
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file

from ropeway.models.bert import Bert
from ropeway.models.families import DECODERS, ENCODERS, FAMILIES
from ropeway.models.gpt import Gpt
from ropeway.pipelines.data.fields.preprocessing import Preprocessing
from ropeway.pipelines.tasks.decoding import empty_cache, next_logits
from ropeway.pipelines.trained import transformers_folder
from ropeway.pipelines.trained.torch_layout import from_torch, to_torch
from ropeway.pipelines.training.network import Network
from tests.support.driving import assembly_of, train
from tests.support.texts import write_prose

SMALL = "model=gpt model.layers=2 model.width=16 model.heads=4"
YARN = "{rope_type:yarn,factor:4,original_max_position_embeddings:8}"
VARIANTS = {
    "mistral": "model.sliding_window=5 model.kv_heads=2",
    "qwen2": f"model.rope_scaling={YARN}",
    "qwen3": "model.head_size=6 model.tie_embeddings=false",
}
# Each is set under the family's own key, if it has one.
# Some families change every fourth layer.
SIZES = {"layers": 4, "width": 16, "heads": 4, "kv_heads": 2, "head_size": 6, "hidden": 24}
SIZES |= {"vocabulary": 30, "context": 20, "positions": 20, "sliding_window": 5}
SIZES |= {"norm_epsilon": 1e-2, "rope_base": 50.0}
# Keys of a config.json that a family need not list, with the reason.
HARMLESS = (
    r".*(dropout|pdrop).*|\w+_token_id|initializer_range|use_cache",  # no part of the logits
    "pretraining_tp|reorder_and_upcast_attn",  # only rounding
    "sinusoidal_pos_embds",  # the table is among the weights either way
    "summary_.*|tie_word_embeddings",  # of heads that GPT-2 and the encoders leave behind
    "rope_parameters|layer_types|max_window_layers|sliding_window",  # see Llama's and Qwen's code
)
PADDING = 1
TOKENS = np.random.RandomState(0).randint(2, 30, (2, 12), np.int32)


def published(family, builder):
    """Saves a small model of transformers, in which no bias or scale has its usual value."""
    torch.manual_seed(0)
    sizes = {family.keys[name][0]: x for name, x in SIZES.items() if name in family.keys}
    ids = {"pad_token_id": PADDING, "bos_token_id": None, "eos_token_id": None}
    model = builder.from_config(transformers.AutoConfig.for_model(family.name, **sizes, **ids))
    for x in model.parameters():
        x.data += 0.3 * torch.randn_like(x)
    model.save_pretrained("published")
    config = json.loads(Path("published/config.json").read_text())
    return model.eval(), config, load_file("published/model.safetensors")


def network_of(kind, config, outputs, **given):
    settings = {name: x for name, x in kind.options_from(config).items() if x is not None}
    tokens = Preprocessing((12,), (12,), kind="tokens", dtype="int32")
    return Network(lambda rngs: kind((12,), outputs, **settings, **given, rngs=rngs), tokens)


def assert_agree(network, arrays, theirs, builder, tokens):
    """Compares the logits with transformers', before and after a way back through its format."""
    given = {"input_ids": torch.tensor(tokens), "attention_mask": torch.tensor(tokens != PADDING)}
    expected = theirs(**given).logits.detach()
    assert arrays.keys() == network.shapes.arrays.keys()
    found = jax.jit(network.apply)(network.shapes.with_values(arrays), tokens)
    np.testing.assert_allclose(found, expected, atol=1e-4)

    config = transformers.AutoConfig.for_model(**network.structure.transformers_config())
    state = {name: torch.tensor(x.copy()) for name, x in to_torch(arrays, network).items()}
    again = builder.from_config(config).eval()
    assert not again.load_state_dict(state, strict=False).unexpected_keys
    np.testing.assert_allclose(again(**given).logits.detach(), expected, atol=1e-6)


@pytest.mark.parametrize("name", DECODERS)
def test_a_decoder_gives_the_logits_of_transformers(name):
    theirs, config, stored = published(DECODERS[name], builder := transformers.AutoModelForCausalLM)
    network = network_of(Gpt, config, SIZES["vocabulary"])
    assert_agree(network, from_torch(stored, network), theirs, builder, TOKENS)


@pytest.mark.parametrize("name", ENCODERS)
def test_an_encoder_gives_the_logits_of_transformers(name):
    builder, family = transformers.AutoModelForSequenceClassification, ENCODERS[name]
    theirs, config, stored = published(family, builder)
    network = network_of(Bert, config, 2, text_name="inputs", padding_id=PADDING)
    arrays = from_torch(stored, network)  # which leaves the head behind
    for ours, layer in zip(("head.hidden", "head.output"), family.classifier, strict=True):
        arrays[f"{ours}.kernel"] = stored[f"{layer}.weight"].T
        arrays[f"{ours}.bias"] = stored[f"{layer}.bias"]
    padded = np.where(np.arange(12) < [[12], [7]], TOKENS, np.int32(PADDING))
    assert_agree(network, arrays, theirs, builder, padded)


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name)
def test_a_key_that_a_config_lacks_has_the_default_of_transformers(family):
    usual = transformers.AutoConfig.for_model(family.name).to_dict()
    found = family.settings({})
    stated = {name: x for name, x in family.settings(usual).items() if found[name] is not None}
    assert {name: found[name] for name in stated} == stated


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name)
def test_every_key_of_its_config_is_read_or_checked_or_known_to_be_harmless(family):
    keys = transformers.AutoConfig.for_model(family.name).to_dict().keys()
    known = {*transformers.PretrainedConfig().to_dict(), *family.fixed}
    known |= {key for key, _ in family.keys.values()}
    assert [key for key in keys - known if not re.fullmatch("|".join(HARMLESS), key)] == []


def experiment(family):
    return f"{write_prose()} {SMALL} model.family={family} {VARIANTS.get(family, '')}"


@pytest.mark.parametrize("family", DECODERS)
def test_its_export_loads_again_and_its_cache_changes_no_logit(family):
    assembly, draw = assembly_of(experiment(family)), np.random.RandomState(0)
    network, tokens = assembly.network, draw.randint(10, size=(1, 12), dtype=np.int32)
    weights = jax.tree.map(lambda x: draw.normal(0, 0.5, x.shape).astype("f4"), network.shapes)
    logits = jax.jit(network.apply)(weights, tokens)

    transformers_folder.write(Path("written"), network, weights.arrays, assembly.blueprint)
    again = assembly_of(f"{write_prose()} model=gpt model.pretrained=written")
    np.testing.assert_array_equal(jax.jit(again.network.apply)(again.weights(), tokens), logits)

    model, cache = network.bound(weights), empty_cache(network.structure, 16)
    for start in 0, 4, 8:
        last, cache = model(next_logits, tokens[:, start : start + 4], cache)
        np.testing.assert_allclose(last, logits[:, start + 3], atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("family", [name for name in DECODERS if name != "llama"])
def test_it_passes_parity_on_two_mindspore_ranks(family):
    ranks = "device=mindspore_cpu device.threads=1 parallel.devices=2"
    parity = "pipeline=parity pipeline.operators=none pipeline.steps=1 model.layers=1"
    assert train(f"{experiment(family)} {ranks} {parity}").tags["parity.verdict"] == "ok"
