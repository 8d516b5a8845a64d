"""NumPy's .npz and .npy, under the names that Keras, MedMNIST and most people give them."""

import tokenize
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO

import numpy as np

from ropeway.errors import UserError
from ropeway.pipelines.data.readers import files
from ropeway.pipelines.data.readers.arrays import NamedArray, check_size, source_of
from ropeway.pipelines.data.source import Source
from ropeway.ranges import InputKind, LabelKind

SUFFIXES = (".npy", ".npz")
_UNNAMED = {"arr_0": "inputs", "arr_1": "labels"}


def load(
    path: Path,
    ignore_label: int | None = None,
    label_kind: LabelKind = "auto",
    input_kind: InputKind | None = None,
) -> Source:
    """Reads one .npz file, or a folder of .npz and .npy files.

    Given a .npy file, it reads the whole folder that holds the file.
    """
    is_one_archive = files.require(path).is_file() and path.suffix.lower() != ".npy"
    candidates = (
        [path]
        if is_one_archive
        else map(Path, files.files_under(path if path.is_dir() else path.parent, depth=0))
    )
    found: dict[tuple[str, str], NamedArray] = {}
    unused = []
    for file in candidates:
        if not is_one_archive and file.suffix.lower() not in SUFFIXES:
            continue
        keys = keys_of(file)
        for key in keys:
            implied_role = {1: files.role_of(file.stem), 2: _UNNAMED.get(key)}.get(len(keys))
            role = files.role_of(key) or implied_role
            if not role or {"names", "name"} & {*files.words(key or file.stem)}:
                unused.append(key or file.name)
                continue
            slot = files.split_of(key) or files.split_of(file.stem) or "train", role
            array = read(file, key)
            if slot in found:
                raise UserError(
                    f"Both {found[slot].name} and {array.name} look like the {' '.join(slot)}. "
                    "Keep one."
                )
            found[slot] = array
    if not found:
        raise UserError(
            f"dataset.path={path} has {', '.join(unused[:8]) or 'no arrays'}. "
            "Name them x_train and y_train, or train_images and train_labels."
        )
    source = source_of(found, str(path), label_kind=label_kind, input_kind=input_kind)
    source = replace(source, ignore_label=ignore_label)
    note = f"Arrays that are not used: {', '.join(unused[:8])}."
    return replace(source, notes=(*source.notes, note)) if unused else source


def keys_of(file: Path) -> list[str]:
    """Returns the names of a file's arrays. A .npy file has the one name ''."""
    if file.suffix.lower() == ".npy":
        return [""]
    with _explaining_damage(file), zipfile.ZipFile(file) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]


def read(file: Path, key: str) -> NamedArray:
    """Reads one array of a file. A .npy file is mapped, so it may be larger than memory."""
    name = f"{key} in {file}" if key else str(file)
    with _explaining_damage(file):
        if not key:
            with file.open("rb") as stream:
                _header(stream, name)
            return NamedArray(name, np.load(file, mmap_mode="r", allow_pickle=False))
        with zipfile.ZipFile(file) as archive, archive.open(f"{key}.npy") as member:
            shape, is_fortran, dtype = _header(member, name)
            content = files.read_at_most(member, check_size(name, shape, dtype) + 1)
        return NamedArray(
            name, np.frombuffer(content, dtype).reshape(shape, order="F" if is_fortran else "C")
        )


def _header(stream: IO[bytes], name: str) -> tuple[tuple[int, ...], bool, np.dtype]:
    if np.lib.format.read_magic(stream) == (1, 0):
        header = np.lib.format.read_array_header_1_0(stream)
    else:
        header = np.lib.format.read_array_header_2_0(stream)
    if header[2].hasobject:
        raise UserError(
            f"{name} holds Python objects, which only unpickling could read. Save numbers or text."
        )
    return header


@contextmanager
def _explaining_damage(file: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # NumPy parses a header as Python
            yield
    except (
        *files.DAMAGE_ERRORS,
        ValueError,
        OverflowError,
        SyntaxError,
        TypeError,
        tokenize.TokenError,
    ) as error:
        raise UserError(
            f"{file} is cut off, damaged or not from NumPy. Save or copy it again."
        ) from error
