"""Reading one array from an IDX, .npy or .npz file, whatever its header claims."""

import math
import struct
import tokenize
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from ropeway.errors import UserError, shape_text
from ropeway.pipelines.data.readers.files import finding, opening

MAX_BYTES = 8 * 2**30  # of an array that has to be unpacked into memory
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


@dataclass(frozen=True, eq=False)
class NamedArray:
    """An array, with the name by which messages refer to it."""

    name: str  # the file, and the key within it
    values: np.ndarray


def is_idx(name: str) -> bool:
    """Returns whether a name looks like an IDX file's."""
    return any(word.startswith("idx") or word == "ubyte" for word in finding.words(name))


def read_idx(file: Path) -> np.ndarray:
    """Reads the array in one IDX file, compressed or not.

    EMNIST's images are transposed to be upright, and QMNIST's labels are cut to the class.
    """
    with opening.open_unpacked(file) as stream:
        head = stream.read(4)
        if len(head) < 4:
            raise EOFError
        if not (head[:2] == b"\0\0" and head[2] in _IDX_TYPES and 0 < head[3] <= 8):
            raise UserError(f"{file} is not an IDX file. Copy or download it again.")
        try:
            shape = struct.unpack(f">{head[3]}I", stream.read(4 * head[3]))
        except struct.error as error:
            raise EOFError from error
        dtype = np.dtype(_IDX_TYPES[head[2]])
        expected = _checked_size(file, shape, dtype)
        content = opening.read_at_most(stream, expected + 1)
    if len(content) != expected:
        cause = (
            f"is cut off: {len(content):,} bytes of data, not {expected:,}"
            if len(content) < expected
            else "is longer than its header says"
        )
        raise UserError(f"{file} {cause}. Copy or download it again.")
    array = np.frombuffer(content, dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)
    family = finding.words(file.name)[0]
    if family == "emnist" and array.ndim == 3:
        return array.swapaxes(1, 2)  # EMNIST stores an image column by column
    if family == "qmnist" and array.ndim == 2:
        return array[:, 0]  # the other columns describe the writer
    return array


def keys_of(file: Path) -> list[str]:
    """Returns the names of a NumPy file's arrays. A .npy file has the one name ''."""
    if file.suffix.lower() == ".npy":
        return [""]
    with _explaining_damage(file), zipfile.ZipFile(file) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]


def read_numpy(file: Path, key: str) -> NamedArray:
    """Reads one array of a NumPy file. A .npy file is mapped, so it may be larger than memory."""
    name = f"{key} in {file}" if key else str(file)
    with _explaining_damage(file):
        if not key:
            with file.open("rb") as stream:
                _numpy_header(stream, name)
            return NamedArray(name, np.load(file, mmap_mode="r", allow_pickle=False))
        with zipfile.ZipFile(file) as archive, archive.open(f"{key}.npy") as member:
            shape, is_fortran, dtype = _numpy_header(member, name)
            content = opening.read_at_most(member, _checked_size(name, shape, dtype) + 1)
        values = np.frombuffer(content, dtype).reshape(shape, order="F" if is_fortran else "C")
        return NamedArray(name, values)


def _numpy_header(stream: IO[bytes], name: str) -> tuple[tuple[int, ...], bool, np.dtype]:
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
        *opening.DAMAGE_ERRORS,
        ValueError,
        OverflowError,
        SyntaxError,
        TypeError,
        tokenize.TokenError,
    ) as error:
        raise UserError(
            f"{file} is cut off, damaged or not from NumPy. Save or copy it again."
        ) from error


def _checked_size(name: object, shape: tuple[int, ...], dtype: np.dtype) -> int:
    """Returns the size in bytes of the array that a header claims, and refuses 0 or too many."""
    size = math.prod(shape) * dtype.itemsize
    claim = f"{name} claims an array of {shape_text(shape)}, which is"
    if size <= 0:
        raise UserError(f"{claim} empty. Check the file.")
    if size > MAX_BYTES:
        raise UserError(
            f"{claim} over {MAX_BYTES // 2**30} GiB. If that is right, save it as .npy."
        )
    return size
