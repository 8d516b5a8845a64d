"""Language models beside Hugging Face transformers, the hub's SmolLM2 among them."""

import json
import os
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest

from ropeway.pipelines.assembly.experiment import Assembly
from ropeway.pipelines.tasks.decoding import empty_cache, next_logits
from ropeway.pipelines.trained import transformers_folder, weights_file
from ropeway.pipelines.trained.torch_layout import to_torch
from ropeway.pipelines.training.step import loss_gradient
from tests.support import texts
from tests.support.driving import ROOT, assembly_of, job, needs, ropeway, runs, stage, train

pytestmark = [pytest.mark.slow, pytest.mark.thorough]
SMOL = "HuggingFaceTB/SmolLM2-135M"
TEXT = "The ropeway opened in 1908.\n\n  It climbs 1,200 m — “straight up”, they say: 山!" * 3


def transformers(model, text, **request):
    needs((python := ROOT / ".venv-oracles/bin/python").exists(), "the oracles: run `make install`")
    Path("request.json").write_text(json.dumps({"model": str(model), "text": text, **request}))
    script = ROOT / "tests/support/oracles/transformers_oracle.py"
    quiet = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"}
    subprocess.run([python, script, "request.json", "answers.npz"], env=quiet, check=True)
    return dict(np.load("answers.npz"))


def largest_error(assembly, theirs, text):
    assert assembly.blueprint.schema.language.tokenizer.encode(text) == theirs["ids"].tolist()
    ours = jax.jit(assembly.network.apply)(assembly.weights(), theirs["ids"][None].astype("i4"))
    print(f"logits: {(error := np.abs(ours[0] - theirs['logits']).max()):.1e}")
    return error


@pytest.mark.parametrize("name", [SMOL, "distilbert/distilgpt2"])
def test_a_published_model_has_the_same_tokens_logits_and_greedy_text(name):
    prompt = "The capital of France is"
    theirs = transformers(name, TEXT, prompt=prompt, tokens=60)
    model = f"model=gpt model.pretrained={name}"
    assert largest_error(assembly_of(f"{texts.write_prose()} {model}"), theirs, TEXT) < 1e-3
    greedy = f"\"pipeline.prompt='{prompt}'\" pipeline.tokens=60 pipeline.temperature=0"
    run = train(f"pipeline=generate {model} {greedy}")
    assert (run.journal.artifacts / "generated.txt").read_text() == theirs["greedy"]


SIZES = {k: x for k, x in texts.CONFIG.items() if k not in ("architectures", "rope_scaling")}
SIZES |= {"eos_token_id": None}
STRETCHED = {"factor": 4.0, "original_max_position_embeddings": 24}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 3.0} | STRETCHED
GPT2 = {"model_type": "gpt2", "n_layer": 2, "n_embd": 16, "n_head": 4, "n_positions": 96}
SMALL_MODELS = {
    "llama": SIZES,
    "tied": SIZES | {"tie_word_embeddings": True},
    "linear": SIZES | {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "dynamic": SIZES | {"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}},
    "llama3": SIZES | {"rope_scaling": LLAMA3},
    "mistral": SIZES | {"model_type": "mistral", "sliding_window": 5},
    "qwen2": SIZES | {"model_type": "qwen2", "sliding_window": 5},
    "yarn": SIZES | {"model_type": "qwen2", "rope_scaling": {"type": "yarn"} | STRETCHED},
    "qwen3": SIZES | {"model_type": "qwen3"},
    "gpt2": GPT2 | {"vocab_size": 272, "bos_token_id": 260, "eos_token_id": None},
}


@pytest.mark.parametrize("name", SMALL_MODELS)
def test_a_small_model_has_the_same_logits_gradients_and_greedy_tokens_and_exports(name):
    texts.write_tokenizer("small")
    prompt = np.random.RandomState(0).randint(260, size=40).tolist()
    request = {"ids": prompt, "tokens": 12}
    theirs = transformers("small", "", config=SMALL_MODELS[name], gradients=True, **request)
    ids = theirs["ids"][None].astype("i4")
    with stage(f"{texts.write_prose()} model=gpt model.pretrained=small") as built:
        step, (now, _) = built.trainer.step, built.batches.first()
        network, weights = step.network, built.assembly.weights()
        state, blueprint = step.initial_state(weights), built.assembly.blueprint
    print(f"logits: {(error := np.abs(network.apply(weights, ids) - theirs['logits']).max()):.1e}")
    assert error < 1e-4
    terms, _ = jax.jit(step.gradients)(state, now, {"inputs": ids[:, :-1], "labels": ids[:, 1:]})
    ours = to_torch(jax.device_get(loss_gradient(terms)), step.network)
    assert ours.keys() == theirs.keys() - {"ids", "logits", "greedy"}
    errors = [np.abs(x - theirs[key]).max() / np.abs(x).max() for key, x in ours.items()]
    print(f"gradients: {max(errors):.1e}")
    assert max(errors) < 1e-4

    cache, greedy = empty_cache(network.structure, 64), [*prompt]
    for unread in [prompt, *[None] * 11]:
        tokens = np.array([unread or greedy[-1:]], "i4")
        logits, cache = network.bound(weights)(next_logits, tokens, cache)
        greedy.append(int(logits.argmax()))
    assert greedy == theirs["greedy"].tolist()

    transformers_folder.write(Path("again"), network, weights.arrays, blueprint)
    np.testing.assert_array_equal(transformers("again", "", **request)["logits"], theirs["logits"])


@pytest.mark.parametrize(
    "experiment",
    [
        "experiment=shakespeare model.layers=2 train.steps=30 schedule.warmup_steps=0",
        "experiment=lora train.steps=6 dataset.context=32 "
        "model.lora.base_dtype=float32 schedule.warmup_steps=0",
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
