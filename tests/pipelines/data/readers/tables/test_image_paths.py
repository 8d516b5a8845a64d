"""Tables whose cells name image files, and settings that differ from input to input."""

import base64
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import ropeway
from ropeway.errors import UserError
from ropeway.pipelines.data.loading import load_dataset
from ropeway.pipelines.tracking.delivery import deliver
from tests.support import driving
from tests.support.driving import assembly_of, job, model_server, train
from tests.support.photos import MIXED, write_photos
from tests.support.tables import read

SCANS = "dataset.image_columns=scan"
TABLE = "dataset=table dataset.path=t.csv"


def pixels(data, split="train"):
    inputs = getattr(data.source, split).inputs
    return inputs[np.arange(inputs.shape[0])]


def files(table):
    return np.stack([np.asarray(Image.open(path)) for path in table["scan"]])


@pytest.mark.parametrize(
    "spell",
    [
        lambda path: path,
        lambda path: f".\\{path}".replace("/", "\\"),
        lambda path: str(Path(path).resolve()),
        lambda path: Path(path).name,
        lambda path: Path(path).stem,
    ],
)
def test_a_cell_names_its_file_in_any_usual_way(spell):
    table = write_photos("all/photos")
    data = read(table.assign(scan=table["scan"].map(spell)), SCANS)
    np.testing.assert_array_equal(pixels(data), files(table))
    assert [data.source.class_names[x] for x in data.source.train.labels] == [*table["label"]]
    assert data.plan()["images"] == "scan (8×8×3)"


def test_a_column_of_files_is_read_unasked_only_if_nothing_else_could_be():
    table = write_photos()
    np.testing.assert_array_equal(pixels(read(table)), files(table))
    repeated = table.iloc[np.arange(60) % 12]
    np.testing.assert_array_equal(pixels(read(repeated)), files(repeated))
    beside = read(
        table.assign(width=np.arange(60) % 7 + 0.5), "dataset.label_column=label model=mlp"
    )
    assert "scan (id: dataset.image_columns would read its files)" in beside.plan()["left out"]


def test_each_split_takes_its_own_folder_where_the_names_are_the_same():
    tables = {x: write_photos(f"data/{x}_images", seed=len(x)) for x in ("train", "test")}
    for split, table in tables.items():
        table.assign(scan=[Path(x).stem for x in table["scan"]]).to_csv(f"data/{split}.csv")
    data = read(None, SCANS, "data")
    for split, table in tables.items():
        np.testing.assert_array_equal(pixels(data, split), files(table))
    shutil.copy("data/train.csv", "data/t.csv")
    with pytest.raises(UserError, match=r"may be .*test_images/000.png or .*train_images/000.png"):
        read(None, SCANS, "data/t.csv")
    shutil.rmtree("data/test_images")
    with pytest.raises(UserError, match=r"test\.csv is 000, which is no image file"):
        read(None, SCANS, "data")


def test_files_are_found_in_several_folders_and_never_among_masks():
    table = write_photos("images")
    expected = files(table)
    write_photos("train_masks", seed=1)
    for number, path in enumerate(map(Path, table["scan"])):
        (folder := Path(f"images/part_{number % 3}")).mkdir(exist_ok=True)
        path.rename(folder / path.name)
    data = read(table.assign(scan=[Path(x).stem for x in table["scan"]]), SCANS, "train.csv")
    np.testing.assert_array_equal(pixels(data), expected)


def test_the_rows_of_one_image_stay_in_one_split():
    table = write_photos(count=40).iloc[np.arange(120) % 40].assign(x=np.arange(120) % 7 / 3)
    data = read(table, SCANS)
    train, val, test = ({*table["scan"].iloc[x.rows]} for x in data.splits.values())
    assert val and test and not (train & val or train & test or val & test)


def test_several_columns_of_0_and_1_are_several_labels():
    table = write_photos().assign(a=np.arange(60) % 2, b=np.arange(60) // 30).drop(columns="label")
    table.to_csv("t.csv", index=False)
    assembly = assembly_of(f"{TABLE} {SCANS} dataset.label_column=[a,b]")
    assert (assembly.task_name, assembly.data.example_shape) == ("multilabel", (8, 8, 3))


def test_a_row_whose_file_is_unreadable_stops_the_run_or_is_left_out(mlflow):
    table = write_photos()
    Path(table["scan"][1]).write_text("no picture")
    Path(table["scan"][3]).unlink()
    with pytest.raises(UserError, match=r"(?s)001.png: it is not an image.*003.png: No such file"):
        read(table)
    kept = table.drop([1, 3])
    np.testing.assert_array_equal(pixels(read(table, "dataset.skip_unreadable=true")), files(kept))
    settings = "dataset.skip_unreadable=true model=mlp train.batch_size=8 train.epochs=3"
    deliver(mlflow, train(f"{TABLE} {settings}").journal)
    predicted = train(f"pipeline=predict from_run=latest input=t.csv {settings}").journal.artifacts
    found = pd.read_csv(predicted / "predictions.csv")
    assert found[["row", "scan", "class"]].values.tolist() == [
        [row + 1, *cells] for row, *cells in kept.itertuples()
    ]
    model = ropeway.load("latest")
    assert model.predict(table)["class"].equals(kept["label"].rename("class"))
    assert [*model.predict("photos")["class"]] == [*kept["label"]]


@pytest.mark.parametrize(
    ("change", "overrides", "message"),
    [
        ({"scan": "absent.png"}, SCANS, "column scan .* is absent.png, which is no image file"),
        ({"scan": ["photos/000.png", None] * 30}, SCANS, "Row 3, column scan .* is empty"),
        (
            {"x": np.arange(60) % 7 / 3},
            f"{SCANS} model=lenet5",
            "reads one array, and the inputs are a dict",
        ),
        ({"x": np.arange(60) % 7 / 3}, f"{SCANS} model=mlp", "Use model=mixed"),
        ({}, "'dataset.image_size={scam:4}'", "names scam, which is no input. Did you mean scan"),
        ({}, "'dataset.std={scan:0}'", r"dataset.std.scan=0 should be greater than 0"),
        ({}, "dataset.shape=[4]", "does not apply to a table with text or images"),
    ],
)
def test_a_mistake_is_named(change, overrides, message):
    write_photos().assign(**change).to_csv("t.csv", index=False)
    with pytest.raises(UserError, match=message):
        _ = assembly_of(f"{TABLE} {overrides}").network


def two_pictures():
    random = np.random.RandomState(0)
    inputs = {
        "photo": random.randint(256, size=(50, 6, 6, 3), dtype=np.uint8),
        "depth": random.uniform(0, 10, (50, 4, 4, 1)),
        "speed": random.normal(100, 5, (50, 2)),
    }
    kinds, whites = {"photo": "image", "depth": "image"}, {"photo": 255, "depth": 10}
    examples = ropeway.Examples(inputs, np.arange(50) % 2)
    return ropeway.Source(examples, input_kind=kinds, max_value=whites)


OWN = f"dataset._target_={__name__}.two_pictures"


def test_each_input_of_a_dict_has_its_own_size_mean_and_deviation():
    settings = "'dataset.image_size={photo:3,depth:[8,2]}' 'dataset.mean={photo:0.25,speed:[1,2]}'"
    data = load_dataset(
        job(f"{OWN} {settings} dataset.std=2 dataset.scaling=standard").config.dataset
    )
    stored, like = data.train.take(np.arange(len(data.train)))["inputs"], data.source.schema
    found = {name: np.asarray(like.preprocessing[name](x)) for name, x in stored.items()}
    assert [x.shape[1:] for x in found.values()] == [(8, 2, 1), (3, 3, 3), (2,)]
    assert found["photo"].mean() == pytest.approx((stored["photo"].mean() / 255 - 0.25) / 2, 0.02)
    assert found["depth"].mean() == pytest.approx(0, abs=0.005)
    speed = stored["speed"]
    np.testing.assert_allclose(found["speed"], (speed - [1, 2]) / speed.std(axis=0), 1e-4)


def test_a_run_that_starts_from_another_keeps_the_moments_of_a_dict(mlflow):
    first = f"{OWN} {MIXED} train.batch_size=8 train.steps=1"
    deliver(mlflow, train(f"{first} 'dataset.image_size={{photo:3}}'").journal)
    before = assembly_of(f"{first} 'dataset.image_size={{photo:3}}'").blueprint.schema
    later = f"{first} model.pretrained=latest dataset.limit=9"
    assert assembly_of(later).blueprint.schema == before
    measured = assembly_of(f"{later} train.remeasure=true").blueprint.schema.preprocessing
    assert measured["speed"].mean != before.preprocessing["speed"].mean


@pytest.mark.slow
def test_a_frame_with_images_trains_and_is_served_over_http(mlflow, monkeypatch):
    random = np.random.RandomState(1)
    table = write_photos(count=400, size=(2, 2))
    table["shop"] = random.choice([2**53 + 1, 2**53 + 2], 400)
    is_odd = (table["label"] == "bright") ^ (table["shop"] == 2**53 + 1)
    table = table.assign(label=is_odd, scan=table["scan"].map(Path))
    settings = f"{SCANS} dataset.category_columns=shop {MIXED} optimizer=adam optimizer.lr=0.02"
    monkeypatch.syspath_prepend(driving.ROOT)
    result = ropeway.run(*settings.split(), "train.epochs=15", data=table, quiet=True)
    assert result.metrics["test/accuracy"] == 1
    with model_server(f"runs:/{result.run_id}/model", mlflow.tracking_uri) as ask:
        rows = [
            {"scan": base64.b64encode(scan.read_bytes()).decode(), "shop": shop}
            for scan, shop in zip(table["scan"][:20], table["shop"][:20].tolist(), strict=True)
        ]
        found = pd.DataFrame(ask(dataframe_records=rows)["predictions"])
        assert [*(found["True"] > 0.5)] == [*is_odd[:20]]
        beside = ask(dataframe_records=[*rows, rows[0] | {"shop": None}])
        if "predictions" in beside:
            np.testing.assert_allclose(pd.DataFrame(beside["predictions"])[:20], found, atol=1e-6)
        else:  # MLflow has made floats of the codes
            assert "Send them as text" in beside["message"]
        named = ask(dataframe_records=[rows[0] | {"scan": str(table["scan"][0].resolve())}])
        assert "An image cannot be read" in named["message"]
