import json
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ropeway.errors import UserError
from ropeway.pipelines.data.fields import pictures
from ropeway.pipelines.data.fields.field import from_json
from ropeway.pipelines.data.fitting import reading_like
from ropeway.pipelines.data.loading import load_dataset
from ropeway.pipelines.migrations import runs as migrations
from tests.support.driving import job, train


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ROPEWAY_CACHE", str(tmp_path / "cache"))


def write(*names, size=(4, 4)):
    for name in names:
        (path := Path("data", name)).parent.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(zlib.crc32(path.name.encode())).integers(
            0, 256, size, np.uint8
        )
        Image.fromarray(pixels).save(path, "PNG")


def animals(numbers, under=""):
    return [f"{under}{kind}/{kind}{n}.png" for kind in ("dog", "cat") for n in numbers]


def load(overrides="", path="data"):
    return load_dataset(job(f"dataset=image_folder dataset.path={path} {overrides}").config.dataset)


def names(data):
    return {
        key: {Path(split.examples.names[row]).name for row in split.rows}
        for key, split in data.splits.items()
    }


@pytest.mark.parametrize("under", ["", "train/"])
@pytest.mark.parametrize("other", ["passenger_train", "crash_test", "car"])
def test_a_class_may_end_in_the_name_of_a_split(under, other):
    write(*(f"{under}{kind}/{kind}{n}.png" for kind in ("freight_train", other) for n in range(5)))
    assert {*load().source.class_names} == {"freight_train", other}


@pytest.mark.parametrize(
    ("side_file", "header", "row"),
    [
        ("val/val_annotations.txt", "", "val_{}.JPEG\t{}\t0\t32\t44\t62\n"),
        ("val.csv", "image,kind\n", "images/val_{}.JPEG,{}\n"),
        ("val/labels.txt", "", "val_{}.JPEG {}\n"),
    ],
)
def test_a_split_takes_its_labels_from_a_side_file(side_file, header, row):
    write(*(f"train/n0{kind}/images/{kind}_{n}.JPEG" for kind in (1, 2) for n in range(9)))
    write(*(f"{split}/images/{split}_{n}.JPEG" for split in ("val", "test") for n in range(4)))
    labels = {3: "n01", 0: "n02", 2: "n02", 1: "n01"}
    Path("data", side_file).write_text(header + "".join(row.format(*x) for x in labels.items()))
    source = load().source
    assert (source.class_names, source.val.labels.tolist()) == (("n01", "n02"), [1, 0, 1, 0])
    assert source.test is None
    assert "left for pipeline=predict" in " ".join(source.notes)
    write("val/images/val_4.JPEG")
    with pytest.raises(UserError, match=r"has no label for .*val_4\.JPEG"):
        load()


def test_float_images_share_one_scale():
    for kind, peak in ("cold", 0.8), ("warm", 200), ("hot", 1000):
        Path("data", kind).mkdir(parents=True)
        Image.fromarray(np.array([[0, peak]] * 2, np.float32)).save(f"data/{kind}/a.tif")
    overrides = "dataset.val_fraction=0 dataset.test_fraction=0"
    source = load(overrides).source
    assert source.train.inputs[np.arange(3)][:, 0, 1, 0].tolist() == [0, 255, 51]
    assert source.schema.inputs[0].levels == (0, 1000)
    one_by_one = load(f"{overrides} dataset.scale_each_image=true").source
    assert one_by_one.train.inputs[np.arange(3)][:, 0, 1, 0].tolist() == [204, 4, 200]


def write_ramps(peak, suffix="png"):
    """Writes 16-bit images that go from 0 to `peak`, or for the class `dim` to a quarter of it."""
    for kind, top in ("bright", peak), ("dim", peak // 4):
        Path("data", kind).mkdir(parents=True, exist_ok=True)
        for n in range(10):
            ramp = np.roll(np.linspace(0, top, 256).round().astype(np.uint16), n)
            Image.fromarray(ramp.reshape(16, 16)).save(f"data/{kind}/{n}.{suffix}")


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_12_bits_in_files_of_16_are_asked_about_and_then_keep_their_levels(suffix):
    write_ramps(4095, suffix)
    Image.fromarray(np.eye(16, dtype=np.uint16) * 65535).save(f"data/dim/hot.{suffix}")
    with pytest.raises(UserError, match=r"only 4,095 .* dataset\.bit_depth .* such as 12"):
        load()
    for depth in 12, 16:
        examples = load(f"dataset.bit_depth={depth}").source.train
        values = np.stack([Image.open(name) for name in examples.names]) / (2**depth - 1)
        found = examples.inputs[np.arange(21)][..., 0]
        np.testing.assert_allclose(found, 255 * values.clip(0, 1), atol=0.51)
    write_ramps(40_000, suffix)
    assert load().source.schema.inputs[0].bit_depth == 16


def test_the_bit_depth_stays_with_the_weights():
    from mlflow.pyfunc import load_model

    write_ramps(4095)
    folder = "dataset=image_folder dataset.path=data model=mlp train.batch_size=4 train.steps=1"
    model = train(f"{folder} dataset.bit_depth=12").journal.artifacts / "model"
    file = Path("data/dim/0.png")
    pixels = np.round(np.asarray(Image.open(file))[None, ..., None] / 4095 * 255)
    facts = json.loads((model / "data/model.json").read_text())
    np.testing.assert_array_equal(from_json(facts["schema"]).inputs[0].read([file]), pixels)
    with pytest.raises(ValueError, match=r"Divide them by 16\.06"):
        load_model(model).predict(np.float32(Image.open(file))[None, ..., None])
    schema, other = load("dataset.bit_depth=12").source.schema, job(folder).config.dataset
    assert reading_like(schema, other, is_final=True).options["bit_depth"] == 12
    assert load_dataset(other, trained_with=schema).source.schema.inputs[0].bit_depth == 12


def test_a_stored_run_reads_16_bits_as_it_did():
    stored = job("dataset=image_folder dataset.path=data").config.model_dump(by_alias=True)
    del stored["dataset"]["infer_splits"], stored["dataset"]["bit_depth"]
    assert migrations.config(stored)["dataset"]["bit_depth"] == 16


def test_12_bit_colours_that_pillow_would_cut_are_refused():
    def chunk(content):
        size, checksum = (struct.pack(">I", x) for x in (len(content) - 4, zlib.crc32(content)))
        return size + content + checksum

    header = b"IHDR" + struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0)
    pixel = b"IDAT" + zlib.compress(b"\0" + struct.pack(">3H", 4095, 2000, 10))
    png = b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, (header, pixel, b"IEND")))
    for kind in "ab":
        Path("data", kind).mkdir(parents=True)
        Path("data", kind, "1.png").write_bytes(png)
    with pytest.raises(UserError, match="reach only 4,095"):
        load()
    with pytest.raises(pictures.Unreadable, match="must be saved with 8 bits"):
        pictures.decode("data/a/1.png", pictures.ImageFormat(1, 1, 3, "pad", bit_depth=12))


def test_folds_of_image_files_test_each_once():
    write(*animals(range(9)))
    tested = [names(load(f"dataset.folds=3 dataset.fold={n}"))["test"] for n in range(3)]
    assert (list(map(len, tested)), len(set.union(*tested))) == ([6, 6, 6], 18)


def test_litter_and_a_wrapping_folder_change_nothing():
    write(*animals(range(9)))
    clean = load()
    write(
        ".ipynb_checkpoints/a.png",
        "cat/.ipynb_checkpoints/a.png",
        "__MACOSX/cat/._a.png",
        "cat/._b.png",
    )
    for name in ".DS_Store", "cat/.DS_Store", "dog/Thumbs.db":
        Path("data", name).write_bytes(b"litter")
    shutil.copytree("data", "outer/unpacked")
    assert load().part_hashes == load(path="outer").part_hashes == clean.part_hashes
    assert (load().source.class_names, load().source.notes, clean.example_shape) == (
        ("cat", "dog"),
        (),
        (4, 4, 1),
    )


def test_adding_files_never_moves_the_old_ones():
    write(*animals(range(40)))
    before = names(load())
    write(*animals(range(40, 80)), "ant/a.png")
    after = names(load())
    assert all(before[split] and before[split] < after[split] for split in before)


def test_split_folders_keep_the_training_sets_classes():
    write(*animals(range(3), "Train/"), "valid/Dog/x.png", "test/unlabelled.png")
    data = load("dataset.test_fraction=0")
    assert (len(data.train), data.val.classes.tolist(), len(data.test)) == (6, [1], 0)
    assert "outside any class's folder (1)" in data.source.notes[0]
    write("valid/fox/x.png")
    with pytest.raises(
        UserError, match=r"fox/x\.png has the label fox, which no training example has"
    ):
        load()


def test_kaggles_doubled_split_folders_and_splits_with_unknown_names():
    write(*animals(range(3), "seg_train/seg_train/"), *animals([9], "testset/"))
    assert (load().source.class_names, len(load().test)) == (("cat", "dog"), 2)
    shutil.move("data/seg_train/seg_train", "data/monday")
    shutil.move("data/testset", "data/tuesday")
    with pytest.raises(UserError, match="look like splits, not classes"):
        load()


def test_mixed_sizes_get_one():
    write(*animals(range(2)))
    write("cat/tall.png", size=(90, 30))
    assert (load().example_shape, load("dataset.image_size=[5,7]").example_shape) == (
        (64, 64, 1),
        (5, 7, 1),
    )


def test_unreadable_files_are_all_listed_or_skipped():
    write(*animals(range(5)))
    Path("data/cat/empty.jpg").touch()
    Path("data/dog/dog1.png").write_bytes(Path("data/dog/dog1.png").read_bytes()[:50])
    with pytest.raises(
        UserError, match=r"(?s)empty\.jpg: it is not an image.*dog1\.png: it is damaged"
    ):
        load()
    assert len(load("dataset.skip_unreadable=true").source.train) == 9


def test_the_cache_decodes_only_what_changed(monkeypatch):
    write(*animals(range(5)))
    before, decode, decoded = load().source.sha256, pictures.decode, []
    monkeypatch.setattr(
        pictures, "decode", lambda path, layout: decoded.append(path) or decode(path, layout)
    )
    assert (load().source.sha256, decoded) == (before, [])
    Image.new("L", (4, 4), 7).save("data/cat/cat0.png")
    changed = load().source
    assert (len(decoded), changed.train.inputs[np.array([0])].max()) == (1, 7)
    assert len(list(Path("cache").rglob("entries"))) == 1
    shutil.rmtree("cache")
    assert load().source.sha256 == changed.sha256 != before


def manifest(rows, header="Path;Label;Group"):
    Path("data/list.csv").write_text("\n".join([header, *rows]))
    return load("dataset.val_fraction=0.3", "data/list.csv")


def test_a_group_never_crosses_splits():
    write(*(files := animals(range(30))))
    data = manifest(
        [
            f"{file.replace('/', chr(92))};{file[:3]};patient{index // 3}"
            for index, file in enumerate(files)
        ]
    )
    groups = [
        {split.examples.split_keys[row] for row in split.rows} for split in data.splits.values()
    ]
    assert (all(groups), sum(map(len, groups))) == (True, 20)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("cat/cat1.png,cat,a,test", r"puts a in train \(row 2\) and in test \(row 4\)"),
        ("cat/cat1.png,,c,test", "Row 4, column label of .* is empty"),
        ("cat/cat1.png,cat,c,holdout", "Row 4, column split of .* is holdout"),
        ("cat/lost.png,cat,c,train", r"lost\.png: No such file"),
    ],
)
def test_a_bad_manifest_names_the_row(row, message):
    write(*animals(range(2)))
    with pytest.raises(UserError, match=message):
        manifest(
            ["cat/cat0.png,cat,a,train", "dog/dog0.png,dog,b,train", row], "path,label,group,split"
        )


def test_images_are_read_without_a_cache_that_cannot_be_written():
    write(*animals(range(5)))
    expected = load().source.sha256
    shutil.rmtree("cache")
    Path("cache").touch()
    source = load().source
    assert (source.sha256, len(source.train.inputs[np.arange(10)])) == (expected, 10)
