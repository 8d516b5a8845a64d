"""What each column of a table is taken for, and the inputs that it becomes."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ropeway.errors import UserError
from ropeway.pipelines.data.leaks import giveaways
from ropeway.pipelines.data.readers.tables import formats
from ropeway.pipelines.serving.inputs import encode
from tests.support.tables import customers, read

CHURN = "dataset.label_column=churned"
RANDOM = np.random.default_rng(0)
NOISE = pd.DataFrame({"x": RANDOM.normal(size=120).round(4), "label": list("abc") * 40})


def kinds(data):
    left_out = {name: why.partition(":")[0] for name, why in data.source.schema.layout.left_out}
    return {column.name: column.kind for column in data.source.schema.columns} | left_out


def inputs(split):
    return split.take(np.arange(len(split)))["inputs"]


def cycled(*cells):
    return NOISE.assign(c=np.resize(np.array(cells, object), len(NOISE)))


def test_each_column_is_judged_and_the_plan_says_how():
    data = read(customers(), CHURN)
    assert kinds(data) == {
        "customer_id": "id",
        "age": "number",
        "spend": "number",
        "plan": "category",
        "town": "category",
        "joined": "date",
        "newsletter": "boolean",
        "remark": "free text",
        "country": "constant",
    }
    plan = data.plan()
    assert plan["categories"] == "plan (3 one-hot), town (40 embedded)"
    assert "country (constant: it has one value)" in plan["left out"]


def test_a_setting_overrides_each_decision():
    table = customers().assign(code=RANDOM.integers(0, 2, 600))
    overrides = (
        "dataset.number_columns=customer_id dataset.category_columns=[age,country,remark] "
        "dataset.boolean_columns=code dataset.id_column=spend dataset.ignore_columns=[joined]"
    )
    found = kinds(data := read(table, f"{CHURN} {overrides} dataset.one_hot_limit=1000"))
    names = "customer_id", "age", "country", "remark", "code", "spend", "joined"
    assert [found[x] for x in names] == ["number", *["category"] * 3, "boolean", "id", "ignored"]
    assert data.source.schema.category_counts == ()


def with_dates(table, form):
    return table.assign(joined=table.joined.dt.strftime(form))


def under_a_title(table):
    with pd.ExcelWriter("t.xlsx") as book:
        pd.DataFrame().to_excel(book, sheet_name="Empty")
        pd.DataFrame(["Customers, 2024"]).to_excel(book, index=False, header=False)
        table.to_excel(book, index=False, startrow=2)


def with_empty_rows(table):
    lines = table.to_csv(index=False).splitlines()
    Path("t.csv").write_text("\r\n".join(["Our customers", "", *lines[:9], ",,", *lines[9:], ""]))


SAVED = {
    "t.parquet": lambda x: x.to_parquet("t.parquet"),
    "t.pq": lambda x: x.astype({"plan": "category", "spend": "float32"}).to_parquet("t.pq"),
    "t.xlsx": lambda x: x.to_excel("t.xlsx", index=False),
    "t.xlsx under a title": under_a_title,
    "t.tsv.xz": lambda x: x.to_csv("t.tsv.xz", sep="\t", index=False, na_rep="?"),
    "t.csv with its index": lambda x: x.to_csv("t.csv", na_rep="null"),
    "t.csv with empty rows": with_empty_rows,
    "t.csv all quoted": lambda x: x.to_csv("t.csv", index=False, quoting=1, na_rep="NaN"),
    "t.csv from a German Excel": lambda x: with_dates(x, "%d.%m.%Y").to_csv(
        "t.csv", sep=";", decimal=",", index=False, encoding="cp1252"
    ),
    "t.csv with thousands": lambda x: x.assign(spend=x.spend.map("{:,.2f}".format)).to_csv(
        "t.csv", index=False, encoding="utf-16", na_rep="NA"
    ),
    "t.csv in capitals": lambda x: x.assign(
        plan=x.plan.str.upper(), newsletter=x.newsletter.map({True: "YES", False: "no"})
    ).to_csv("t.csv", index=False),
    **{
        f"t.csv {form}": lambda x, form=form: with_dates(x, form).to_csv("t.csv", index=False)
        for form in ("%m/%d/%Y", "%d/%m/%y", "%d %b %Y", "%B %d, %Y", "%Y/%m/%d", "%FT%TZ")
    },
}


@pytest.mark.parametrize("way", SAVED)
def test_a_table_is_the_same_however_it_was_saved(way):
    clean = read(table := customers(200), CHURN, "clean.csv")
    SAVED[way](table)
    other = read(None, CHURN, way.split()[0])
    assert other.source.sha256 == clean.source.sha256
    np.testing.assert_equal(inputs(other.test), inputs(clean.test))


@pytest.mark.parametrize("column", ["age", "plan", "joined", "newsletter"])
def test_one_changed_cell_changes_the_hash(column):
    clean = read(table := customers(200), CHURN)
    table.loc[0, column] = table[column][table[column] != table[column][0]].dropna().iloc[0]
    assert read(table, CHURN).source.sha256 != clean.source.sha256


def test_dates_that_fit_either_order_are_asked_about():
    table = cycled("01/02/2024", "03/04/2024")
    with pytest.raises(UserError, match=r"Row 2, column c .* dataset\.day_first"):
        read(table)
    for day_first, dates in ("true", ["02-01", "04-03"]), ("false", ["01-02", "03-04"]):
        expected = read(cycled(*(f"2024-{x}" for x in dates))).source.sha256
        assert read(table, f"dataset.day_first={day_first}").source.sha256 == expected


def test_a_date_gives_its_trend_season_and_weekday():
    dates = pd.date_range("2021-01-01", periods=len(NOISE), freq="9D")
    data = read(NOISE.assign(day=dates))
    _, trend, season, _, _, _, *weekdays = inputs(data.train).T
    own = dates[data.train.rows]
    assert trend.tolist() == (own - own.min()).days.tolist()
    np.testing.assert_allclose(season, np.sin(2 * np.pi * (own.day_of_year - 1) / 365), atol=0.02)
    assert (np.argmax(weekdays, axis=0) == (own.day_of_week + 4) % 7).all()  # from a Thursday


def test_gaps_and_categories_are_fitted_on_the_training_split_alone():
    rows = ["1,red,train", "2,red,train", "9,blue,train", "?,,train", "500,pink,test", ",red,test"]
    text = "n,colour,split,label\n" + "".join(f"{x},{'ab'[i % 2]}\n" for i, x in enumerate(rows))
    data = read(text, "dataset.val_fraction=0")
    # n, whether it is missing, red, blue, whether the colour is missing
    assert inputs(data.train).tolist() == [
        [1, 0, 1, 0, 0],
        [2, 0, 1, 0, 0],
        [9, 0, 0, 1, 0],
        [2, 1, 1, 0, 1],
    ]
    assert inputs(data.test).tolist() == [[500, 0, 0, 0, 0], [2, 1, 1, 0, 0]]


def test_the_users_own_word_for_a_gap():
    expected = read(cycled(1.5, None, 3)).source.sha256
    assert read(cycled(1.5, -999, 3), "dataset.missing_values=[-999]").source.sha256 == expected


def test_rows_without_a_label_are_left_out_and_counted():
    data = read(NOISE.assign(label=["", "?", "NA", *NOISE.label[3:]]))
    assert data.source.sha256 == read(NOISE[3:]).source.sha256
    assert "Left out: rows of t.csv with no label (3)." in data.source.notes


@pytest.mark.parametrize(
    ("cells", "overrides", "categories", "note"),
    [
        (("EU", "NA", "SA"), "", {"eu", "na", "sa"}, "NA is a value in c"),
        (("male", "NA", "female"), "", {"male", "female"}, "NA is missing in c"),
        (("EU", "NA", "SA"), "dataset.na_is_missing=c", {"eu", "sa"}, ""),
        (("Asia", "NA", "Europe"), "dataset.na_is_value=c", {"asia", "na", "europe"}, ""),
    ],
)
def test_na_is_a_value_among_codes_like_it(cells, overrides, categories, note):
    source = read(cycled(*cells), overrides).source
    assert {*source.schema.columns[1].categories} == categories
    assert "".join(source.notes).partition(";")[0] == note


def test_region_codes_are_three_classes():
    source = read(NOISE.assign(label=["EU", "NA", "SA"] * 40)).source
    assert (source.class_names, len(source.train)) == (("EU", "NA", "SA"), 120)


@pytest.mark.parametrize("cells", [("True", "False"), ("TRUE", "false"), ("y", "N")])
def test_true_and_false_are_a_boolean(cells):
    data = read(cycled(*cells))
    assert kinds(data)["c"] == "boolean"
    assert (inputs(data.train)[:, 1] == (data.train.rows % 2 == 0)).all()


@pytest.mark.parametrize("stray", ["12 kg", "about 3", "1.2.3", "inf", "1e99"])
@pytest.mark.parametrize("numbers", [range(1000, 100_000, 825), [1, 2, 3] * 40])
def test_a_stray_among_numbers_is_named(stray, numbers):
    cells = [*numbers]
    cells[40] = stray
    with pytest.raises(
        UserError, match=rf"Row 42, column c of \S+ is {stray}, which is not a number"
    ):
        read(cycled(*cells))


@pytest.mark.parametrize(
    "counter",
    [
        np.arange(1, 121),
        np.arange(5000, 6200, 10),
        np.arange(120, 0, -1),
        np.sort(RANDOM.choice(200, 120, replace=False)),
        RANDOM.permutation(120),
        np.r_[0, np.arange(119)],
    ],
    ids=["from 1", "in tens", "backwards", "with rows removed", "shuffled", "with a repeat"],
)
def test_a_counter_is_left_out_by_its_content(counter):
    data = read(NOISE.sort_values("label").assign(Row=counter))
    assert (kinds(data), data.example_shape) == ({"x": "number", "Row": "id"}, (1,))


def test_amounts_that_happen_to_differ_are_no_counter():
    assert kinds(read(NOISE.assign(price=RANDOM.choice(10**6, 120, False))))["price"] == "number"


def test_columns_may_be_named_by_years():
    rows = "2021,2022,2023\n" + "".join(f"{n / 7},{n / 9},{n + 0.5}\n" for n in range(20))
    source = read(rows, "dataset.header=true dataset.label_column=2023").source
    assert (source.columns, source.label_names) == (("2021", "2022"), ("2023",))


def test_a_column_that_gives_the_label_away_is_found():
    table = customers()
    assert giveaways(read(table, CHURN)) == []
    refund = np.where(table.churned == "yes", table.spend, 0)
    reason = np.where(table.churned == "yes", RANDOM.choice(["price", "moved"], 600), None)
    refund[:5] = 0
    assert giveaways(read(table.assign(refund=refund, reason=reason), CHURN)) == [
        "refund",
        "reason",
    ]
    taxed = table.assign(tax=(0.2 * table.spend).round())
    assert giveaways(read(taxed, "dataset.label_column=spend")) == ["tax"]
    assert giveaways(read(table.sort_values("churned"), CHURN)) == []


def test_a_file_past_the_limit_is_refused_unread():
    with Path("t.csv").open("wb") as file:
        file.truncate(2**40)  # it takes no room, and could never be read into memory
    with pytest.raises(UserError, match=r"over 1 GiB of text\. Save it as Parquet"):
        read(None)


def test_a_parquet_file_past_the_limit_is_refused_by_its_footer(monkeypatch):
    monkeypatch.setattr(formats, "MAX_CELLS", 239)
    NOISE.to_parquet("t.parquet")
    with pytest.raises(UserError, match="240 cells, and the limit is 239"):
        read(None, name="t.parquet")


def spelled(form, first="1975-01-01", step="149D"):
    return NOISE.assign(c=pd.date_range(first, periods=len(NOISE), freq=step).strftime(form))


@pytest.mark.parametrize("form", ["%m/%d/%y", "%d-%b-%y", "%d%b%Y", "%d/%b/%Y", "%a %b %d %T %Y"])
def test_rarer_spellings_of_dates(form):
    assert read(spelled(form)).source.sha256 == read(spelled("%F")).source.sha256


@pytest.mark.parametrize(
    ("form", "overrides"), [("%Y-%m", ""), ("%b %Y", ""), ("%Y%m%d", "dataset.date_columns=c")]
)
def test_months_and_dates_without_separators(form, overrides):
    expected = read(spelled("%F", step="MS")).source.sha256
    assert read(spelled(form, step="MS"), overrides).source.sha256 == expected


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (spelled("%y-%m-%d", "2020-01-01", "9D"), "may be day, month or year first"),
        (spelled("%m/%d/%y", "1960-01-01"), "Write the years with four digits"),
    ],
)
def test_short_years_in_doubt_are_asked_about(table, message):
    with pytest.raises(UserError, match=message):
        read(table, "dataset.time_column=c")


def test_parquet_types_mean_what_their_text_does():
    table = cycled(12345678901, None, 12345678902).astype({"c": float})
    table = table.assign(at=pd.to_datetime(["2020-01-01 12:30", "2020-01-01 08:00"] * 60).time)
    table.assign(label=table.x > 0).to_parquet("t.parquet")
    overrides = "dataset.category_columns=c"
    expected = read(table.assign(label=table.x > 0), overrides).source.sha256
    assert read(None, overrides, "t.parquet").source.sha256 == expected


@pytest.mark.parametrize("cells", [("F", "N"), ("n", "y", "f"), (0, 1, 2, 0, 1, "3+")])
def test_categories_that_look_like_booleans_or_numbers(cells):
    assert len(read(cycled(*cells)).source.schema.columns[1].categories) == len({*cells})


@pytest.mark.parametrize(("form", "top"), [("{} years", 99), ("<{}", 99), ("{} kg", 12)])
def test_many_strays_that_are_nearly_numbers_are_refused_too(form, top):
    cells = [form.format(n % top) if n % 7 == 6 else n % top for n in range(120)]
    with pytest.raises(UserError, match="Row 8, column c"):
        read(cycled(*cells))


def test_a_number_that_is_an_index_and_a_name_is_explained():
    rows = "1,2,3\n" + "".join(f"{n / 7},{n / 9},{n + 0.5}\n" for n in range(20))
    notes = read(rows, "dataset.header=true dataset.label_column=2").source.notes
    assert "dataset.label_column=2 is an index from 0, which is the column 3." in notes


def test_a_request_is_read_as_the_training_file_was():
    table = cycled(12345678901, 12345678902)
    stored = read(table, "dataset.category_columns=c").source.schema

    def features(rows, stored=stored):
        return encode(rows, stored)["inputs"].tolist()

    assert features({"x": [1, 2], "c": [12345678902, None]})[0] == features([[1, 12345678902]])[0]
    assert features([{"x": ["1", "2.345"], "c": ["a", "b"]}])[1][0] == pytest.approx(2.345)
    with pytest.raises(ValueError, match="holds lists"):
        features([{"x": 1, "c": ["a", "b"]}])
    german = read(NOISE.to_csv(sep=";", decimal=",", index=False)).source.schema
    with pytest.raises(ValueError, match="may be a fraction or thousands"):
        features({"x": ["2.345"]}, german)
