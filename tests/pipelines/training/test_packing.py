"""Packed batches, which must give what padded ones do."""

import json
import random
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy.special import log_expit, log_softmax

from ropeway.errors import UserError
from ropeway.models import gpt
from ropeway.pipelines.assembly.batching import make_batches
from ropeway.pipelines.training import loop
from ropeway.pipelines.training.step import loss_gradient
from tests.support import texts
from tests.support.driving import assembly_of, stage, train
from tests.support.matching import assert_matches

LLAMA = "model=gpt model.pretrained=llama"
SLOW = pytest.mark.slow


def write_rows(count=60):
    """Answers of very different lengths, to prompts that begin alike."""
    draw = random.Random(0)

    def words(most):
        return " ".join(draw.choices(texts.WORDS[:3], k=draw.randint(1, most)))

    rows = [
        {"prompt": f"Q: {words(4)} {n}:", "completion": (x := words(14)), "chosen": x}
        | {"rejected": words(5)}
        for n in range(count)
    ]
    texts.write_lines("rows.jsonl", rows)
    return "dataset=text dataset.path=rows.jsonl train.batch_size=4"


def loss_and_gradients(overrides):
    with stage(overrides) as built:
        step, weights = built.trainer.step, built.assembly.weights()
        state = step.initial_state(weights)
        moved = jax.tree.map(
            lambda x: x + 0.05 * np.sin(np.arange(x.size, dtype="f4")).reshape(x.shape), weights
        )
        terms, forward = jax.jit(step.gradients)(
            state._replace(weights=moved), *built.batches.first(1)
        )
        scores = built.scorer(moved, built.assembly.data.test)
    ((total, weight),) = forward.result["loss"]
    return built.batches, float(total / weight), scores, loss_gradient(terms)


@pytest.mark.parametrize(
    "settings",
    [
        "model.family=gpt2 model.kv_heads=null",
        "model.family=mistral model.sliding_window=9",
        "task=preference",
    ],
)
def test_packing_changes_no_loss_gradient_or_score(settings):
    experiment = f"{write_rows()} {texts.SMALL_GPT} model.layers=1 {settings}"
    (packed, *found), (padded, *expected) = (
        loss_and_gradients(f"{experiment} dataset.pack={x}") for x in ("null", "false")
    )
    assert packed.first(1)[1]["inputs"].size < 0.8 * padded.first(1)[1]["inputs"].size
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, 1e-4, 2e-6), found, expected)


def test_texts_share_their_start_and_a_few_shapes_hold_every_batch():
    assembly = assembly_of(f"{write_rows(400)} {texts.SMALL_GPT} train.epochs=3")
    batches, shapes = make_batches(assembly), set()
    for step in range(batches.total_steps):
        batch, tokens = batches.first(step)[1], batches.tokens(range(step, step + 1))[0]
        shapes.add(batch["inputs"].shape + batch["labels"].shape)
        assert batch["places"].max() + 1 <= tokens - 3 * len("Q: ")
    assert 1 < len(shapes) <= 4


def test_the_preference_loss_is_that_of_its_formula():
    models = [texts.write_llama(name, seed) for seed, name in enumerate(("llama", "other"))]
    with stage(f"{write_rows()} {LLAMA} task=preference teachers.reference=./other") as built:
        split = built.assembly.data.test
        scores, encode = (
            built.scorer(built.assembly.weights(), split),
            built.assembly.task.tokenizer.encode,
        )
    rows = list(map(json.loads, Path("rows.jsonl").read_text().splitlines()))

    def likelihood(arrays, prompt, answer):
        ids, start = [*encode(prompt), *encode(answer), 261], len(encode(prompt))
        found = log_softmax(texts.llama_logits(arrays, texts.CONFIG, ids), axis=1)
        return found[np.arange(start, len(ids)) - 1, ids[start:]].sum()

    def margin(row):
        ours, theirs = (
            [likelihood(x, row["prompt"], row[k]) for k in ("chosen", "rejected")] for x in models
        )
        return 0.1 * (ours[0] - theirs[0] - ours[1] + theirs[1])

    margins = np.array([margin(rows[n]) for n in split.rows])
    expected = {"loss": -log_expit(margins), "accuracy": margins > 0, "margin": margins}
    assert scores == pytest.approx({k: x.mean() for k, x in expected.items()}, rel=1e-4)
    assert 0 < scores["accuracy"] < 1


def test_a_large_vocabularys_loss_is_the_same_in_pieces_and_never_holds_all_logits(monkeypatch):
    experiment = f"{write_rows()} {texts.SMALL_GPT} model.layers=1 model.vocabulary=20000"

    def measured():
        with stage(f"{experiment} dataset.pack=false") as built:
            peak = built.footprint.activations
        return peak, loss_and_gradients(experiment)[1:]

    whole_peak, expected = measured()
    monkeypatch.setattr(gpt, "_MOST_LOGITS", 2**18)
    peak, found = measured()
    assert peak < whole_peak / 4
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, 1e-4, 2e-6), found, expected)


@pytest.mark.parametrize(
    ("overrides", "need"),
    [
        ("model.dropout=0.1", "a model without dropout"),
        ("dataset=digits model=mlp", "dataset=text"),
    ],
)
def test_what_packing_would_change_is_not_packed(overrides, need):
    experiment = (
        overrides if "digits" in overrides else f"{write_rows()} {texts.SMALL_GPT} {overrides}"
    )
    assert make_batches(assembly_of(experiment)).shaping is None
    with pytest.raises(UserError, match=f"dataset.pack=true needs {need}. Unset it"):
        make_batches(assembly_of(f"{experiment} dataset.pack=true"))


@SLOW
@pytest.mark.parametrize(
    "placement",
    [
        "parallel=fsdp parallel.devices=2 train.accumulate=2",
        "device=mindspore_cpu device.threads=1 parallel=data",
        "device=openvino",
    ],
)
def test_the_state_passes_between_the_programs_of_several_shapes(placement):
    texts.write_llama(num_hidden_layers=2)
    experiment, found = f"{write_rows()} {LLAMA} optimizer.lr=0.01 train.steps=12", []
    for overrides in "dataset.pack=false", placement:
        with stage(f"{experiment} {overrides}") as built:
            trainer, batches = built.trainer, built.batches
            trainer.start(trainer.step.initial_state(built.assembly.weights()))
            list(loop.train(trainer, batches, loop.Progress()))
            found.append(trainer.read().weights.params)
    assert len(batches.one_of_each_shape(0)) > 1
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=2e-5), *found)


@SLOW
def test_preferences_have_the_gradients_of_one_device_and_pass_parity_with_whole_attention():
    texts.write_llama(model_type="mistral", architectures=None, sliding_window=9)
    experiment = f"{write_rows()} {LLAMA} task=preference optimizer.lr=0.01"
    assert_matches(experiment, "parallel=data train.accumulate=2", steps=2, tolerance=1e-5)
    run = train(
        f"{experiment} pipeline=parity pipeline.operators=none pipeline.steps=2 "
        "device=mindspore_cpu device.threads=1 parallel=data"
    )
    assert run.tags["parity.verdict"] == "ok"
    nodes = json.loads((run.journal.artifacts / "graph/graph.json").read_text())["nodes"]
    assert {len(x["inputs"]) for x in nodes if x["op"] == "attention"} == {4}
    assert sum(x["op"] == "attention_grad" for x in nodes) == 2
