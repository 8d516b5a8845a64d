import tarfile
from contextlib import suppress
from pathlib import Path

import pytest

from ropeway.errors import UserError
from ropeway.pipelines.data.readers import cifar


@pytest.mark.parametrize(
    ("read", "label", "parts", "names"),
    [
        (
            cifar.cifar10,
            b"\x01",
            [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"],
            "batches.meta",
        ),
        (cifar.cifar100, b"\x13\x01", ["train", "test"], "fine_label_names"),
    ],
)
def test_cifars_records_are_a_label_and_three_planes(read, label, parts, names):
    Path("bin").mkdir()
    Path(f"bin/{names}.txt").write_text("apple\nbear\n\n")
    red = bytes(range(32)) * 32
    for part in parts:
        Path(f"bin/{part}.bin").write_bytes(label + red + b"\x64" * 1024 + b"\xc8" * 1024)
    with tarfile.open("all.tar.gz", "w:gz") as archive:
        archive.add("bin")
    source = read(Path("all.tar.gz"))
    assert (source.class_names, source.test.labels.tolist()) == (("apple", "bear"), [1])
    assert (source.train.inputs[0, 3, 7].tolist(), len(source.train)) == (
        [7, 100, 200],
        len(parts) - 1,
    )
    assert read(Path("bin")).sha256 == source.sha256
    whole = Path("all.tar.gz").read_bytes()
    for size in range(0, len(whole) - 40, 7):
        Path("all.tar.gz").write_bytes(whole[:size])
        with suppress(UserError):
            assert read(Path("all.tar.gz")).sha256 == source.sha256
