"""IDX, the format of MNIST and its relatives."""

import struct
from pathlib import Path

import numpy as np

from ropeway.errors import UserError
from ropeway.pipelines.data.readers import files
from ropeway.pipelines.data.readers.arrays import NamedArray, check_size, source_of
from ropeway.pipelines.data.readers.labels import with_classes
from ropeway.pipelines.data.source import Source

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}

Files = dict[tuple[str, str], Path]  # by split, and by "inputs" or "labels"


def load(path: Path) -> Source:
    """Reads the IDX files in a folder or, given one file, those of the same dataset beside it."""
    if not (found := find(path)):
        raise UserError(
            f"dataset.path={path} holds no IDX files. Give the folder with "
            "train-images-idx3-ubyte and train-labels-idx1-ubyte, compressed or not."
        )
    return read_source(found, str(path))


def is_idx(name: str) -> bool:
    """Returns whether a name looks like an IDX file's."""
    return any(word.startswith("idx") or word == "ubyte" for word in files.words(name))


def find(path: Path) -> Files:
    """Returns the IDX files of one dataset, by split and role.

    The search goes two folders deep, which is where torchvision and Kaggle put the files.
    """
    folder = path if files.require(path).is_dir() else path.parent
    families: dict[tuple[str, ...], Files] = {}
    for file in map(Path, files.files_under(folder, depth=2 if path.is_dir() else 0)):
        if is_idx(file.name) and (role := files.role_of(file.name)):
            key = files.split_of(file.name) or "train", role
            families.setdefault(_family(file, folder), {}).setdefault(key, file)
    if path.is_file():
        return families.get(_family(path, folder), {})
    if len(families) > 1:
        examples = " and ".join(
            str(next(iter(family.values()))) for family in list(families.values())[:2]
        )
        raise UserError(
            f"dataset.path={path} holds several datasets, such as {examples}. "
            "Name a file of one of them."
        )
    return next(iter(families.values()), {})


def _family(file: Path, root: Path) -> tuple[str, ...]:
    """Returns what the paths of one dataset's files have in common, such as emnist-letters."""
    folders = [
        name
        for name in file.relative_to(root).parts[:-1]
        if not is_idx(name) and not files.split_of(name)
    ]
    words = files.words(file.name)
    end = next(
        (i for i, word in enumerate(words) if files.split_of(word) or files.role_of(word)), 0
    )
    return (*folders, *words[:end])


def read_source(found: Files, origin: str, class_names: tuple[str, ...] = ()) -> Source:
    """Reads IDX files into a `Source` whose labels are classes."""
    arrays = {key: NamedArray(str(file), read(file)) for key, file in found.items()}
    source = source_of(arrays, origin, class_names)
    return source if class_names else with_classes(source, "classes")


def read(file: Path) -> np.ndarray:
    """Reads the array in one IDX file, compressed or not.

    EMNIST's images are transposed to be upright, and QMNIST's labels are cut to the class.
    """
    with files.open_unpacked(file) as stream:
        head = stream.read(4)
        if len(head) == 4 and not (head[:2] == b"\0\0" and head[2] in _TYPES and 0 < head[3] <= 8):
            raise UserError(f"{file} is not an IDX file. Copy or download it again.")
        try:
            shape = struct.unpack(f">{head[3]}I", stream.read(4 * head[3]))
        except (struct.error, IndexError) as error:
            raise EOFError from error
        dtype = np.dtype(_TYPES[head[2]])
        expected = check_size(file, shape, dtype)
        content = files.read_at_most(stream, expected + 1)
    if len(content) != expected:
        cause = (
            f"is cut off: {len(content):,} bytes of data, not {expected:,}"
            if len(content) < expected
            else "is longer than its header says"
        )
        raise UserError(f"{file} {cause}. Copy or download it again.")
    array = np.frombuffer(content, dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)
    family = files.words(file.name)[0]
    if family == "emnist" and array.ndim == 3:
        return array.swapaxes(1, 2)  # EMNIST stores an image column by column
    if family == "qmnist" and array.ndim == 2:
        return array[:, 0]  # the other columns describe the writer
    return array
