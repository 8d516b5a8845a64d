"""By default, what would flatter a score stays out of the splits that give it."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from ropeway.errors import UserError
from ropeway.pipelines.data.leaks import giveaways
from ropeway.pipelines.data.loading import load_dataset
from ropeway.pipelines.data.readers.sources.checks import check_source
from ropeway.pipelines.data.source import Examples, Source
from ropeway.pipelines.data.splitting import Fold
from tests.support import tables, texts
from tests.support.driving import job, train
from tests.support.sources import split_source

TABLE = "dataset=table dataset.path=t.csv dataset.label_column=label"
FIT = "model=mlp optimizer=adam optimizer.lr=0.01 train.epochs=30"


def read(overrides="", dataset=TABLE):
    return load_dataset(job(f"{dataset} {overrides}").config.dataset)


def save(**columns):
    (table := pd.DataFrame(columns)).to_csv("t.csv", index=False)
    return table


def people(rows_each, noise):
    """Rows of 100 people, in a random order. Each person's label is a coin flip."""
    random = np.random.default_rng(0)
    who = random.permutation(np.repeat(np.arange(100), rows_each))
    values = random.normal(size=(100, 12))[who] + noise * random.normal(size=(len(who), 12))
    columns = {f"x{n}": x.round(3) for n, x in enumerate(values.T)}
    return who, columns | {"label": random.choice(["no", "yes"], 100)[who]}


def are_apart(data, who):
    found = [{*who[split.rows]} for split in data.splits.values()]
    return all(found) and sum(map(len, found)) == len(set().union(*found))


def columns_of(data):
    return {column.name: column.kind for column in data.source.schema.columns}


def test_coin_flips_cannot_be_learnt_from_a_patients_other_rows():
    who, columns = people(8, noise=0.1)
    save(patient_id=[f"P{n}" for n in who], **columns)
    assert train(f"{TABLE} {FIT}").metrics["test/accuracy"] < 0.8  # which is 20 people's flips
    assert train(f"{TABLE} {FIT} dataset.infer_splits=false").metrics["test/accuracy"] > 0.95


@pytest.mark.parametrize(
    "heading", ["patient_id", "PatientID", "patient", "Subject no.", "user_uuid", "order_id"]
)
@pytest.mark.parametrize("spelling", ["P{}", "{}"])
def test_the_rows_of_a_repeated_id_stay_in_one_split(heading, spelling):
    who, columns = people(8, noise=0.1)
    save(**{"row_id": range(800), heading: [*map(spelling.format, who)]}, **columns)
    assert are_apart(data := read(), who) and are_apart(read("dataset.folds=3 dataset.fold=1"), who)
    assert heading not in columns_of(data) and f"same {heading} stay" in data.plan()["splits"]


def test_people_decide_before_other_ids_and_however_many_rows_each_has():
    who, columns = people(120, noise=0.1)
    save(doctor_id=np.arange(len(who)) % 40 * 300 + who % 5, patient_id=who, **columns)
    assert are_apart(data := read(), who) and "patient_id" not in columns_of(data)
    assert "not those with the same doctor_id" in data.note


def test_copies_and_the_rows_of_an_id_both_stay_together():
    who, columns = people(4, noise=0)
    save(order_id=(orders := np.r_[0, 0, 2:400]), **columns)
    assert are_apart(data := read(), who) and are_apart(data, orders)


def test_an_id_or_a_row_that_fills_much_of_a_table_leaves_the_splits_their_sizes():
    random = np.random.default_rng(0)
    is_active = random.random(3000) < 0.4
    values = {name: random.normal(size=3000) * is_active + 0 for name in "abc"}
    referrers = random.integers(1, 400, 3000) * is_active
    save(referrer_id=referrers, **values, label=random.choice(["no", "yes"], 3000))
    for seed in range(4):
        assert len(read(f"dataset.split_seed={seed}").test) == pytest.approx(600, abs=10)


def test_related_categories_are_no_copies():
    town, plan = np.random.default_rng(0).integers([[200], [4]], size=(2, 2000))
    words = {"town": town, "state": town // 10, "zone": town // 50, "plan": plan, "label": town % 2}
    save(**{name: [f"{name} {x}" for x in values] for name, values in words.items()})
    assert read().part_hashes == read("dataset.infer_splits=false").part_hashes


def test_an_inferred_group_yields_to_the_users_splits_and_allows_gaps():
    who, columns = people(8, noise=0.1)
    parts = np.where(np.arange(800) < 600, "train", "test")
    save(patient_id=np.where(np.arange(800) % 50, who, np.nan), part=parts, **columns)
    data, named = read(), np.where(np.arange(800) % 50, who, np.arange(1000, 1800))
    assert len(data.test) == 200 and not {*named[data.train.rows]} & {*named[data.val.rows]}


def test_an_inferred_rule_that_cannot_be_kept_is_dropped_and_named():
    save(case_id=[0, 0, 1, 1, 2, 2, 3, 3, 4, 4], x=np.arange(10) / 7, label=["no", "yes"] * 5)
    data = read("dataset.folds=10 dataset.fold=0")
    assert len(data.test) == 1 and "too few examples for the rule" in data.note


def test_an_id_with_few_values_is_a_category():
    store = np.random.default_rng(0).integers(1, 7, 600)
    save(store_id=store, x=np.arange(600) / 7, label=np.where(store % 2, "kept", "returned"))
    assert columns_of(read()) == {"store_id": "category", "x": "number"}
    assert read().note == "" and [*columns_of(read("dataset.simple_columns=true"))] == ["x"]


def test_copies_stay_in_one_split_and_the_folds_cover_them_once():
    who, columns = people(4, noise=0)
    save(**columns)
    assert are_apart(read(), who) and not are_apart(read("dataset.infer_splits=false"), who)
    folds = [read(f"dataset.folds=4 dataset.fold={n}") for n in range(4)]
    assert sorted(row for x in folds for row in x.test.rows) == [*range(400)]
    assert all(are_apart(x, who) for x in folds)


def test_copies_among_photos_and_conversations_stay_in_one_split():
    pixels = np.random.default_rng(0).integers(256, size=(30, 8, 8), dtype="u1")
    for n in range(120):
        (folder := Path("photos", "ab"[n % 2])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels[n % 30]).save(folder / f"{n}.png")
    photos = read(dataset="dataset=image_folder dataset.path=photos")
    assert are_apart(photos, photos.source.train.digests)
    words = np.random.default_rng(0).choice([*"abcdefghij"], (30, 12))
    lines = [{"prompt": "".join(words[n % 30]), "completion": "yes"} for n in range(120)]
    texts.write_lines("t.jsonl", lines)
    assert are_apart(read(dataset="dataset=text dataset.path=t.jsonl"), np.arange(120) % 30)


def test_one_copy_moves_no_other_row():
    inputs = np.random.default_rng(0).normal(size=(200, 5))
    plain = split_source(Source(Examples(inputs)))
    first, second = sorted([plain.test.rows[0], plain.train.rows[-1]])
    inputs[second] = inputs[first]
    assert {*split_source(Source(Examples(inputs))).test.rows} ^ {*plain.test.rows} == {second}


@pytest.mark.parametrize("kind", ["categories", "one-hot", "redundant", "constant"])
def test_rows_that_agree_by_chance_are_split_as_any_others(kind):
    codes = np.random.default_rng(0).integers([5, 4, 3], size=(2000, 3))
    inputs = {
        "categories": codes,
        "one-hot": np.hstack([np.eye(5)[x] for x in codes.T]),
        "redundant": np.c_[codes, codes[:, 0] * 4 + codes[:, 1]],
        "constant": np.ones((2000, 3)),
    }[kind]
    data, plain = (split_source(Source(Examples(inputs)), infers=x) for x in (True, False))
    assert data.part_hashes == plain.part_hashes and bool(data.note) == (kind == "constant")


def test_splits_that_the_user_gave_are_also_scored_without_their_copies():
    who, columns = people(2, noise=0)
    save(part=np.where(np.arange(200) < 120, "train", "test"), **columns)
    metrics = train(f"{TABLE} {FIT} dataset.val_fraction=0").metrics
    new = np.count_nonzero(~np.isin(who[120:], who[:120]))
    assert (metrics["test/examples"], metrics["without_copies/test/examples"]) == (80, new)
    right = 80 * metrics["test/accuracy"] - new * metrics["without_copies/test/accuracy"]
    assert right == pytest.approx(80 - new)  # the copies, which it has learnt by heart


@pytest.mark.parametrize(
    ("heading", "times"),
    [
        ("Month", pd.period_range("1949-01", periods=120, freq="M").astype(str)),
        ("traded", pd.bdate_range("2020-01-01", periods=120).strftime("%d.%m.%Y")),
        ("at", pd.date_range("2020-01-01", periods=120, freq="h").astype(str)),
        ("season", range(1900, 2020)),
        ("Week", range(120)),
        ("time_s", range(0, 1200, 10)),
    ],
)
def test_a_regular_series_is_split_by_its_time_which_is_an_input_and_no_leak(heading, times):
    order = np.random.default_rng(0).permutation(120)
    rain = np.random.default_rng(1).normal(size=120)
    save(**{heading: np.array(times)[order]}, rain=rain, label=order * 1.5)
    data = read()
    assert [sorted(order[x.rows]) for x in (data.val, data.test)] == [
        [*range(86, 96)],
        [*range(96, 120)],
    ]
    assert heading in columns_of(data) and giveaways(data) == []
    assert giveaways(read("dataset.infer_splits=false dataset.keep_row_numbers=true")) == [heading]


@pytest.mark.parametrize(
    "times",
    [
        {"period": [f"{1990 + n // 4}Q{n % 4 + 1}" for n in range(120)]},
        {"period": [f"q{n % 4 + 1} {1990 + n // 4}" for n in range(120)]},
        {"Year": 1990 + np.arange(120) // 12, "Month": [*"ABCDEFGHIJKL"] * 10},
        {"year": 1990 + np.arange(120) // 4, "quarter": np.arange(120) % 4 + 1},
    ],
)
def test_a_series_of_quarters_or_of_years_and_months_is_split_by_time(times):
    order = np.random.default_rng(0).permutation(120)
    shuffled = {heading: np.array(x)[order] for heading, x in times.items()}
    save(**shuffled, rain=np.random.default_rng(1).normal(size=120), label=order * 1.5)
    data = read()
    assert sorted(order[data.test.rows]) == [*range(96, 120)] and giveaways(data) == []
    assert order[data.train.rows].max() < order[data.val.rows].min()


def test_many_rows_for_each_month_are_no_series():
    year, month, x = np.random.default_rng(0).integers([[6], [12], [99]], size=(3, 600))
    save(year=2000 + year, month=month, x=x, label=x / 7)
    assert read().note == ""


@pytest.mark.parametrize("heading", ["day", ""])
def test_a_series_may_have_a_repeat_a_gap_and_another_id(heading):
    days = [*pd.date_range("2020-01-01", periods=200).astype(str)]
    days[7], days[190] = days[8], None
    save(
        **{heading: days},
        sale_id=np.arange(200) % 20,
        x=np.sin(range(200)),
        label=np.arange(200) / 7,
    )
    assert [*(data := read()).test.rows] == [*range(159, 190), *range(191, 200)]
    assert giveaways(data) == []


@pytest.mark.parametrize(("heading", "first"), [("no", 2001), ("time", 0)])
def test_row_numbers_of_a_sorted_file_stay_out_whatever_they_look_like(heading, first):
    save(
        **{heading: range(first, first + 150)}, x=np.sin(range(150)), label=np.repeat([*"abc"], 50)
    )
    assert ([*columns_of(data := read())], data.note) == (["x"], "")


def test_row_numbers_and_scattered_dates_are_no_series():
    days = np.random.default_rng(0).choice(3000, 120, replace=False)
    save(n=range(120), born=np.datetime64("1990-01-01") + days, label=np.repeat(["a", "b"], 60))
    assert ([*columns_of(data := read())], data.note) == (["born"], "")


@pytest.mark.parametrize("name", ["val", "test"])
def test_a_fraction_of_0_is_obeyed_beside_a_split_column(name):
    save(part=["train", "train", "val", "test"] * 20, x=np.arange(80) / 7, label=[*"abcde"] * 16)
    data = read(f"dataset.{name}_fraction=0")
    assert (len(data.splits[name]), len(data.train), len(data.val) + len(data.test)) == (0, 40, 20)


def test_a_test_split_that_is_cut_beside_a_given_validation_split_is_announced():
    save(part=["train", "val"] * 40, x=np.arange(80) / 7, label=[*"abcde"] * 16)
    assert read().note == "the test split is cut from the training data"


DAYS = pd.Series(pd.date_range("2024-01-01", periods=50)[::-1])


@pytest.mark.parametrize(
    "times",
    [DAYS, DAYS.to_numpy(), [*DAYS.dt.date], DAYS.astype(str), DAYS.dt.tz_localize("CET")],
    ids=["series", "array", "dates", "texts", "zoned"],
)
def test_times_may_be_dates(times):
    source = check_source(Source(Examples(np.arange(50.0)[:, None], times=times)), "auto")
    assert [*split_source(source).test.rows] == [*range(10)]
    assert [*split_source(source, fold=Fold(3, 4)).test.rows] == [*range(10)]


def test_a_time_that_is_no_date_is_named():
    with pytest.raises(UserError, match="time of row 2"):
        check_source(Source(Examples(np.eye(2), times=["2024-01-01", "soon"])), "auto")


def test_an_id_that_is_taken_for_a_placeholder_is_mentioned():
    ids = [0] * 40 + [1 + n // 3 for n in range(60)]
    table = pd.DataFrame({"patient_id": ids, "x": np.sin(np.arange(100)), "label": [0, 1] * 50})
    assert "but for a value in over a quarter of the rows" in tables.read(table).note
    assert "but for" not in tables.read(table[40:]).note
