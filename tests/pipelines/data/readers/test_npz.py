import io
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.datasets import load_digits

from ropeway.errors import UserError
from ropeway.pipelines.data.loading import load_dataset
from ropeway.pipelines.data.readers import npz
from ropeway.pipelines.data.readers.sources.checks import check_source
from tests.support.driving import job, write_idx

X, Y = np.arange(4 * 5 * 6, dtype=np.uint8).reshape(4, 5, 6), np.array([0, 1, 1, 0])


def test_real_digits_are_the_same_examples_in_every_format():
    digits = load_digits()
    order = np.argsort(digits.target[:300], kind="stable")  # a folder has no other
    images, labels = (digits.images[order] * 15).astype(np.uint8), digits.target[order]
    write_idx(Path("idx"), images, labels)
    np.savez_compressed("digits.npz", x_train=images, y_train=labels)
    header = ",".join(["label", *(f"pixel{n}" for n in range(64))])
    np.savetxt(
        "digits.csv", np.c_[labels, images.reshape(-1, 64)], "%d", ",", header=header, comments=""
    )
    for row, (image, label) in enumerate(zip(images, labels, strict=True)):
        Path(f"png/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"png/{label}/{row:03}.png")
    hashes = set()
    for kind, path in (
        ("idx", "idx"),
        ("npz", "digits.npz"),
        ("table", "digits.csv"),
        ("image_folder", "png"),
    ):
        source = load_dataset(job(f"dataset={kind} dataset.path={path}").config.dataset).source
        np.testing.assert_array_equal(
            source.train.inputs[np.arange(300)], images[..., None], strict=True
        )
        assert source.train.labels.tolist() == labels.tolist()
        hashes.add(source.sha256)
    assert len(hashes) == 1


@pytest.mark.parametrize(
    "arrays",
    [
        {"x_train": X, "y_train": Y, "x_test": X[:1], "y_test": Y[:1]},
        {
            "train_images": X,
            "train_labels": Y[:, None],
            "val_images": X[:2],
            "val_labels": Y[:2, None],
        },
        {"X": X.astype(np.int64), "y": Y.astype(float), "target_names": np.array(["a", "b"])},
        {"images": np.asfortranarray(X[:, None]), "labels": Y.astype("S")},
        {"arr_0": X, "arr_1": np.eye(2)[Y]},
    ],
)
def test_the_usual_names_and_shapes(arrays):
    np.savez("a.npz", **arrays)
    source = npz.load(Path("a.npz"))
    np.testing.assert_array_equal(source.train.inputs, X[..., None], strict=True)
    assert (source.train.classes.tolist(), len(source.parts)) == (Y.tolist(), len(arrays) // 2)


def test_npy_pairs_are_mapped():
    np.save("X_train.npy", X)
    np.save("y_train.npy", Y)
    assert isinstance(npz.load(Path()).train.inputs, np.memmap)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X, "y": Y.astype(object)}, "only unpickling could read"),
        ({"x": X, "y": np.full((4, 3), np.nan)}, "does not give each example a label"),
        ({"x": X, "y": np.array(["a", "b", "<NA>", "a"])}, "does not give each example a label"),
        ({"x": np.where(X == 70, np.nan, X), "y": Y}, "Row 3 of x in a.npz is NaN"),
        (
            {"x_train": X, "y_train": Y, "x_test": X, "y_test": Y * 7},
            "The test data of .*a.npz, in row 2, has the label 7",
        ),
        ({"xtrain": X / 255, "ytrain": Y, "xtest": X * 1.0, "ytest": Y}, "Scale them alike"),
        ({"foo": X, "bar": Y}, "has foo, bar. Name them"),
    ],
)
def test_bad_arrays_are_named(arrays, message):
    np.savez("a.npz", **arrays)
    with pytest.raises(UserError, match=message):
        check_source(npz.load(Path("a.npz")))


@pytest.mark.parametrize("rows", [10**9, 10**15])
def test_a_header_that_claims_more_than_the_file_holds(rows):
    np.lib.format.write_array_header_1_0(
        header := io.BytesIO(), {"descr": "|u1", "fortran_order": False, "shape": (rows, 2)}
    )
    Path("x.npy").write_bytes(header.getvalue())
    with zipfile.ZipFile("a.npz", "w") as archive:
        archive.write("x.npy")
    for path in "a.npz", "x.npy":
        with pytest.raises(UserError, match=r"cut off|over 8 GiB"):
            npz.load(Path(path))


def test_any_bytes_give_data_or_our_own_error():
    np.savez("a.npz", x=X, y=Y)
    Path("pair").mkdir()
    np.save("pair/x.npy", X)
    np.save("pair/y.npy", Y)
    originals = {
        file: file.read_bytes() for file in map(Path, ("a.npz", "pair/x.npy", "pair/y.npy"))
    }

    @given(st.sampled_from(list(originals)), st.floats(0, 1), st.binary(min_size=1, max_size=3))
    def check(file, share, noise):
        whole = originals[file]
        place = int(share * len(whole))
        file.write_bytes(whole[:place] + noise + whole[place + len(noise) :])
        with suppress(UserError):
            assert len(npz.load(file).train) > 0
        file.write_bytes(whole)

    check()
