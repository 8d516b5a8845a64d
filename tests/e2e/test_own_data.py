"""From a user's files to predictions."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits

import ropeway
from tests.support.driving import train
from tests.support.forking import warm_starts

DIGITS = load_digits()
pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _warm():
    with warm_starts():
        yield


def picture(index, side=28):
    return Image.fromarray((DIGITS.images[index] * 15).astype(np.uint8)).resize((side, side))


def table(path):
    with Path(path).open() as file:
        return list(csv.DictReader(file))


def test_kaggles_tables_train_lenet5_and_are_predicted_from_python(mlflow):
    pixels = np.stack([np.asarray(picture(n)).ravel() for n in range(900)])
    names = [f"pixel{n}" for n in range(784)]
    np.savetxt(
        "train.csv",
        np.c_[DIGITS.target[:800], pixels[:800]],
        "%d",
        ",",
        header=",".join(["label", *names]),
        comments="",
    )
    np.savetxt("test.csv", pixels[800:], "%d", ",", header=",".join(names), comments="")
    trained = ropeway.run("dataset=table", "dataset.path=.", "train.epochs=8", "parallel=data")
    assert (trained.tags["parallel.replicas"], trained.metrics["test/accuracy"] > 0.9) == (
        "2",
        True,
    )
    assert mlflow.get_run(trained.run_id).data.metrics["test/loss"] == trained.metrics["test/loss"]

    Path("train.csv").unlink()  # the run has all that it needs
    predicted = ropeway.run(
        "pipeline=predict",
        f"from_run={trained.run_id}",
        "input=test.csv",
        "device=openvino",
        quiet=True,
    )
    rows = table(predicted.artifacts / "predictions.csv")
    assert (predicted.tags["device.actual"], [row["row"] for row in rows]) == (
        "openvino",
        list(map(str, range(1, 101))),
    )
    assert np.mean([int(row["class"]) for row in rows] == DIGITS.target[800:900]) > 0.8
    with pytest.raises(ropeway.UserError, match="Did you mean mlp"):
        ropeway.run("model=mpl")


@pytest.fixture
def photos():
    for index in range(300):
        if (digit := DIGITS.target[index]) < 3:
            (folder := Path("photos", ["zero", "one", "=two"][digit])).mkdir(
                parents=True, exist_ok=True
            )
            picture(index, 20 + index % 9).save(folder / f"{index}.png")
    return "dataset=image_folder dataset.path=photos dataset.image_size=12"


def test_new_images_get_the_runs_own_preprocessing_and_class_names(photos, mlflow):
    ropeway.run(*photos.split(), "model=mlp")
    Path("new").mkdir()
    exif = Image.Exif()
    exif[0x0112] = 6
    picture(1, 99).convert("RGB").transpose(Image.ROTATE_90).save("new/sideways.jpg", exif=exif)
    picture(2).save("new/plain.png")
    ropeway.run("pipeline=predict", "from_run=latest", "input=new", "pipeline.output=out.csv")
    assert [(row["file"], row["class"]) for row in table("out.csv")] == [
        ("plain.png", "'=two"),
        ("sideways.jpg", "one"),
    ]


def refusal(command):
    """The message for a command that is refused before a run starts."""
    before = set(Path("outputs").glob("2*"))
    with pytest.raises(ropeway.UserError) as error:
        train(command)
    assert set(Path("outputs").glob("2*")) == before
    return str(error.value)


def test_a_table_of_predictions_replaces_only_an_unchanged_earlier_one(mlflow):
    data = "x,label\n" + "".join(f"{n % 7},{'ab'[n % 7 > 3]}\n" for n in range(60))
    Path("train.csv").write_text(data)
    Path("new.csv").write_text("x\n1\n6\n")
    Path("train").mkdir()  # where masks would go, so a table leaves it alone
    Path("train/notes.txt").touch()
    train("dataset=table dataset.path=train.csv model=mlp train.steps=2")
    predict = "pipeline=predict from_run=latest input=new.csv pipeline.output="
    assert "pipeline.overwrite=true" in refusal(f"{predict}train.csv")
    assert Path("train.csv").read_text() == data
    Path("link.csv").hardlink_to("new.csv")
    assert "replace the input" in refusal(f"{predict}link.csv pipeline.overwrite=true")

    train(f"{predict}train.csv pipeline.overwrite=true")
    Path("new.csv").write_text("x\n1\n6\n2\n")
    train(f"{predict}train.csv")
    assert len(table("train.csv")) == 3
    Path("train.csv").write_text(Path("train.csv").read_text().replace("row", "Row"))
    assert "someone has changed" in refusal(f"{predict}train.csv")
    train(f"{predict}results/")
    assert len(table("results/predictions.csv")) == 3


def test_predicted_masks_keep_edits_and_leave_nothing_stale(mlflow):
    def masks():
        return sorted(file.stem for file in Path("out").glob("*.png"))

    for kind in "images", "masks":
        Path("data", kind).mkdir(parents=True)
    for n in range(12):
        picture(n, 8).save(f"data/images/{n}.png")
        picture(n, 8).point(lambda x: 255 * (x > 99)).save(f"data/masks/{n}.png")
    small = "train.steps=1 train.batch_size=2 device.native=false"
    train(f"dataset=image_masks dataset.path=data model=unet {small}")
    Path("new").mkdir()
    for name in "abcd":
        picture(0, 8).save(f"new/{name}.png")
    predict = "pipeline=predict from_run=latest input=new device.native=false pipeline.output="
    assert "holds other files" in refusal(f"{predict}data/masks")
    assert "holds other files" in refusal(f"{predict}data/masks.csv")
    assert "replace the input" in refusal(f"{predict}new.csv pipeline.overwrite=true")

    train(f"{predict}out")
    for name in "bd":
        Path(f"out/{name}.png").write_text("corrected")
    assert "b.png and 1 more" in refusal(f"{predict}out")
    for name in "cd":
        Path(f"new/{name}.png").unlink()
    assert masks() == ["a", "b", "c", "d"]
    train(f"{predict}out pipeline.overwrite=true")
    assert (masks(), Image.open("out/b.png").size) == (["a", "b", "d"], (8, 8))
    Path("new/b.png").unlink()
    train(f"{predict}out")
    assert (masks(), Path("out/d.png").read_text()) == (["a", "d"], "corrected")


def test_an_audit_finds_what_was_planted_and_training_warns(photos, capsys):
    shutil.move("photos", "train")
    Path("photos/test/one").mkdir(parents=True)
    shutil.move("train", "photos/train")
    shutil.copy("photos/train/one/1.png", "photos/test/one/leaked.png")
    shutil.copy("photos/train/zero/0.png", "photos/train/one/mislabelled.png")
    Path("photos/train/zero/broken.jpg").write_text("not a picture")
    overrides = f"{photos} dataset.val_fraction=0"
    run = train(f"pipeline=audit {overrides}")
    found = {name.removeprefix("audit/"): value for name, value in run.metrics.items()}
    kinds = (
        "unreadable",
        "duplicates_within_splits",
        "duplicates_across_splits",
        "duplicates_with_other_labels",
    )
    assert [found[kind] for kind in (*kinds, "test")] == [1] * 5
    listed = {
        Path(row["example"]).name for row in table(run.journal.artifacts / "reports/duplicates.csv")
    }
    assert listed == {"0.png", "1.png", "leaked.png", "mislabelled.png"}
    assert (run.journal.artifacts / "reports/contact_sheet.png").exists()
    assert "device.actual" not in run.tags
    train(f"{overrides} dataset.skip_unreadable=true model=mlp train.steps=1")
    assert "1 of the 1 test examples also stand in the training set" in capsys.readouterr().err
