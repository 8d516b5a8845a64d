"""Chats' tokens beside transformers, adapters beside PEFT, and preferences beside TRL."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest

from ropeway.pipelines.data.loading import load_dataset
from ropeway.pipelines.data.readers.texts import tokenizer_files
from ropeway.pipelines.trained import weights_file
from ropeway.pipelines.trained.torch_layout import to_torch
from ropeway.pipelines.training.step import loss_gradient
from tests.models.test_against_transformers import SMALL_MODELS, SMOL, transformers
from tests.support import texts
from tests.support.driving import ROOT, assembly_of, job, needs, needs_hub, ropeway, runs, stage
from tests.support.texts import chat

pytestmark = [pytest.mark.slow, pytest.mark.thorough]
ORACLES = ROOT / ".venv-oracles"
IDS = [[260, 97, 98, 261, 10, 260, 99, 2, 1, 5]]
WHOLE = "dataset.val_fraction=0 dataset.test_fraction=0"


def oracle(function, **request):
    needs((python := ORACLES / "bin/python").exists(), "the oracles: run `make install`")
    Path("request.json").write_text(json.dumps(request))
    quiet = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"}
    subprocess.run(
        [python, ROOT / "tests/support/oracles/tuning_oracle.py", function], env=quiet, check=True
    )
    return dict(np.load("answers.npz"))


def last_sequence(folder, row):
    texts.write_lines("row.jsonl", [row])
    settings = f"dataset=text dataset.path=row.jsonl dataset.tokenizer=./{folder} {WHOLE}"
    windows = load_dataset(job(settings).config.dataset).train.examples.inputs
    stored = windows.tokens[windows.starts[-1] :]
    return np.maximum(stored, ~stored).tolist()


def test_published_templates_give_the_same_tokens():
    """TRL comes with the templates of many models. Each is used with SmolLM2's tokenizer."""
    needs_hub()
    needs(ORACLES.exists(), "the oracles: run `make install`")
    smol, templates = (
        tokenizer_files.named(f"{SMOL}-Instruct"),
        next(ORACLES.rglob("trl/chat_templates")),
    )
    turns = chat("Größe 山?\n", "\n Yes.", "Why?", "It's steep.")["messages"]
    call = {"id": "a" * 9, "type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    calling = {"role": "assistant", "content": "", "tool_calls": [call]}
    result = {"role": "tool", "content": "2", "tool_call_id": "a" * 9}
    tools = [{"type": "function", "function": {"name": "add", "description": "Adds <a>"}}]
    rows = [{"messages": turns}, {"messages": [{"role": "system", "content": "Hi"}, *turns]}]
    rows.append({"messages": [turns[0], calling, result, turns[3]], "tools": tools})
    counts = {"qwen2_5": 3, "qwen3": 3, "llama3_1": 3, "llama3_2": 3, "smollm2": 2, "phi3": 1}
    cases = []
    for name, count in (counts | {"tinyllama": 2, "mistral_7b_v0_3": 1}).items():
        Path(name).mkdir()
        tokenizer_files.write_for_generating(Path(name), smol)
        shutil.copy(templates / f"{name}.jinja", f"{name}/chat_template.jinja")
        cases += [(name, row) for row in rows[:count]]
    requests = [
        {"folder": x, "conversation": y["messages"], "tools": y.get("tools")} for x, y in cases
    ]
    for (name, row), theirs in zip(cases, oracle("tokens", cases=requests).values(), strict=True):
        ours = last_sequence(name, row)
        # The end tokens of some are plain text to this tokenizer, so its own is added.
        assert ours in (theirs.tolist(), [*theirs, 2]), name


def test_llama_2s_layout_gives_the_same_tokens_and_exports_them():
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256)), "▁", "a", "b", "▁a"]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    model = {"type": "BPE", "vocab": {x: n for n, x in enumerate(pieces)}, "merges": [["▁", "a"]]}
    spaces = [{"type": "Prepend", "prepend": "▁"}]
    spaces.append({"type": "Replace", "pattern": {"String": " "}, "content": "▁"})
    definition = {
        "version": "1.0",
        "added_tokens": [
            {"id": n, "content": pieces[n], "special": True, **flags} for n in range(3)
        ],
        "normalizer": {"type": "Sequence", "normalizers": spaces},
        "model": model | {"byte_fallback": True, "fuse_unk": True, "unk_token": "<unk>"},
    }
    cases, ours = [], []
    for n, config in enumerate(
        [{}, {"legacy": False}, {"legacy": True}, {"add_prefix_space": False}]
    ):
        (folder := Path(f"{n}/again")).mkdir(parents=True)
        config |= {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>"}
        Path(f"{n}/tokenizer.json").write_text(json.dumps(definition))
        Path(f"{n}/tokenizer_config.json").write_text(json.dumps(config))
        tokenizer_files.write_for_generating(
            folder, tokenizer := tokenizer_files.read(Path(f"{n}/tokenizer.json"))
        )
        for text in "a b</s>a\n<s> ab", " a", "<s>a":
            cases += [{"folder": str(x), "text": text} for x in (folder.parent, folder)]
            ours += [tokenizer.encode(text)] * 2
    assert [x.tolist() for x in oracle("tokens", cases=cases).values()] == ours
    assert len({*map(str, ours)}) > 5


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen3", "model.lora.alpha=16"),
        ("tied", "model.lora.tokens=[260,261]"),
        ("llama", "model.lora.tokens=[260,261] model.lora.layers=[blocks.0.*,*.value]"),
        ("llama", "model.lora.tokens=[260,261]"),
        ("gpt2", "model.lora.alpha=16"),
        ("gpt2", "model.lora.layers=[*.query,*.value]"),
        (SMOL, f"dataset.tokenizer={SMOL}-Instruct optimizer.lr=0.001"),
    ],
)
def test_peft_gives_the_same_logits_with_the_exported_adapter(name, settings, mlflow):
    if name != SMOL:
        write_small(name)
        name = "./small"
    texts.write_lines("chats.jsonl", [chat(f"{n}", "yes") for n in range(8)])
    recipe = f"experiment=lora dataset.path=chats.jsonl {WHOLE} train.steps=3 optimizer.lr=0.01"
    ropeway(f"{recipe} schedule.warmup_steps=0 model.pretrained={name} {settings}")
    ropeway("pipeline=export from_run=latest pipeline.onnx=false")
    file = Path(runs(mlflow)[0].info.artifact_uri.removeprefix("file://"), weights_file.FILE_NAME)
    network, weights = weights_file.read(weights_file.beside(file), "the run").built("fp32")
    apply, ids = jax.jit(network.apply), np.array(IDS, np.int32)
    theirs = oracle("logits", adapter=str(next(Path("mlruns").rglob("adapter"))), ids=IDS)["logits"]
    print(f"logits: {(error := np.abs(apply(weights, ids) - theirs).max()):.1e}")
    assert error < 1e-3
    plain = {k: x * ("adapter" not in k) for k, x in weights.params.items()}
    assert np.abs(apply(weights._replace(params=plain), ids) - theirs).max() > 0.05


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("qwen2", {"target_modules": "all-linear", "use_rslora": True, "lora_alpha": 3}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "alpha_pattern": {"c_proj": 2}}),
        ("llama", {"target_modules": ["embed_tokens", "v_proj"], "modules_to_save": ["lm_head"]}),
        ("tied", {"target_modules": ["q_proj"], "trainable_token_indices": [260, 5]}),
    ],
)
def test_an_adapter_of_pefts_gives_the_same_logits(name, config):
    write_small(name)
    theirs = oracle("new_adapter", base="small", adapter="adapter", ids=IDS, config=config)
    assembly = assembly_of(f"{texts.write_prose()} model=gpt model.pretrained=./adapter")
    ours = assembly.network.apply(assembly.weights(), np.array(IDS, np.int32))
    np.testing.assert_allclose(ours, theirs["logits"], atol=1e-4)


def write_small(name):
    texts.write_tokenizer("small")
    transformers("small", "", config=SMALL_MODELS[name], ids=IDS[0], tokens=1)


@pytest.mark.parametrize("as_chats", [False, True])
def test_the_preference_loss_and_its_gradient_are_trls(as_chats):
    def answer(role, text):
        return [{"role": role, "content": text}] if as_chats else text

    for seed, name in enumerate(["policy", "reference"]):
        texts.write_llama(name, seed)
        # Without the line feed after a turn, which TRL counts and a model never generates.
        texts.write_tokenizer(name, texts.CHAT_TEMPLATE.replace("</s>\n", "</s>"))
    rows = [
        {"prompt": answer("user", f"Q{n}:"), "chosen": answer("assistant", " the cat" * n)}
        | {"rejected": answer("assistant", " the dog")}
        for n in range(1, 5)
    ]
    texts.write_lines("pairs.jsonl", rows)
    theirs = oracle("dpo", model="policy", reference="reference", rows=rows)
    models = "model=gpt model.pretrained=./policy teachers.reference=./reference task=preference"
    with stage(
        f"dataset=text dataset.path=pairs.jsonl {WHOLE} {models} train.batch_size=4"
    ) as built:
        step = built.trainer.step
        state = step.initial_state(built.assembly.weights())
        terms, forward = jax.jit(step.gradients)(state, *built.batches.first())
    ((total, weight),) = forward.result["loss"]
    ours = to_torch(jax.device_get(loss_gradient(terms)), step.network)
    errors = [np.abs(x - theirs[key]).max() / np.abs(x).max() for key, x in ours.items()]
    print(f"loss: {abs(total / weight - theirs['loss']):.1e}, gradients: {max(errors):.1e}")
    assert total / weight == pytest.approx(theirs["loss"], rel=1e-5)
    assert max(errors) < 1e-4
