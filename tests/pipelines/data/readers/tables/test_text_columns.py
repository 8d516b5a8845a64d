"""Texts as inputs: how they are read, cut, split and batched."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ropeway.errors import UserError
from ropeway.pipelines.assembly.batching import make_batches
from ropeway.pipelines.data.fields import vocabulary
from ropeway.pipelines.data.fields.text import Text
from ropeway.pipelines.data.fields.values import whole
from ropeway.pipelines.data.source import Examples
from ropeway.pipelines.data.splits import Split
from ropeway.pipelines.data.trimming import Trimming
from ropeway.pipelines.data.unlabelled import from_memory, read_unlabelled
from tests.support import tickets
from tests.support.driving import assembly_of
from tests.support.tickets import TABLE, VOCABULARY, write_tickets

WORDS = f"{TABLE} model=mlp dataset.text_columns=body"


def tokens_of(cells, length=12):
    columns = tuple("abc"[: np.ndim(cells) == 1 or len(cells[0])])
    field = Text(tokenizer=vocabulary.word_pieces(VOCABULARY), length=length, columns=columns)
    ids = whole(field.encode(field.read(cells), field)["text"])
    return [" ".join(VOCABULARY[x] for x in row if x) for row in ids]


def test_every_spelling_of_a_gap_is_an_empty_text():
    assert {*tokens_of(["", " ", None, np.nan, pd.NA, "N/A", "null"])} == {"[CLS] [SEP]"}


def test_odd_texts_are_ordinary():
    found = tokens_of(["Help 😀 \ud800", "my [PAD] parcel", 12.0, b"late", "late " * 10**6], 6)
    assert found == [
        "[CLS] help [UNK] ? [SEP]",
        "[CLS] my parcel [SEP]",
        "[CLS] 1 ##2 [SEP]",
        "[CLS] late [SEP]",
        "[CLS] late late late late [SEP]",
    ]


def test_the_longest_columns_are_cut_first():
    assert tokens_of([["my " * 20, "help", "late " * 20]]) == [
        "[CLS] my my my [SEP] help [SEP] late late late late [SEP]"
    ]


@given(st.lists(st.text(), min_size=1, max_size=4))
def test_a_learnt_vocabulary_is_the_same_in_any_order_and_knows_its_letters(texts):
    texts = [x.encode(errors="replace").decode() for x in texts]
    assert vocabulary.learnt_from(texts) == vocabulary.learnt_from(texts[::-1])
    tokenizer = vocabulary.learnt_from([*texts, *["Größe, карта 山"] * 2])
    assert len(ids := tokenizer.encode("größe, КАРТА 山")) == 4 and 1 not in ids


def test_the_length_fits_the_training_texts_and_longer_ones_are_reported():
    table = write_tickets()
    table.loc[0, "body"] = "late " * 5000
    table.to_csv("tickets.csv", index=False)
    whole_table = f"{WORDS} dataset.val_fraction=0 dataset.test_fraction=0"
    text = assembly_of(whole_table).blueprint.schema.text
    assert text.length == 256
    assert text.novelties(text.read(table["body"]))[0].startswith("1 of 120 texts are cut off")
    write_tickets()
    schema = assembly_of(whole_table).blueprint.schema
    assert schema.text.length == 16  # 13 words and two markers
    assert from_memory(["late " * 14, "late " * 15], schema).warnings[0].startswith("1 of 2 texts")


@pytest.mark.parametrize(
    "beside", [{}, {"age": np.arange(160) % 7}], ids=["alone", "with a number"]
)
def test_copies_of_a_text_stay_in_one_split_in_any_case(beside):
    table = tickets.tickets(80).drop(columns="id")
    table["body"] += " and so on, as I have said before"
    shouted = table.assign(body=table["body"].str.upper())
    pd.concat([table, shouted]).assign(**beside).to_csv("tickets.csv", index=False)
    data = assembly_of(WORDS).data
    known, new = ({text.lower() for text in x.texts.flat} for x in (data.train, data.test))
    assert new and not known & new
    pd.concat([table, table]).assign(**beside).to_csv("tickets.csv", index=False)
    assert assembly_of(WORDS).data.source.sha256 != data.source.sha256


@pytest.mark.parametrize("file", ["new.csv", "new.parquet", "new.xlsx"])
def test_a_column_of_new_texts_keeps_its_empty_rows_and_its_punctuation(file):
    write_tickets()
    texts = [None, "late; again", None, "my refund, please", "#fail!", "locked; locked"]
    writer = getattr(pd.DataFrame({"body": texts}), f"to_{file[4:].replace('xlsx', 'excel')}")
    writer(file, index=False)
    schema = assembly_of(WORDS).blueprint.schema
    found, given = read_unlabelled(Path(file), schema, {}).split, from_memory(texts, schema).split
    np.testing.assert_array_equal(whole(found.examples.inputs), whole(given.examples.inputs))
    assert (given.lengths == 2).tolist() == [x is None for x in texts]


def test_a_heading_may_be_one_of_its_columns_labels():
    table = tickets.tickets()[["body", "topic"]]
    table.set_axis(["text", label := table.topic[0]], axis=1).to_csv("tickets.csv", index=False)
    data = assembly_of(f"{TABLE} dataset.label_column={label} model.pretrained=false").data
    assert len(data.source.train) == 120 and data.source.schema.text.columns == ("text",)


def test_a_file_without_a_header_loses_no_text():
    tickets.tickets()[["body", "topic"]].to_csv("tickets.csv", header=False, index=False)
    data = assembly_of(f"{TABLE} dataset.label_column=1 model.pretrained=false").data
    assert len(data.source.train) == 120 and data.source.schema.text.columns == ("0",)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("dataset.label_column=topc model.pooling=mean", "topc is not a column"),
        (
            "dataset.path=absent.csv model.pooling=mean model.pretrained=./encoder",
            "absent.csv does",
        ),
        ("model=lenet5 dataset.text_columns=body", "cannot read text"),
        ("model=mlp dataset.text_columns=blank", "Every training text in blank is empty"),
    ],
)
def test_a_mistake_is_named(overrides, message):
    write_tickets().assign(blank="").to_csv("tickets.csv", index=False)
    tickets.write_encoder()
    with pytest.raises(UserError, match=message):
        _ = assembly_of(f"{TABLE} {overrides}").network


def test_mlp_leaves_text_out_unless_it_is_named():
    write_tickets()
    with pytest.raises(UserError, match=r"only text to learn from \(body\).*model=bert"):
        assembly_of(f"{TABLE} model=mlp")
    write_tickets().assign(age=np.arange(120) % 7).to_csv("tickets.csv", index=False)
    assert assembly_of(f"{TABLE} model=mlp").blueprint.schema.text is None
    assert assembly_of(WORDS).blueprint.schema.text.columns == ("body",)


def test_a_folder_of_texts_has_a_class_for_each_folder_in_any_encoding():
    for number, (_, body, topic) in enumerate(tickets.tickets(60).to_numpy()):
        Path("mail", topic).mkdir(parents=True, exist_ok=True)
        encoding = ("utf-8", "utf-8-sig", "utf-16")[number % 3]
        Path("mail", topic, f"{number}.txt").write_text(f"{body}\r\nGrüße", encoding, newline="")
    Path("mail/unsup").mkdir()
    Path("mail/unsup/0.txt").write_text("no label")
    assembly = assembly_of("dataset=text_folder dataset.path=mail model=mlp")
    source = assembly.data.source.raw
    assert source.class_names == ("billing", "delivery", "login")
    assert sorted(source.train.inputs.flat) == sorted(tickets.tickets(60)["body"] + "\nGrüße")
    read = read_unlabelled(Path("mail/login"), schema := assembly.blueprint.schema, {})
    assert read.files == sorted(x.name for x in Path("mail/login").iterdir())
    write_tickets()
    read = read_unlabelled(Path("tickets.csv"), schema, {})
    assert read.notes == ["The text is taken from body."] and read.ids["id"][0] == "T0000"


def test_a_text_file_is_a_text_on_each_line_unless_it_has_the_header():
    write_tickets()
    schema = assembly_of(WORDS).blueprint.schema
    Path("new.txt").write_text("late, again\n\nmy refund, please, thanks\n")
    assert read_unlabelled(Path("new.txt"), schema, {}).places == {"row": [1, 3]}
    Path("new.txt").write_text("id\tBody\nA\tlate again\n")
    assert read_unlabelled(Path("new.txt"), schema, {}).ids == {"id": ["A"]}


def test_a_users_list_of_strings_is_a_text():
    assembly = assembly_of("dataset._target_=tests.support.tickets.as_strings model=mlp")
    assert assembly.blueprint.schema.text.length == 16
    assert assembly.data.train.examples.original(0) == {"text": tickets.tickets()["body"][0]}


def test_batches_hold_each_example_once_with_little_padding_and_lose_no_token():
    write_tickets(count=2000, longest=100)
    assembly = assembly_of(f"{WORDS} train.batch_size=16")
    batches, split = make_batches(assembly), assembly.data.train
    epochs = [[batches.first(n)[1]["inputs"] for n in range(x, x + 90)] for x in (0, 90)]
    rows = [tuple(row[row != 0]) for batch in epochs[0] for row in batch]
    assert sorted(rows) == sorted(tuple(x[x != 0]) for x in split.take(np.arange(1440))["inputs"])
    assert sum(x.size for x in epochs[0]) < 1.35 * split.lengths.sum()
    lengths = [[x.shape[1] for x in epoch] for epoch in epochs]
    assert lengths[0] != lengths[1] and lengths[0] != sorted(lengths[0])


def test_a_text_that_is_longer_than_those_fitted_to_keeps_all_its_tokens():
    examples = Examples(np.ones((3, 100), int), lengths=np.array([5, 30, 99]))
    split = Split(examples, np.arange(3))
    trimming = Trimming.fitted_to(split.select(slice(1)), "text")
    assert [trimming.shape_of(split, np.array([n])) for n in range(3)] == [8, 32, 100]


def test_a_users_model_gets_the_whole_length_unless_it_ignores_padding():
    write_tickets().assign(age=np.arange(120) % 7).to_csv("tickets.csv", index=False)
    own = "model._target_=tests.support.photos.Mixed ~model.hidden ~model.dropout"
    assert make_batches(assembly_of(f"{WORDS} {own}")).shaping is None
