"""The text encoder: its sums beside NumPy's, its padding, and the same result on every device."""

import json
import re
from pathlib import Path

import jax
import numpy as np
import pytest

import ropeway
from ropeway.errors import UserError
from ropeway.pipelines.stages.reports.inputs import warn_of_the_text
from tests.support import matching, tickets
from tests.support.driving import assembly_of, stage, train
from tests.support.tickets import TABLE, TUNING, bert_outputs, write_encoder, write_tickets

TEXTS = ["my parcel is late", "refund please", "help with the password again today thanks"]


@pytest.mark.parametrize("pooling", ["mean", "max", "cls", None])
def test_a_published_encoder_embeds_as_its_files_say(pooling):
    arrays = write_encoder(pooling=pooling)
    pool = {"mean": lambda x: x.mean(axis=0), "max": lambda x: x.max(axis=0)}.get(
        pooling, lambda x: x[0]
    )
    expected = np.stack([pool(bert_outputs(arrays, text)) for text in TEXTS])
    expected /= np.linalg.norm(expected, axis=1, keepdims=True) if pooling else 1
    model = ropeway.load("./encoder")
    np.testing.assert_allclose(model.embed(TEXTS), expected, atol=2e-6)
    with pytest.raises(UserError, match="has no labels of its own"):
        model.predict(TEXTS)


def test_an_encoder_with_a_default_prompt_is_refused():
    write_encoder()
    file = Path("encoder/config_sentence_transformers.json")
    file.write_text('{"prompts": {"query": "query: "}, "default_prompt_name": null}')
    assert len(ropeway.load("./encoder").embed(TEXTS)) == 3
    file.write_text(file.read_text().replace("null", '"query"'))
    with pytest.raises(UserError, match="the default prompt 'query: '"):
        ropeway.load("./encoder").embed(TEXTS)


def test_two_columns_are_two_segments_and_padding_changes_nothing():
    arrays, table = write_encoder(), write_tickets()
    table.assign(title=table["body"][::-1].to_numpy()).to_csv("tickets.csv", index=False)
    assembly = assembly_of(f"{TUNING} dataset.text_columns=[body,title] dataset.text_length=64")
    body, rows = assembly.network.module(assembly.weights()).body, assembly.data.train.rows[:3]
    tokens = assembly.data.train.take(np.arange(3))["inputs"]
    pairs = zip(table["body"][rows], table["body"][len(table) - 1 - rows], strict=True)
    means = np.stack([bert_outputs(arrays, *pair).mean(axis=0) for pair in pairs])
    for length in 64, assembly.data.train.lengths[:3].max():
        found = jax.jit(lambda x: body(x))(tokens[:, :length])
        np.testing.assert_allclose(found, means / np.linalg.norm(means, axis=1)[:, None], atol=2e-6)


@pytest.mark.parametrize(
    ("change", "overrides", "message"),
    [
        ({"hidden_act": "relu"}, "", 'hidden_act="relu"'),
        ({"position_embedding_type": "relative_key"}, "", "position_embedding_type"),
        ({"pooling": "lasttoken"}, "", "Pooling by pooling_mode_lasttoken"),
        ({}, "dataset.text_length=81", "exceeds the 80 positions"),
        ({}, "model.layers=3", "model.layers=3, and model.pretrained"),
        ({}, "model=mlp dataset.text_columns=body", "is a text encoder. Add model=bert"),
        ({}, "teachers.a=./encoder", "an encoder without a head"),
        ({"vocabulary": tickets.SPECIAL}, "", "no token for 100% of the text"),
    ],
)
def test_what_it_cannot_compute_is_refused(change, overrides, message):
    write_encoder(**change)
    write_tickets()
    with pytest.raises(UserError, match=message):
        assembly_of(f"{TUNING} {overrides}").network  # noqa: B018


def test_text_that_the_tokenizer_does_not_know_is_warned_of(capsys):
    def warning():
        warn_of_the_text(assembly_of(TUNING).data, "train")
        return capsys.readouterr().err

    write_encoder(vocabulary=[x for x in tickets.VOCABULARY if len(x.lstrip("#")) == 1 or "[" in x])
    table = write_tickets(longest=4)
    assert "only letter by letter" in warning()
    write_encoder()
    assert not warning()
    table.loc[::4, "body"] = [f"包裹{n}" for n in range(30)]
    table.to_csv("tickets.csv", index=False)
    assert re.search(r"does not know 2\d% of the text", warning())


def test_freezing_rates_and_adapters_reach_each_encoder():
    write_encoder()
    write_tickets().assign(age=np.arange(120) % 7).to_csv("tickets.csv", index=False)
    mixed = f"{TUNING} dataset.text_columns=body"
    usual = assembly_of(mixed).start.trainable
    assert usual.frozen == {"body.words.embedding"}
    assert usual.lr_factors["body.norm.scale"] == 1
    assert usual.lr_factors["encoders.features.dense.kernel"] == 30
    changed = assembly_of(f"{mixed} model.freeze=[encoders.features] model.lora.rank=2")
    trained = changed.start.trainable.select(changed.network.shapes.params)
    assert {name.rpartition(".")[2] for name in trained if name.startswith("body")} == {
        "adapter_down",
        "adapter_up",
    }
    assert (
        "encoders.features.dense.adapter_up"
        in changed.network.shapes.params.keys() - trained.keys()
    )


def several_lengths():
    """Returns an experiment whose batches have more than one length."""
    write_encoder(layers=1)
    write_tickets(count=900, longest=60)
    with stage(f"{matching.DATA} {TUNING}") as built:
        lengths = {built.batches.first(step)[1]["inputs"].shape[1] for step in range(4)}
    assert len(lengths) > 1
    return f"{TABLE} model.pretrained={Path('encoder').resolve()} schedule.warmup_steps=0"


@pytest.mark.slow
def test_batches_of_several_lengths_train_alike_on_several_devices():
    placement = "device=cpu parallel=fsdp parallel.devices=2 train.accumulate=2"
    sgd = f"{several_lengths()} optimizer=momentum optimizer.lr=0.003"
    matching.assert_matches(sgd, placement, 1, 1e-5)
    one, two = (train(f"{matching.DATA} {sgd} train.steps=4 {x}").weights for x in ("", placement))
    assert matching.largest_difference(one, two) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("device", ["mindspore_cpu parallel=data parallel.devices=2", "openvino"])
def test_it_passes_parity(device):
    write_encoder(layers=1)
    table = write_tickets().assign(age=np.arange(120) % 7)
    table.assign(title=table["body"][::-1].to_numpy()).to_csv("tickets.csv", index=False)
    parity = "pipeline=parity pipeline.operators=none pipeline.steps=1 model.freeze=null"
    run = train(f"{TUNING} dataset.text_columns=[body,title] {parity} device={device}")
    assert run.tags["parity.verdict"] == "ok"
    graph = json.loads((run.journal.artifacts / "graph/graph.json").read_text())
    assert '"attention"' in json.dumps(graph)
