from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ropeway.conf.build import build
from ropeway.errors import UserError
from ropeway.pipelines.data.fields import pictures
from ropeway.pipelines.data.readers.image_masks import load
from ropeway.pipelines.data.readers.sources.checks import check_source
from ropeway.pipelines.data.refusing import refusing
from tests.support.driving import job

# Class 1 at the top left, so that every turn and mirror differs, and class 2 at the right.
TWO = np.zeros((16, 32), np.uint8)
TWO[:8, :8] = 1
THREE = TWO.copy()
THREE[:, 24:] = 2
VOID = THREE.copy()
VOID[15] = 255
COLOURS = np.array([(0, 0, 0), (128, 0, 0), (0, 128, 0)], np.uint8)


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ROPEWAY_CACHE", str(tmp_path / "cache"))


def save(name, picture=TWO, **options):
    (file := Path("data", name)).parent.mkdir(parents=True, exist_ok=True)
    image = Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture
    image.save(file, **options)


def write(*masks, suffix="png", under="."):
    for index, mask in enumerate(masks):
        save(f"{under}/images/{index}.png")
        save(f"{under}/masks/{index}.{suffix}", mask)


def read(**settings):
    with refusing():
        return check_source(load(Path("data"), **settings))


def labels(examples):
    return examples.labels[np.arange(len(examples))]


def with_palette(indices, colours=COLOURS):
    image = Image.fromarray(indices)
    image.putpalette(np.resize(colours, (256, 3)).tobytes())
    return image


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise for viewing
    return exif


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/{}.jpg", "masks/{}.png"),
        ("image/a{}.PNG", "Label/A{}.tif"),
        ("imgs/{}.png", "annotations/{}_mask.png"),
        ("VOCdevkit/VOC2012/JPEGImages/{}.jpg", "VOCdevkit/VOC2012/SegmentationClass/{}.png"),
        ("segmentation/{}.png", "segmentation/{}-mask.png"),
        ("{}_sat.jpg", "{}_gt.png"),
        ("images/img_{}.png", "Ground Truth/seg_{}.png"),
        ("images/{}_mask.png", "masks/{}_mask.png"),
        ("images/target_{}.png", "masks/target_{}_mask.png"),
        ("images/{}.jpg", "masks/{}.jpg.png"),
        ("photos/{}.png", "drawn/{}_seg.png"),
        ("case{}/image.png", "case{}/mask.png"),
        ("images/city{}/a.png", "labels/city{}/a.png"),
    ],
)
def test_the_usual_layouts_pair_by_name(image, mask):
    for index in range(3):
        save(image.format(index))
        save(mask.format(index), np.roll(TWO, index, axis=1))
    save("__MACOSX/masks/._0.png")
    source = read()
    assert source.train.names == [f"data/{image.format(index)}" for index in range(3)]
    assert labels(source.train)[:, 0].argmax(axis=1).tolist() == [0, 1, 2]
    assert (source.val, source.test, source.train.split_keys) == (None, None, None)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{0}/images/{1}.png", "{0}/masks/{1}.png"),
        ("top/images/{0}/{1}.png", "top/masks/{0}/{1}.png"),
        ("{0}_images/{1}.png", "{0}_masks/{1}.png"),
        ("{0}/{1}.png", "{0}annot/{1}.png"),
        ("seg_{0}/{1}.png", "seg_{0}/{1}_mask.png"),
        ("images/{0}/{0}{1}.png", "masks/{0}{1}.png"),
    ],
)
def test_split_folders_are_honoured(image, mask):
    sizes = {"train": 3, "val": 2, "test": 1}
    for split, size in sizes.items():
        for index in range(size):
            save(image.format(split, index))
            save(mask.format(split, index))
    assert {split: len(examples) for split, examples in read().parts.items()} == sizes


def test_a_test_folder_without_masks_is_left_for_predict():
    write(TWO, under="train")
    save("test/0.png")
    source = read()
    assert source.test is None
    assert "The test images (1) have no masks: use pipeline=predict." in source.notes


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("images/7.png", r"images/7\.png has no mask.*skip_unpaired"),
        ("masks/7.png", r"masks/7\.png has no image"),
        ("val/images/0.png", r"val/images/0\.png has no mask"),
        ("masks/0_mask.png", r"images/0\.png has two masks"),
        ("images/0.jpg", r"masks/0\.png could be the mask of .*0\.jpg or of .*0\.png"),
    ],
)
def test_a_file_without_one_partner_is_named(extra, message):
    write(TWO)
    save(extra)
    with pytest.raises(UserError, match=message):
        read()


def test_unpaired_files_can_be_left_out_with_a_note():
    for name in "JPEGImages/a.jpg", "JPEGImages/b.jpg", "SegmentationClass/a.png":
        save(name)
    save("SegmentationObject/a.png")
    source = read(skip_unpaired=True)
    assert source.train.names == ["data/JPEGImages/a.jpg"]
    assert "Left out: images without a mask (1)." in source.notes


def test_folders_with_other_names_can_be_named():
    for folder in "raw", "drawn", "masks":
        save(f"{folder}/a.png", THREE if folder == "drawn" else TWO)
    assert read(images="raw", masks="drawn").class_names == ("0", "1", "2")
    with pytest.raises(UserError, match=r"dataset\.masks=painted names no folder"):
        read(masks="painted")


def test_a_mask_of_another_size_is_refused():
    write(TWO, TWO.T)
    with pytest.raises(UserError, match=r"masks/1\.png is 32×16 .*images/1\.png is 16×32"):
        read()


@pytest.mark.parametrize(
    ("mask", "suffix", "names", "expected"),
    [
        (TWO, "png", "0 1", TWO),
        (TWO * 255, "png", "0 255", TWO),
        (TWO.astype(bool), "png", "0 255", TWO),
        (THREE.astype(np.uint16) * 500, "png", "0 500 1000", THREE),
        (THREE.astype(np.float32), "tif", "0 1 2", THREE),
        (np.uint8([0, 128, 255])[THREE], "png", "0 128 255", THREE),
        (np.dstack([THREE] * 3), "bmp", "0 1 2", THREE),
        (COLOURS[[0, 2, 1]][THREE], "png", "#000000 #008000 #800000", THREE),
        (np.uint8([(255, 255, 255, 0), (255, 0, 0, 128)])[TWO], "png", "#000000 #ff0000", TWO),
        (np.uint8([(0, 0, 0, 0), (0, 0, 0, 255)])[TWO], "png", "0 255", TWO),
        (with_palette(VOID), "png", "0 1 2", VOID),
        (VOID, "png", "0 1 2", VOID),
    ],
)
def test_classes_are_the_masks_own_values(mask, suffix, names, expected):
    write(mask, suffix=suffix)
    source = read()
    assert source.class_names == tuple(names.split())
    np.testing.assert_array_equal(labels(source.train)[0], expected, strict=True)


def test_a_palette_gives_each_class_its_colour():
    write(with_palette(TWO * 2))
    source = read()
    assert (source.class_names, source.schema.label.palette) == (
        ("0", "2"),
        ((0, 0, 0), (0, 128, 0)),
    )


def test_masks_with_different_palettes_are_read_by_colour():
    write(with_palette(TWO), with_palette(1 - TWO, COLOURS[[1, 0]]))
    source = read()
    assert (source.class_names, source.schema.label.palette) == (("#000000", "#800000"), ())
    assert (labels(source.train) == TWO).all()


def test_the_notes_give_the_classes_and_what_is_ignored():
    write(VOID)
    notes = " ".join(read().notes)
    assert "0 (57.8%), 1 (12.5%), 2 (23.4%)" in notes  # 296, 64 and 120 of 512 pixels
    assert "255 (6.2%) is ignored" in notes


def test_the_ignored_value_can_be_chosen():
    write(VOID)
    assert read(ignore_label=None).class_names == ("0", "1", "2", "255")
    assert labels(read(ignore_label=0).train)[0, [0, 0, 0, 15], [0, 8, 31, 0]].tolist() == [
        *(0, 255, 1, 2)
    ]
    with pytest.raises(UserError, match=r"dataset\.ignore_label has #ffffff, but .* grey"):
        read(ignore_label="#ffffff")


def test_the_config_reaches_the_reader():
    write(COLOURS[THREE])
    config = job("dataset=image_masks dataset.path=data").config.dataset
    assert len(build(config, "dataset", image_size=None).class_names) == 3
    source = read(ignore_label="#008000")
    assert source.class_names == ("#000000", "#800000")
    assert (source.task, source.input_kind, source.ignore_label) == ("segmentation", "image", 255)


def test_masks_of_1_beside_masks_of_255_make_it_ask():
    write(TWO, TWO * 255)
    with pytest.raises(UserError, match=r"0\.png marks pixels with 1, and .*1\.png with 255"):
        read()
    assert (labels(read(threshold=1).train) == TWO).all()


DISC = (np.hypot(*np.mgrid[-32:32, -64:64]) < 25).astype(np.uint8) * 255


@pytest.mark.parametrize(
    ("suffix", "cause"), [("jpg", "JPEG compression"), ("png", "resized or anti-aliased")]
)
def test_a_blurred_mask_is_refused_until_it_has_a_threshold(suffix, cause):
    smooth = np.asarray(Image.fromarray(DISC).reduce(4))
    write(smooth if suffix == "png" else DISC[::4, ::4], suffix=suffix)
    with pytest.raises(UserError, match=rf"masks/0\.{suffix} has .*{cause}.*dataset\.threshold"):
        read()
    source = read(threshold=128)
    assert source.class_names == ("0", "255")
    assert (
        labels(source.train)[0] == ((smooth if suffix == "png" else DISC[::4, ::4]) > 127)
    ).all()


def test_a_blur_with_a_palette_is_refused():
    write(Image.fromarray(DISC).reduce(4), suffix="gif")
    with pytest.raises(UserError, match="anti-aliased"):
        read()


def test_thin_classes_are_no_blur():
    write(np.tile(np.arange(32, dtype=np.uint8), (16, 1)))
    assert len(read().class_names) == 32


def test_a_value_that_training_lacks_is_an_error_unless_it_is_stated():
    write(TWO, under="train")
    write(THREE, under="val")
    with pytest.raises(UserError, match=r"val/masks/0\.png has the value 2, which no training"):
        read()
    assert (labels(read(classes=[0, 1, 2]).val) == THREE).all()


@pytest.mark.parametrize(
    ("masks", "message"),
    [
        ([TWO * 0], "only the class 0"),
        ([TWO.astype(np.uint16) * n for n in range(2, 257)], "256 classes, and at most 255"),
        ([THREE, COLOURS[THREE]], r"0\.png holds class numbers, and .*1\.png holds colours"),
    ],
)
def test_sets_that_cannot_be_learnt_are_refused(masks, message):
    write(*masks)
    with pytest.raises(UserError, match=message):
        read()


@pytest.mark.parametrize("size", [(5, 7), (37, 51)])
def test_resizing_takes_the_nearest_pixel(size):
    write(TWO * 2 + (THREE == 2).astype(np.uint8) * 4)
    nearest = Image.fromarray(THREE).resize(size[::-1], Image.Resampling.NEAREST)
    assert (labels(read(image_size=size).train)[0] == np.asarray(nearest)).all()


def test_a_class_that_resizing_loses_is_still_a_class():
    speck = TWO.copy()
    speck[15, 0] = 2
    write(speck)
    assert read(image_size=(4, 4)).class_names == ("0", "1", "2")


@pytest.mark.parametrize("height", [150, 163, 169, 185])
def test_ignored_padding_is_exactly_the_padding_of_a_shrunken_jpeg(height):
    mask = np.zeros((height, 500), np.uint8)
    mask[:, 250:] = 1
    save("images/a.jpg", 100 + 100 * mask)
    save("masks/a.png", mask)
    train = read(image_size=(16, 16), fit="pad").train
    image = train.inputs[np.array([0])][0, ..., 0]
    assert (labels(train)[0] == np.select([image == 0, image > 150], [255, 1], 0)).all()


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
def test_exif_rotation_keeps_image_and_mask_together(suffix):
    for name in "ab":
        save(f"images/{name}.{suffix}", np.rot90(TWO * 255), exif=turned())
    save("masks/a.png")
    save("masks/b.png", np.rot90(TWO), exif=turned())
    train = read(image_size=(16, 32)).train
    assert (labels(train) == TWO).all()
    assert ((train.inputs[np.arange(2)][..., 0] > 127) == TWO).all()


def test_an_unreadable_file_takes_its_partner_with_it():
    write(*(np.roll(TWO, index, axis=1) for index in range(4)))
    Path("data/masks/0.png").write_bytes(b"")
    save("images/2.png", format="BMP")
    Path("data/images/2.png").write_bytes(Path("data/images/2.png").read_bytes()[:-200])
    source = read()
    assert set(source.unreadable) == {"data/masks/0.png", "data/images/2.png"}
    assert source.train.names == ["data/images/1.png", "data/images/3.png"]
    assert labels(source.train)[:, 0].argmax(axis=1).tolist() == [1, 3]


def test_a_later_run_opens_only_what_changed(monkeypatch):
    write(TWO * 2, TWO * 2)
    before, opened, seen = read().sha256, pictures.opened, []
    monkeypatch.setattr(pictures, "opened", lambda path: seen.append(path) or opened(path))
    assert (read().sha256, seen) == (before, [])
    save("masks/1.png", TWO[::-1] * 2)
    assert read().sha256 != before
    assert set(seen) == {"data/masks/1.png"}
    save("masks/1.png", THREE)  # a new class, which renumbers the unchanged mask
    assert (labels(read().train) == [TWO * 2, THREE]).all()


def test_a_large_set_is_split_by_name():
    write(*[TWO] * 300)
    assert sorted(read().train.split_keys, key=int) == list(map(str, range(300)))
