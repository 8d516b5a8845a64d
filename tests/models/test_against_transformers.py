"""Language models beside Hugging Face transformers, the hub's SmolLM2 among them."""

import json
import os
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest

from ropeway.pipelines.assembly.experiment import Assembly
from ropeway.pipelines.data.fields import chat
from ropeway.pipelines.data.readers.texts import tokenizer_files
from ropeway.pipelines.trained import weights_file
from ropeway.pipelines.trained.torch_layout import to_torch
from ropeway.pipelines.training.step import loss_gradient
from tests import texts
from tests.driving import ROOT, assembly_of, job, needs, ropeway, runs, stage, train

pytestmark = [pytest.mark.slow, pytest.mark.thorough]
SMOL = "HuggingFaceTB/SmolLM2-135M"
TEXT = "The ropeway opened in 1908.\n\n  It climbs 1,200 m — “straight up”, they say: 山!" * 3


def transformers(model, text, **request):
    needs((python := ROOT / ".venv-oracles/bin/python").exists(), "the oracles: run `make install`")
    Path("request.json").write_text(json.dumps({"model": str(model), "text": text, **request}))
    script = Path(__file__).with_name("transformers_oracle.py")
    quiet = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"}
    subprocess.run([python, script, "request.json", "answers.npz"], env=quiet, check=True)
    return dict(np.load("answers.npz"))


def largest_error(assembly, theirs, text):
    assert assembly.blueprint.schema.language.tokenizer.encode(text) == theirs["ids"].tolist()
    ours = jax.jit(assembly.network.apply)(assembly.weights(), theirs["ids"][None].astype("i4"))
    print(f"logits: {(error := np.abs(ours[0] - theirs['logits']).max()):.1e}")
    return error


def test_smollm2_has_the_same_tokens_logits_and_greedy_text():
    prompt = "The capital of France is"
    theirs = transformers(SMOL, TEXT, prompt=prompt, tokens=60)
    model = f"model=gpt model.pretrained={SMOL}"
    assert largest_error(assembly_of(f"{texts.write_prose()} {model}"), theirs, TEXT) < 1e-3
    greedy = f"\"pipeline.prompt='{prompt}'\" pipeline.tokens=60 pipeline.temperature=0"
    run = train(f"pipeline=generate {model} {greedy}")
    assert (run.journal.artifacts / "generated.txt").read_text() == theirs["greedy"]


def test_a_chat_has_the_same_tokens():
    turns = ("user", TEXT), ("assistant", "Yes."), ("user", "Why?"), ("assistant", " It's steep.")
    messages = [{"role": role, "content": content} for role, content in turns]
    theirs = transformers(f"{SMOL}-Instruct", TEXT, messages=messages)
    tokenizer = tokenizer_files.named(f"{SMOL}-Instruct")
    pieces = chat.turns(tokenizer, messages)
    assert [x for piece in pieces for x in tokenizer.encode(piece)] == theirs["chat"].tolist()


@pytest.mark.parametrize("tied", [False, True])
def test_a_small_llama_has_the_same_gradients(tied):
    texts.write_llama(tie_word_embeddings=tied)
    theirs = transformers("llama", texts.prose(20), prompt="the", tokens=1, gradients=True)
    ids = theirs["ids"][None].astype("i4")
    with stage(f"{texts.write_prose()} model=gpt model.pretrained=llama") as built:
        step, (now, _) = built.trainer.step, built.batches.first()
        state = step.initial_state(built.assembly.weights())
    terms, _ = jax.jit(step.gradients)(state, now, {"inputs": ids[:, :-1], "labels": ids[:, 1:]})
    ours = to_torch(jax.device_get(loss_gradient(terms)), step.network)
    assert ours.keys() == theirs.keys() - {"ids", "logits", "greedy"}
    errors = [np.abs(x - theirs[name]).max() / np.abs(x).max() for name, x in ours.items()]
    print(f"gradients: {max(errors):.1e}")
    assert max(errors) < 1e-4


@pytest.mark.parametrize(
    "experiment",
    [
        "experiment=shakespeare model.layers=2 train.steps=30 schedule.warmup_steps=0",
        "experiment=lora train.steps=6 dataset.context=32 schedule.warmup_steps=0",
    ],
)
def test_a_trained_models_export_computes_the_same(experiment, mlflow):
    Path("prose.txt").write_text(texts.prose(6000))
    ropeway(overrides := f"{experiment} dataset.path=prose.txt")
    ropeway("pipeline=export from_run=latest")
    greedy = "pipeline.prompt=the pipeline.tokens=30 pipeline.temperature=0"
    ropeway(f"pipeline=generate from_run=latest {greedy}")
    trained, text = runs(mlflow)[0], texts.prose(10, seed=1)
    if "lora" in experiment:
        losses = [x.value for x in mlflow.get_metric_history(trained.info.run_id, "val/loss")]
        assert min(losses) < max(losses) - 0.1
        assert trained.data.tags["weights.step"] == "6"
    theirs = transformers(next(Path("mlruns").rglob("transformers")), text, prompt="the", tokens=30)
    file = Path(trained.info.artifact_uri.removeprefix("file://"), "weights.safetensors")
    stored = weights_file.read(weights_file.beside(file), "the run")
    with_adapters = Assembly.load(job(overrides).config.experiment, stored)
    assert largest_error(with_adapters, theirs, text) < 1e-3
    assert next(Path("mlruns").rglob("generated.txt")).read_text() == theirs["greedy"]
