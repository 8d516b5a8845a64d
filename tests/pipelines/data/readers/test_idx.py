import bz2
import gzip
import lzma
import struct
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ropeway.errors import UserError
from ropeway.pipelines.data.readers import idx, mnist

PIXELS = bytes(range(24))
IMAGES = b"\0\0\x08\x03" + struct.pack(">3I", 2, 3, 4) + PIXELS
LABELS = b"\0\0\x08\x01" + struct.pack(">I", 2) + b"\x01\x00"


def folder_with(
    folder,
    images=IMAGES,
    labels=LABELS,
    names=("train-images-idx3-ubyte", "train-labels-idx1-ubyte"),
):
    for name, content in zip(names, (images, labels), strict=True):
        if content is not None:
            (folder / name).write_bytes(content)
    return folder


@pytest.mark.parametrize("pack", [bytes, gzip.compress, bz2.compress, lzma.compress])
@pytest.mark.parametrize(
    "name", ["train-{}-idx{}-ubyte", "t10k-{}-idx{}-ubyte.gz", "TRAIN-{}.IDX{}-UBYTE"]
)
def test_files_are_read_whatever_their_name_says_of_packing(tmp_path, pack, name):
    names = name.format("images", 3), name.format("labels", 1)
    source = idx.load(folder_with(tmp_path, pack(IMAGES), pack(LABELS), names))
    assert (source.train.inputs.shape, source.train.inputs.tobytes()) == ((2, 3, 4, 1), PIXELS)
    assert (source.train.labels.tolist(), source.class_names, source.test) == (
        [1, 0],
        ("0", "1"),
        None,
    )


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"images": IMAGES[:-1]}, "train-images-idx3-ubyte is cut off: 23 bytes of data, not 24"),
        ({"images": gzip.compress(IMAGES)[:-9]}, "is cut off or damaged"),
        ({"images": b""}, "is cut off or damaged"),
        ({"images": b"<html>Not found</html>"}, "is not an IDX file"),
        ({"images": b"\0\0\x08\x03" + b"\xff" * 12}, "which is over 8 GiB"),
        ({"labels": None}, "has no labels beside it"),
        ({"labels": b"\0\0\x08\x01\0\0\0\x03\0\1\1"}, "has 2 examples, and .* has labels of 3"),
        ({"images": None, "labels": None}, "holds no IDX files"),
    ],
)
def test_a_bad_file_is_named(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        idx.load(folder_with(tmp_path, **files))


def test_any_bytes_give_data_or_our_own_error(tmp_path):
    @given(
        st.sampled_from([IMAGES, gzip.compress(IMAGES, mtime=0)]),
        st.integers(0, 40),
        st.binary(max_size=9),
    )
    def check(whole, place, noise):
        folder_with(tmp_path, whole[:place] + noise + whole[place + len(noise) :])
        with suppress(UserError):
            assert len(idx.load(tmp_path).train.inputs) == 2

    check()


def test_the_layouts_of_kaggle_and_emnist(tmp_path):
    (nested := tmp_path / "raw/train-images-idx3-ubyte").mkdir(parents=True)
    folder_with(nested, labels=None)
    folder_with(nested.parent, images=None)
    assert idx.load(tmp_path).train.inputs.tobytes() == PIXELS
    folder_with(
        tmp_path,
        names=("emnist-letters-train-images-idx3-ubyte", "emnist-letters-train-labels-idx1-ubyte"),
    )
    with pytest.raises(UserError, match="several datasets"):
        idx.load(tmp_path)
    upright = idx.load(tmp_path / "emnist-letters-train-images-idx3-ubyte").train.inputs
    assert upright[0, :, 0, 0].tolist() == [0, 1, 2, 3]


def test_mnist_does_not_train_on_its_test_files(tmp_path):
    folder_with(tmp_path, names=("t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"))
    with pytest.raises(UserError, match=r"lacks train-images-idx3-ubyte\.gz"):
        mnist.mnist(tmp_path)
