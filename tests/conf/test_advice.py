"""`model=auto`, and the recipes that models bring."""

import random
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ropeway.conf.composer import Composer
from ropeway.errors import UserError
from tests.support import photos, tables, tickets
from tests.support.driving import assembly_of, job
from tests.support.tickets import TABLE, TUNING, write_encoder, write_tickets


@pytest.mark.parametrize(
    ("overrides", "option", "optimizer"),
    [
        ("", "lenet5", "momentum"),
        ("model=auto model.hidden=[8,8]", "lenet5", "momentum"),
        ("experiment=quickstart_mlp model=auto", "lenet5", "adam"),
        ("dataset=diabetes model.members=2", "tabular", "adamw"),
        ("dataset=image_masks dataset.path=cells model.width=4", "unet", "momentum"),
        ("dataset=text dataset.path=story.txt optimizer.b2=0.9", "gpt", "adamw"),
        ("dataset=npz dataset.path=flat.npz", "tabular", "adamw"),
        ("dataset=npz dataset.path=images.npz", "lenet5", "momentum"),
        ("dataset=table dataset.path=absent.csv", "tabular", "adamw"),
        (f"{TUNING} model.dropout=0", "bert", "adamw"),
    ],
)
def test_it_follows_the_data(overrides, option, optimizer):
    write_tickets()
    for name, shape in ("flat", (40, 6)), ("images", (40, 8, 8, 3)):
        np.savez(f"{name}.npz", x=np.random.RandomState(0).rand(*shape), y=np.arange(40) % 2)
    chosen = job(overrides)
    assert (chosen.choices["model"], chosen.choices["optimizer"]) == (option, optimizer)
    assert option in chosen.config.model.target.lower() and chosen.advice.startswith(
        f"model={option}, for "
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "option"), [("as_strings", "bert"), ("as_features", "tabular")]
)
def test_it_looks_at_a_users_own_dataset(function, option):
    overrides = f"dataset._target_=tests.support.tickets.{function} model.pretrained=false"
    assert job(overrides).choices["model"] == option


def test_an_experiment_and_the_command_line_override_the_recipe():
    write_tickets()
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/slow.yaml").write_text(
        "# @package _global_\ndefaults: [override /schedule: step]\ntrain: {epochs: 7}\n"
    )
    usual = job(TUNING).config
    assert (usual.optimizer.lr, usual.train.epochs, usual.optimizer.clip_norm) == (1e-4, 2, 1)
    lines = [*TUNING.split(), "experiment=slow", "optimizer=sgd", "optimizer.lr=0.5"]
    changed = Composer(extra_folder="mine").job(lines)
    assert (changed.choices["optimizer"], changed.choices["schedule"]) == ("sgd", "step")
    assert (changed.config.optimizer.lr, changed.config.train.epochs) == (0.5, 7)


def test_a_stage_with_data_of_its_own_gets_a_model_and_a_recipe_for_that():
    write_tickets()
    Path("mine/pipeline").mkdir(parents=True)
    Path("mine/pipeline/both.yaml").write_text(
        "stages:\n  digits: {use: train}\n  words:\n    use: train\n    overrides: "
        "{dataset: table, dataset.path: tickets.csv, dataset.label_column: topic, "
        "model.pretrained: false}\n"
    )
    stages = Composer(extra_folder="mine").job(["pipeline=both", "train.batch_size=8"]).stages
    digits, words = (x.job for x in stages.values())
    assert (digits.choices["model"], words.choices["model"]) == ("lenet5", "bert")
    assert (words.choices["optimizer"], words.config.train.batch_size) == ("adamw", 8)


def test_text_that_adds_little_is_left_out_and_needs_no_encoder():
    tables.customers(600).to_csv("t.csv", index=False)
    absent = "'model.usual_weights=[./absent,./too]'"
    chosen = job(f"dataset=table dataset.path=t.csv dataset.label_column=churned {absent}")
    assert chosen.choices["model"] == "tabular" and chosen.config.dataset.text_columns is None
    assert "the text in remark is left out, as it adds little" in chosen.advice


def test_only_the_columns_that_tell_something_are_read():
    table, draw = tickets.tickets(400), random.Random(1)
    hint = table["topic"].where(np.arange(400) % 2 == 0, "none")
    noise = [tickets.sentence(draw, "ok") for _ in range(400)]
    table = table.assign(hint=hint, noise=noise).rename(columns={"body": "it's ${x}, a"})
    table.to_csv("tickets.csv", index=False)
    assert job(TUNING).config.dataset.text_columns == ["it's ${x}, a"]
    assert job(f"{TUNING} dataset.text_columns=noise").config.dataset.text_columns == "noise"


@pytest.mark.parametrize(
    "texts",
    [
        [f"我的包裹第{n}天还没有到" for n in range(100)],
        [f"my parcel is {n // 4} days late" for n in range(100)],  # each stands four times
    ],
)
def test_text_without_spaces_or_with_repeats_is_text(texts):
    pd.DataFrame({"body": texts, "topic": np.arange(100) // 4 % 2}).to_csv(
        "tickets.csv", index=False
    )
    assert job(TUNING).config.dataset.text_columns == ["body"]


def test_images_beside_other_columns_are_read_if_their_files_exist():
    table = photos.write_photos().assign(age=np.arange(60) % 7)
    table.to_csv("t.csv", index=False)
    chosen = job(overrides := "dataset=table dataset.path=t.csv")
    assert (chosen.choices["model"], chosen.config.dataset.image_columns) == ("mixed", ["scan"])
    Path("photos").rename(".gone")
    assert job(overrides).choices["model"] == "tabular"


def test_the_encoder_is_the_first_unless_another_knows_the_text_better():
    russian = ["где", "моя", "посылка"]
    write_encoder("english")
    write_encoder("both", vocabulary=[*tickets.VOCABULARY, *russian])
    overrides = f"{TABLE} 'model.usual_weights=[./english,./both]'"
    table = write_tickets()
    assert Path(job(overrides).config.model.source).name == "english"
    table.loc[::4, "body"] = [f"где моя посылка {n}" for n in range(30)]
    table.to_csv("tickets.csv", index=False)
    assert Path(job(overrides).config.model.source).name == "both"


def test_without_a_network_it_says_what_to_do(monkeypatch, tmp_path, capsys):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    write_tickets()
    with pytest.raises(UserError, match=r"Without a network.*hf download.*model.pretrained=false"):
        assembly_of(TABLE)
    assert "could not be compared" in job(f"{TABLE} pipeline=audit").advice
    assert "Downloading the settings and tokenizer of sentence-" in capsys.readouterr().out
