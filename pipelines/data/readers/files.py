"""Finding users' files by their customary names, and opening them, compressed or not."""

import bz2
import gzip
import io
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from ropeway.errors import UserError
from ropeway.pipelines.data.fields import pictures

_JUNK_NAMES = {
    "__macosx",
    "__pycache__",
    "@eadir",
    "$recycle.bin",
    "system volume information",
    "lost+found",
    "thumbs.db",
    "desktop.ini",
}
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "t10k"), "test"),
}
_ROLE_WORDS = {
    **dict.fromkeys(("x", "images", "image", "imgs", "inputs", "data", "features"), "inputs"),
    **dict.fromkeys(("y", "labels", "label", "targets", "target"), "labels"),
}
_UNPACKERS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_READ_BYTES = 16 * 2**20
DAMAGE_ERRORS = (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, RuntimeError)


def is_junk(name: str) -> bool:
    """Returns whether a file is hidden, or was left behind by an operating system or editor."""
    return name.startswith((".", "~$")) or name.lower() in _JUNK_NAMES


def is_image(path: str) -> bool:
    """Returns whether a path has the suffix of an image format."""
    return path.lower().endswith(pictures.SUFFIXES)


def require(path: Path, key: str = "dataset.path") -> Path:
    """Returns the path if it exists, and otherwise raises a `UserError` that names `key`."""
    if not path.exists():
        raise UserError(f"{key}={path} does not exist. Check the path.")
    return path


def files_under(folder: Path, depth: int = 64) -> Iterator[str]:
    """Yields the paths of the files in a folder and up to `depth` levels of folders below it.

    The paths are sorted by name. Links are followed, and hidden and system files are skipped.
    """

    def walk(current: str, ancestors: frozenset[str]) -> Iterator[str]:
        try:
            entries = sorted((entry.name, entry.is_dir()) for entry in os.scandir(current))
        except OSError as error:
            raise UserError(f"{current} cannot be read: {error.strerror}.") from error
        for name, is_folder in entries:
            if is_junk(name):
                continue
            path = f"{current}/{name}"
            if not is_folder:
                yield path
            elif len(ancestors) <= depth and (real := os.path.realpath(path)) not in ancestors:
                yield from walk(path, ancestors | {real})

    return walk(str(folder), frozenset([os.path.realpath(folder)]))


def words(name: str) -> list[str]:
    """Splits a name into lower-case words: `xTrain.npy` gives x, train and npy."""
    return re.findall(
        r"[a-z0-9]+",
        re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=^[xyXY])(?=train|val|test)", " ", name).lower(),
    )


def split_of(name: str) -> str | None:
    """Returns "train", "val" or "test" if a word in the name means that split."""
    return next((SPLIT_WORDS[word] for word in reversed(words(name)) if word in SPLIT_WORDS), None)


def role_of(name: str) -> str | None:
    """Returns "inputs" or "labels" if a word in the name means that, such as x or y."""
    return next((_ROLE_WORDS[word] for word in reversed(words(name)) if word in _ROLE_WORDS), None)


@contextmanager
def open_binary(file: Path) -> Iterator[io.BufferedReader]:
    """Opens a file for reading, and turns whatever goes wrong with it into a `UserError`."""
    try:
        with file.open("rb") as stream:
            yield stream
    except (PermissionError, FileNotFoundError, IsADirectoryError) as error:
        raise UserError(f"{file} cannot be read: {error.strerror}.") from error
    except DAMAGE_ERRORS as error:
        raise UserError(f"{file} is cut off or damaged. Copy or download it again.") from error


@contextmanager
def open_unpacked(file: Path) -> Iterator[IO[bytes]]:
    """Opens a file for reading, and unpacks gzip, bzip2, xz or a zip of one file.

    The content decides the format, and not the suffix, because browsers may unpack a download and
    keep its name.
    """
    with open_binary(file) as stream:
        head = stream.peek(6)
        if head.startswith(b"PK\x03\x04"):
            yield _only_member(zipfile.ZipFile(stream), file)
        else:
            unpack = next((x for magic, x in _UNPACKERS.items() if head.startswith(magic)), None)
            yield unpack(stream) if unpack else stream


def _only_member(archive: zipfile.ZipFile, file: Path) -> IO[bytes]:
    names = [
        n for n in archive.namelist() if not n.endswith("/") and not any(map(is_junk, n.split("/")))
    ]
    if len(names) != 1:
        raise UserError(f"{file} holds {len(names)} files. Unpack it, and give the folder.")
    return archive.open(names[0])


def read_at_most(stream: IO[bytes], limit: int) -> bytearray:
    """Reads up to `limit` bytes from a stream.

    The bytes are read in pieces, so that a header that claims a huge size causes no huge
    allocation.
    """
    content = bytearray()
    while len(content) < limit and (piece := stream.read(min(_READ_BYTES, limit - len(content)))):
        content += piece
    return content
