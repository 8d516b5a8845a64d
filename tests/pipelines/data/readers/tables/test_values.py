"""Cells are read as their writers meant them, and predictions come back in the user's own terms."""

import csv
import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.metrics import jaccard_score

import ropeway
from ropeway.errors import UserError
from ropeway.pipelines.data.loading import load_dataset
from ropeway.pipelines.reports.formats import as_csv
from ropeway.pipelines.serving.inputs import encode
from ropeway.pipelines.tracking.delivery import deliver
from tests.stored import answers
from tests.support.driving import assembly_of, job, runs, train

RANDOM = np.random.RandomState(0)
TABLE = "dataset=table dataset.label_column=label dataset.path="


def read(file, overrides="", **options):
    return load_dataset(job(f"{TABLE}{file} model=mlp {overrides}").config.dataset, **options)


def kinds(data):
    return {column.name: column.kind for column in data.source.schema.columns}


def loaded(client, overrides):
    deliver(client, train(overrides).journal)
    return ropeway.load("latest")


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("gbk", ["北京", "上海"]),
        ("cp949", ["서울", "부산"]),
        ("cp1251", ["москва", "казань"]),
        ("cp1250", ["łódź", "kraków"]),
        ("cp1252", ["zürich", "köln"]),
        ("cp1252", ["café crème", "thé"]),
        ("gbk", ["男", "女"]),
        ("utf-16", ["zürich", "köln"]),
        ("utf-16-le", ["bern", "rome"]),
    ],
)
def test_a_table_and_a_text_are_read_in_the_encoding_that_windows_wrote(encoding, words):
    content = "x,label\n" + "".join(f"{n / 7:.2f},{words[n % 2]}\n" for n in range(60))
    for name in "t.csv", "t.txt":
        Path(name).write_text(content, encoding)
    assert {*read("t.csv").source.class_names} == {*words}
    text = load_dataset(job("dataset=text dataset.path=t.txt dataset.context=32").config.dataset)
    assert content.startswith(
        text.source.schema.language.tokenizer.decode(text.source.train.inputs[np.arange(1)][0])
    )


def test_a_late_accent_is_read_and_a_doubtful_encoding_is_asked_for():
    Path("t.csv").write_text("x,label\n" + "1.5,tea\n2.5,tea\n" * 30_000 + "3,café\n", "utf-8")
    assert read("t.csv").source.class_names == ("café", "tea")
    Path("t.csv").write_text("x,label\n" + "1.5,東京\n2.5,おおさか\n" * 20, "cp932")
    try:
        assert "東京" in read("t.csv").source.class_names
    except UserError as error:
        assert "set dataset.encoding" in str(error)
    assert "東京" in read("t.csv", "dataset.encoding=cp932").source.class_names


def test_a_parquet_files_types_decide():
    months = pd.period_range("2020-01", periods=12, freq="M")[RANDOM.randint(12, size=90)]
    table = pd.DataFrame(
        {
            "ward": pd.Categorical(RANDOM.randint(4, size=90)),
            "postcode": RANDOM.choice(["10115", "20095", "80331"], 90),
            "month": months,
            "amount": RANDOM.randint(4, size=90),
            "label": pd.Categorical(RANDOM.choice([*range(0, 300, 10)], 90)),
        }
    )
    table.to_parquet("t.parquet")
    data = read("t.parquet")
    assert [*kinds(data).values()] == ["category", "category", "date", "number"]
    assert data.source.train.original(0)["month"] == f"{months[0]}-01"
    assert len(data.source.class_names) == table["label"].nunique()
    inputs = encode(table, data.source.schema)
    np.testing.assert_array_equal(inputs["inputs"], data.source.train.inputs[np.arange(90)])


def test_labels_that_may_be_counts_are_asked_about_and_uneven_classes_are_not():
    def save(sizes):
        labels = np.repeat(np.arange(1, 28), sizes)
        pd.DataFrame({"x": RANDOM.normal(size=len(labels)), "label": labels}).to_csv("t.csv")

    save(bell := 1 + (200 * np.exp(-np.square((np.arange(27) - 9) / 5))).astype(int))
    with pytest.raises(UserError, match="task=regression or task=classification"):
        read("t.csv")
    assert len(read("t.csv", label_kind="classes").source.class_names) == 27
    save(np.random.RandomState(1).permutation(bell))
    assert len(read("t.csv").source.class_names) == 27


def test_a_very_long_cell_is_read():
    rows = [(n / 7, f'"{"word " * 30_000}"' if n == 3 else f"note {n}", n % 2) for n in range(30)]
    Path("t.csv").write_text("x,note,label\n" + "".join(f"{x},{y},{z}\n" for x, y, z in rows))
    assert len(read("t.csv").source.train) == 30


@pytest.mark.parametrize(
    "odd",
    [
        {3: '"small" is what I said'},
        {3: '"small, I said'},
        {3: '"small', 6: 'it is 5"'},
        {3: '"two\nlines"', 6: '"a ""quoted"" word"'},
    ],
)
def test_a_tsv_files_texts_may_begin_with_a_quotation_mark(odd):
    rows = "".join(f"{n / 7}\t{odd.get(n, f'note {n}')}\t{n % 2}\n" for n in range(30))
    Path("t.tsv").write_text(f"x\tnote\tlabel\n{rows}")
    assert read("t.tsv").source.train.labels.tolist() == [0, 1] * 15


def test_a_long_code_is_read_alike_beside_a_gap_or_is_refused():
    codes = [2**53 + n for n in range(1, 5)]
    pd.DataFrame({"shop": codes * 10, "label": [0, 1] * 20}).to_csv("t.csv", index=False)
    encoding = read("t.csv", "dataset.category_columns=shop").source.schema
    rows = [{"shop": code} for code in (*codes, None)]
    alone, beside = (encode(x, encoding)["inputs"] for x in (rows[:4], rows))
    assert len(np.unique(alone, axis=0)) == 4 and (alone == beside[:4]).all()
    with pytest.raises(ValueError, match="Send them as text"):
        encode(pd.DataFrame(rows), encoding)


@pytest.mark.parametrize(
    "text", ["-12", "-a1", "+49 (30) 123", "-5%", "a\rb", "-", "x=1", "\tname"]
)
def test_a_harmless_cell_comes_back_unchanged(text):
    written = as_csv(["id", "x"], [[text, 1]])
    assert [*csv.reader(io.StringIO(written, newline=""))] == [["id", "x"], [text, "1"]]


@pytest.mark.parametrize("text", ["=1", "@x", "-SUM(A1)", "+cmd|' /c'!A0", "\r=1", " =1", "a\r=1"])
def test_no_cell_becomes_a_formula(text):
    _, (cell, _) = csv.reader(io.StringIO(as_csv(["id", "x"], [[text, 1]]), newline=""))
    assert cell.endswith(text) and cell.lstrip()[0] not in "=@+-"


def test_a_constant_has_no_effect_and_a_far_number_is_bounded_on_every_route(mlflow):
    area = RANDOM.uniform(30, 150, 200)
    pd.DataFrame({"area": area, "deposit": 0, "label": 8 * area}).to_csv("t.csv", index=False)
    model = loaded(mlflow, f"{TABLE}t.csv model=mlp optimizer=adam optimizer.lr=0.01")
    new = pd.DataFrame({"area": [80, 80, 99_999, 10**7], "deposit": [0, 2500, 0, 0]})
    served = answers.served(f"runs:/{model.run_id}/model", mlflow.tracking_uri)
    for route in model, served:
        with pytest.warns(UserWarning, match="area in row 3, area in row 4, deposit in row 2"):
            rents = route.predict(new)["label"].to_numpy()
        assert rents[0] == rents[1] == pytest.approx(640, 0.05)
        assert 1200 < rents[2] == rents[3] < 8 * 300
    np.testing.assert_allclose(model.predict(new.to_numpy())["label"], rents, 1e-5)
    for unchanged in "dataset.normalize=false", "dataset.mean=0 dataset.std=1":
        schema = assembly_of(f"{TABLE}t.csv model=mlp {unchanged}").blueprint.schema
        assert schema.preprocessing.bounds is None


@pytest.mark.parametrize("classes", [[3, 10], [False, True], ["007", "010"], ["no", "yes"]])
def test_predictions_have_the_labels_own_type_and_mistakes_are_the_rows(classes, mlflow):
    random = np.random.RandomState(0)
    x = random.choice([-1, 1], 200) + random.normal(0, 0.7, 200).round(3)
    labels = np.array(classes)[(x + random.normal(0, 0.6, 200) > 0).astype(int)]
    (table := pd.DataFrame({"x": x, "label": labels})).to_csv("t.csv", index=False)
    model = loaded(mlflow, f"{TABLE}t.csv model=mlp optimizer=adam optimizer.lr=0.01")
    assert (model.predict(table)["class"] == table["label"]).mean() > 0.8
    mistakes = pd.read_csv(Path(runs(mlflow)[0].info.artifact_uri, "reports/mistakes.csv"))
    rows = mistakes["example"].str.extract(r"row (\d+)")[0].astype(int) - 2
    assert len(mistakes)
    np.testing.assert_allclose(mistakes["x"], x[rows], 1e-6)


def test_labels_that_are_declared_as_text_are_predicted_as_text(mlflow):
    (table := pd.DataFrame({"x": np.arange(80) / 7, "label": ["1", "2"] * 40})).to_parquet("t.pq")
    model = loaded(mlflow, f"{TABLE}t.pq model=mlp train.steps=1")
    assert {*model.predict(table)["class"]} <= {"1", "2"}


@pytest.mark.parametrize("fit", ["stretch", "pad"])
def test_masks_are_scored_at_their_own_size(fit, mlflow, capsys):
    for kind in "images", "masks":
        Path("spots", kind).mkdir(parents=True)
    for n in range(20):
        mask = np.zeros((64, 48), "u1")
        mask[8 * (n % 4) : 8 * (n % 4) + 24, 8:40], mask[62, n // 2 * 4] = 1, 2  # a blob, a speck
        Image.fromarray(mask).save(f"spots/masks/{n:02}.png")
        Image.fromarray(mask * 120).save(f"spots/images/{n:02}.png")
    spots = f"dataset=image_masks dataset.path=spots dataset.image_size=8 dataset.fit={fit}"
    unet = "model=unet model.width=4 model.levels=2 optimizer=adam optimizer.lr=0.03"
    model = loaded(mlflow, f"{spots} {unet} train.batch_size=4 train.steps=40 device.native=false")
    assert "they keep a mean IoU of 0.6" in capsys.readouterr().out
    test = load_dataset(job(spots).config.dataset).test
    files = [test.examples.name(row) for row in test.rows]
    true = np.ravel([Image.open(x.replace("images", "masks")) for x in files])
    expected = jaccard_score(true, model.predict(files).ravel(), average="macro")
    assert (
        0.5 < runs(mlflow)[0].data.metrics["test/miou"] == pytest.approx(expected)
        and expected < 0.67
    )
