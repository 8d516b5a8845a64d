"""Text encoders beside transformers and sentence-transformers, the hub's MiniLM among them."""

import json
import os
import subprocess
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file

import ropeway
from ropeway.pipelines.data.fields.values import whole
from ropeway.pipelines.tracking.delivery import deliver
from ropeway.pipelines.trained.torch_layout import from_torch, to_torch
from tests.support.driving import ROOT, assembly_of, job, needs, needs_hub, train
from tests.support.tickets import TABLE, TUNING, write_encoder, write_tickets

pytestmark = [pytest.mark.slow, pytest.mark.thorough]
ENGLISH = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
TEXTS = [
    "My card hasn't arrived 😀",
    "Où est ma carte ?\n我的卡在哪里 — Где  карта",
    "",
    "x",
    "so long " * 400,
]


def oracle(model, texts, **request):
    needs((python := ROOT / ".venv-oracles/bin/python").exists(), "the oracles: run `make install`")
    Path("request.json").write_text(json.dumps({"model": str(model), "texts": texts, **request}))
    script = ROOT / "tests/support/oracles/encoder_oracle.py"
    quiet = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"}
    subprocess.run([python, script, "request.json", "answers.npz"], env=quiet, check=True)
    return dict(np.load("answers.npz"))


SIZES = {"num_hidden_layers": 2, "hidden_size": 16, "num_attention_heads": 2, "num_labels": 3}
BERT = SIZES | {"intermediate_size": 24, "max_position_embeddings": 42, "layer_norm_eps": 1e-3}
ROBERTA = BERT | {"type_vocab_size": 1}
SMALL_MODELS = {
    "bert": ("google-bert/bert-base-uncased", BERT),
    "distilbert": ("distilbert/distilbert-base-uncased", SIZES | {"hidden_dim": 24}),
    "roberta": ("FacebookAI/roberta-base", ROBERTA | {"vocab_size": 50_265}),
    "xlm-roberta": ("FacebookAI/xlm-roberta-base", ROBERTA | {"vocab_size": 250_002}),
}


@pytest.mark.parametrize("family", SMALL_MODELS)
def test_a_small_model_has_the_same_tokens_logits_and_gradients_for_pairs(family):
    needs_hub()
    tokenizer, config = SMALL_MODELS[family]
    pairs = [[one, other] for one in TEXTS for other in TEXTS if other]
    config = config | {"model_type": family}
    theirs = oracle("small", pairs, config=config, tokenizer=tokenizer, length=39)
    table = write_tickets()
    table.assign(title=table["body"]).to_csv("tickets.csv", index=False)
    columns = "dataset.text_columns=[body,title] dataset.text_length=39"
    assembly = assembly_of(f"{TABLE} model.pretrained=small {columns}")
    network, schema = assembly.network, assembly.blueprint.schema
    ids = whole(schema.read(schema.parts(pairs)).inputs)
    np.testing.assert_array_equal(ids, theirs["ids"])
    stored = load_file("small/model.safetensors")
    head = {k: x for k, x in network.structure.torch_names().items() if k.startswith("head.")}
    weights = assembly.weights()
    assert from_torch(stored, network).keys() == {
        k for k in weights.arrays if k.startswith("body.")
    }
    weights = weights.with_values(
        weights.arrays
        | {f"{k}.kernel": stored[f"{x}.weight"].T for k, x in head.items()}
        | {f"{k}.bias": stored[f"{x}.bias"] for k, x in head.items()}
    )
    print(f"logits: {(error := np.abs(network.apply(weights, ids) - theirs['logits']).max()):.1e}")
    assert error < 1e-4
    gradients = jax.grad(lambda x: (network.apply(x, ids) ** 2).sum())(weights).params
    ours = to_torch(jax.device_get(gradients), network)
    assert {f"grad {name}" for name in ours} == {name for name in theirs if "grad " in name}
    largest = max(np.abs(x).max() for x in ours.values())
    errors = [np.abs(x - theirs[f"grad {name}"]).max() / largest for name, x in ours.items()]
    print(f"gradients: {max(errors):.1e}")
    assert max(errors) < 1e-5


@pytest.mark.filterwarnings("ignore:.*(cut off|does not know)")
@pytest.mark.parametrize(
    "name",
    [
        ENGLISH,
        MULTILINGUAL,
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",  # which has only a vocab.txt
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
    ],
)
def test_a_published_model_gives_the_same_vectors(name):
    needs_hub()
    is_for_sentences = name in (ENGLISH, MULTILINGUAL)
    theirs = oracle(name, TEXTS, sentences=is_for_sentences, is_bare=True, length=512)["vectors"]
    ours = ropeway.load(name, "train.batch_size=2").embed(TEXTS).to_numpy()
    print(f"vectors: {(error := np.abs(ours - theirs).max() / np.abs(theirs).max()):.1e}")
    assert error < 1e-4


@pytest.mark.parametrize(
    ("texts", "encoder"),
    [
        (["My card has not arrived after 2 weeks", "How do I top up by cheque?"], ENGLISH),
        (["Meine Karte ist nicht angekommen", "Wie kann ich Geld überweisen?"], MULTILINGUAL),
        (["Kartu saya belum sampai", "Bagaimana cara mengirim uang"], MULTILINGUAL),
        (["我的卡还没有到", "怎么给账户充值"], MULTILINGUAL),
        (["Where is my card", "How do I pay", "It was late", "Где моя карта"], MULTILINGUAL),
    ],
)
def test_the_default_encoder_knows_the_language(texts, encoder):
    needs_hub()
    body = [f"{texts[n % len(texts)]} {n}" for n in range(100)]
    pd.DataFrame({"body": body, "topic": np.arange(100) % 2}).to_csv("tickets.csv", index=False)
    assert job(TABLE).config.model.source == encoder


@pytest.mark.parametrize("pooling", [None, "mean"])
def test_an_exported_folder_gives_the_models_own_results(pooling, mlflow):
    write_encoder(pooling=pooling)
    table = write_tickets().assign(days=lambda x: 100.5 + x["body"].str.len())
    table.drop(columns="topic").to_csv("tickets.csv", index=False)
    settings = "dataset.label_column=days train.steps=10 model.lora.rank=2 optimizer.lr=0.003"
    deliver(mlflow, train(f"{TUNING} {settings}").journal)
    folder = train("pipeline=export from_run=latest").journal.artifacts / "transformers"
    texts, model = table["body"][:5].tolist(), ropeway.load("latest")
    theirs = oracle(folder, texts, sentences=bool(pooling))
    if pooling:
        np.testing.assert_allclose(theirs["vectors"], model.embed(texts), atol=1e-5)
        head = load_file(folder / "head.safetensors")
        theirs["logits"] = theirs["vectors"] @ head["weight"].T + head["bias"]
    np.testing.assert_allclose(theirs["logits"], model.predict(texts), rtol=1e-5)
