"""CIFAR-10 and CIFAR-100 (Alex Krizhevsky), from the binary version, which needs no pickle."""

import tarfile
from pathlib import Path

import numpy as np

from ropeway.errors import UserError
from ropeway.pipelines.data.readers.files import finding, opening
from ropeway.pipelines.data.readers.files.download import Download
from ropeway.pipelines.data.source import Examples, Source

_HOME = ("https://www.cs.toronto.edu/~kriz/",)
CIFAR10 = Download(
    "cifar10", _HOME, {"cifar-10-binary.tar.gz": "md5:c32a1d4ab5d03f1284b67883e8d87530"}
)
CIFAR100 = Download(
    "cifar100", _HOME, {"cifar-100-binary.tar.gz": "md5:03b5dce01913d631647c71ecec9e9cb8"}
)
_PIXELS = 3 * 32 * 32
_MAX_FILE_BYTES = 2**28  # the largest has 154 MB


def cifar10(path: Path | None) -> Source:
    """Reads CIFAR-10 from its binary archive or folder, which is downloaded if `path` is None."""
    batches = [f"data_batch_{n}.bin" for n in range(1, 6)]
    return _read(path, CIFAR10, batches, "test_batch.bin", "batches.meta.txt", label_bytes=1)


def cifar100(path: Path | None) -> Source:
    """Reads CIFAR-100 with its fine labels, and downloads it if `path` is None."""
    return _read(path, CIFAR100, ["train.bin"], "test.bin", "fine_label_names.txt", label_bytes=2)


def _read(
    path: Path | None,
    download: Download,
    train: list[str],
    test: str,
    names_file: str,
    label_bytes: int,
) -> Source:
    path = finding.require(path) if path else download.fetch()
    (archive,) = download.checksums
    content = _read_members(
        path / archive if (path / archive).is_file() else path, {*train, test, names_file}
    )
    if missing := [name for name in (*train, test, names_file) if name not in content]:
        raise UserError(
            f"dataset.path={path} lacks {missing[0]}. Give {archive}, or its unpacked folder; "
            "the Python version is a pickle, and is not read."
        )

    def examples(file_names: list[str]) -> Examples:
        for name in file_names:
            if not content[name] or len(content[name]) % (label_bytes + _PIXELS):
                raise UserError(f"{name} in {path} is cut off. Copy or download it again.")
        joined = b"".join(map(content.pop, file_names))
        records = np.frombuffer(joined, np.uint8).reshape(-1, label_bytes + _PIXELS)
        images = records[:, label_bytes:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        return Examples(np.ascontiguousarray(images), records[:, label_bytes - 1].astype(np.int64))

    class_names = tuple(content[names_file].decode(errors="replace").split())
    return Source(
        examples(train), class_names, test=examples([test]), max_value=255, origin=str(path)
    )


def _read_members(path: Path, wanted: set[str]) -> dict[str, bytearray]:
    """Returns the content of the wanted files, by name, from a folder or a tar archive."""
    content = {}
    if path.is_dir():
        for file in map(Path, finding.files_under(path, depth=1)):
            if file.name in wanted:
                with file.open("rb") as stream:
                    content[file.name] = opening.read_at_most(stream, _MAX_FILE_BYTES)
        return content
    try:
        with (
            opening.open_unpacked(path) as packed,
            tarfile.open(fileobj=packed, mode="r|") as archive,
        ):
            for member in archive:
                name = Path(member.name).name
                is_wanted = name in wanted and member.isfile()
                if is_wanted and (unpacked := archive.extractfile(member)):
                    content[name] = opening.read_at_most(unpacked, _MAX_FILE_BYTES)
    except tarfile.TarError as error:
        raise UserError(f"{path} is cut off, or not a tar archive. Download it again.") from error
    return content
