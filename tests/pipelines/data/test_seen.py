"""A model's memory of its examples, after the data has changed in the ways that files do."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from ropeway.errors import UserError
from ropeway.pipelines.assembly.held_out import held_out
from ropeway.pipelines.data.loading import load_dataset
from ropeway.pipelines.data.seen import Seen
from ropeway.pipelines.data.source import Examples, Source
from ropeway.pipelines.data.splitting import Fold
from tests.support import texts
from tests.support.driving import assembly_of, job, train
from tests.support.sources import split_source

TABLE = "dataset=table dataset.path=t.csv dataset.label_column=label"


def numbered(numbers, **more):
    """Examples whose only input is their number."""
    numbers = np.array(numbers)
    return Source(Examples(numbers[:, None].astype(np.float32), numbers % 2, **more), ("a", "b"))


def numbers(split):
    return {int(x) for x in split.examples.inputs[split.rows][:, 0]}


def honest(data, seen, trains_on=False):
    return held_out(data, data, seen, "the run", trains_on)


def read(overrides):
    return load_dataset(job(overrides).config.dataset)


@pytest.mark.parametrize(
    "later", [range(199, -1, -1), range(201), range(1, 200), [*range(200), *range(200)]]
)
def test_examples_keep_their_splits_when_rows_are_sorted_added_removed_or_repeated(later):
    before, fresh = split_source(numbered(range(200))), split_source(numbered(later))
    assert (numbers(fresh.test) | numbers(fresh.val)) & numbers(before.train)
    after, _ = honest(fresh, Seen.of(before))
    for name, split in before.splits.items():
        assert numbers(after.splits[name]) - {200} == numbers(split) & {*later}


def test_new_data_and_the_splits_that_the_user_gives_stay_as_they_are():
    seen = Seen.of(split_source(numbered(range(200))))
    new = split_source(numbered(range(200, 400)))
    source = numbered(range(200, 400))
    given = split_source(source.with_parts(source.parts | {"test": numbered(range(200)).train}))
    assert honest(new, seen)[0] is new and honest(given, seen)[0] is given


def test_a_groups_new_examples_follow_its_old_ones():
    before = split_source(numbered(range(200), groups=np.arange(200) % 50))
    fresh = split_source(numbered(range(400), groups=np.arange(400) % 50), seed=1)
    after, _ = honest(fresh, Seen.of(before))
    assert {x % 50 for x in numbers(after.test)} == {x % 50 for x in numbers(before.test)}


def test_the_folds_of_further_training_differ_and_hold_nothing_that_was_trained_on():
    before = split_source(numbered(range(100)))
    fresh = [split_source(numbered(range(200)), fold=Fold(n, 2)) for n in range(2)]
    first, second = (numbers(honest(x, Seen.of(before), trains_on=True)[0].test) for x in fresh)
    assert not first & second
    assert first | second == {*range(200)} - numbers(before.train)


def test_a_split_with_nothing_unseen_is_refused_and_so_is_a_run_without_a_record():
    before = split_source(numbered(range(100)), val_fraction=0, test_fraction=0)
    fresh = split_source(numbered(range(100)))
    with pytest.raises(UserError, match="has trained on every example that the test split"):
        honest(fresh, Seen.of(before))[1].require_unseen("test")
    without_keys = Seen(Seen.of(fresh).data)
    honest(fresh, without_keys)[1].require_unseen("val", "test")
    _, outcome = honest(split_source(numbered(range(101))), without_keys)
    outcome.require_unseen("train")
    with pytest.raises(UserError, match="no record of the examples"):
        outcome.require_unseen("test")


def test_rows_that_share_their_inputs_keep_their_numbers_in_each_split():
    def rows(split):
        return sorted(zip(split.examples.inputs[split.rows][:, 0], split.labels, strict=True))

    inputs, labels = np.random.default_rng(0).integers([[12], [2]], size=(2, 600))
    before, fresh = (
        split_source(Source(Examples(inputs[order, None] / 1, labels[order]), ("a", "b")))
        for order in (np.arange(600), np.argsort(inputs))
    )
    after, _ = honest(fresh, seen := Seen.of(before))
    assert all(rows(after.splits[name]) == rows(x) for name, x in before.splits.items())
    assert not seen.trained_on(before.source, before.val).any()
    assert seen.trained_on(before.source, before.train).sum() >= 600 - 2 * (600 - len(before.train))
    again, _ = honest(fresh, Seen.of(before, earlier=seen))
    assert rows(again.test) == rows(before.test)


def test_an_example_is_known_in_another_type_and_with_another_zero():
    values = np.random.default_rng(0).normal(size=(100, 8)).round(1) / 3
    before = split_source(Source(Examples(values)))
    assert np.signbit(values[values == 0]).any()
    after, _ = honest(split_source(Source(Examples(np.float32(values + 0)[::-1]))), Seen.of(before))
    assert {*(99 - after.test.rows)} == {*before.test.rows}


def test_a_group_is_known_by_its_name_when_all_its_rows_are_new():
    def visits(patients, seed):
        rows = {"x": np.random.default_rng(seed).normal(size=len(patients)), "patient": patients}
        pd.DataFrame(rows | {"label": ["no", "yes"] * (len(patients) // 2)}).to_csv("t.csv")
        return read(f"{TABLE} dataset.group_column=patient"), np.array(patients)

    before, old = visits([f"p{n // 4}" for n in range(200)], 0)
    fresh, new = visits([f"p{n // 4}" for n in range(28, 200)], 1)
    after, _ = honest(fresh, Seen.of(before))
    assert {*new[fresh.test.rows]} & {*old[before.train.rows]}
    assert {*new[after.test.rows]} == {*old[before.test.rows]} & {*new}


def test_a_run_that_started_from_one_without_a_record_asks_about_examples_that_it_does_not_know():
    first, second = split_source(numbered(range(100))), split_source(numbered(range(100, 200)))
    seen = Seen.of(second, earlier=Seen(Seen.of(first).data))
    honest(split_source(numbered(range(199, 99, -1))), seen)[1].require_unseen("val", "test")
    for record in seen, Seen.of(second, earlier=seen):
        with pytest.raises(UserError, match="no record of the examples"):
            honest(first, record)[1].require_unseen("test")


def test_a_weights_file_without_its_record_asks_about_other_data():
    mlp = "dataset=digits model=mlp train.steps=1"
    shutil.copy(train(mlp).journal.artifacts / "weights.safetensors", "copy.safetensors")
    assembly_of(f"{mlp} model.pretrained=copy.safetensors").held_out.require_unseen("test")
    other = assembly_of(f"{mlp} model.pretrained=copy.safetensors dataset.split_seed=1")
    with pytest.raises(UserError, match="no record of the examples"):
        other.held_out.require_unseen("test")


def test_a_row_is_known_after_a_new_category_and_a_corrected_label():
    random = np.random.default_rng(0)
    rows = {"size": random.normal(size=100), "town": random.choice(["Oslo", "Rome"], 100)}
    table = pd.DataFrame(rows | {"label": random.choice(["no", "yes"], 100)})
    table.to_csv("t.csv", index=False)
    before = read(TABLE)
    table["label"] = table["label"][::-1].to_numpy()
    table.loc[100] = 0.5, "Bern", "no"  # which sorts first, and so changes the others' codes
    table.to_csv("t.csv", index=False)
    after, _ = honest(read(TABLE), Seen.of(before))
    assert {*after.test.rows} - {100} == {*before.test.rows}


@pytest.mark.parametrize("context", [32, 64, 100])
def test_a_text_is_known_wherever_its_windows_begin(context):
    letters = "".join(np.random.default_rng(0).choice([*"abcdefgh "], 30_000))
    old, new, text = letters[:20_000], letters[20_000:], "dataset=text dataset.path=t.txt"
    Path("t.txt").write_text(old)
    seen = Seen.of(read(f"{text} dataset.context=64 dataset.val_fraction=0"))
    Path("t.txt").write_text(old[13:8000] + new[:7000] + old[8000:11_000])
    after, _ = honest(read(f"{text} dataset.context={2 * context} dataset.test_fraction=0.4"), seen)
    tested = map(
        after.source.schema.language.tokenizer.decode, after.test.examples.inputs[after.test.rows]
    )
    assert len(after.test) > 15 and all(window[31:-31] in new for window in tested)


def test_conversations_that_share_a_long_prompt_are_told_apart():
    texts.write_tokenizer("tokenizer")
    lines = [{"prompt": "Be brief. " * 20 + f"{n}?", "completion": "yes"} for n in range(80)]
    overrides = "dataset=text dataset.path=t.jsonl dataset.tokenizer=./tokenizer"
    texts.write_lines("t.jsonl", lines)
    before = read(overrides)
    texts.write_lines("t.jsonl", lines[::-1])
    after, _ = honest(read(f"{overrides} dataset.context=300"), Seen.of(before))
    assert {*(79 - after.test.rows)} == {*before.test.rows}


def test_photos_are_known_to_a_run_that_reads_them_at_another_size():
    random = np.random.default_rng(0)
    for number in range(40):
        (folder := Path("photos", "ab"[number % 2])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(256, size=(8, 8), dtype="u1")).save(
            folder / f"{number}.png"
        )
    photos = "dataset=image_folder dataset.path=photos model=resnet_block model.channels=2"
    before = read(photos)
    file = train(f"{photos} train.batch_size=4 train.steps=1").journal.artifacts
    later = f"{photos} dataset.image_size=16 dataset.split_seed=1"
    assert {*read(later).test.rows} & {*before.train.rows}
    after = assembly_of(f"{later} model.pretrained={file}/weights.safetensors").data
    assert {*after.test.rows} == {*before.test.rows}
