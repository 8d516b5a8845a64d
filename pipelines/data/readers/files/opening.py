"""Opening users' files, however they are compressed and encoded."""

import bz2
import gzip
import io
import itertools
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Annotated, Any

from ropeway.conf.schema import OneOrMore
from ropeway.errors import UserError
from ropeway.pipelines.data.readers.files.finding import is_junk

Encodings = Annotated[tuple[str, ...] | None, OneOrMore]  # one encoding, or those to choose among
DAMAGE_ERRORS = (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, RuntimeError)
_UNPACKERS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_READ_BYTES = 16 * 2**20
# Unicode, and what Windows and Excel write in each part of the world.
_USUAL = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "gb18030", "big5", "cp932", "cp949"),
)
_SAMPLED_BYTES = 2**16
_BETWEEN_CELLS = rb'[\t\r\n,;"]'
_FROM_A_LETTER = re.compile(rb'[\x80-\xff][^\t\r\n,;"]*')
_DOUBTFUL = 0.02  # chardet's confidence, below which it was wrong in trials with small tables


def damaged(file: Path) -> UserError:
    """Returns the error for a file that its own format's reader gives up on."""
    return UserError(f"{file} is cut off or damaged. Copy or download it again.")


@contextmanager
def open_binary(file: Path) -> Iterator[io.BufferedReader]:
    """Opens a file for reading, and turns whatever goes wrong with it into a `UserError`."""
    try:
        with file.open("rb") as stream:
            yield stream
    except (PermissionError, FileNotFoundError, IsADirectoryError) as error:
        raise UserError(f"{file} cannot be read: {error.strerror}.") from error
    except DAMAGE_ERRORS as error:
        raise damaged(file) from error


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


def is_ascii(content: bytes) -> bool:
    """Returns whether a text is plain ASCII, and not UTF-16, which has zero bytes."""
    return content.isascii() and b"\0" not in content[:100]


def encoding_of(content: bytes, file: Path, allowed: Sequence[str] | None) -> str:
    """Returns the one encoding that is allowed, or the likeliest for a file's content or start."""
    allowed = [allowed] if isinstance(allowed, str) else allowed
    if allowed and len(allowed) == 1:
        return _known(allowed[0])
    return "utf-8" if is_ascii(content) else _detected(content, file, allowed or _USUAL)


def _known(encoding: str) -> str:
    try:
        "text".encode(encoding)
    except (LookupError, UnicodeError):
        raise UserError(
            f"dataset.encoding={encoding} is unknown. Use one such as utf-8 or cp1252."
        ) from None
    return encoding


def _detected(content: bytes, file: Path, candidates: Sequence[str]) -> str:
    import chardet

    content = content[:_SAMPLED_BYTES] if b"\0" in content[:100] else _telling_words(content)
    try:
        guesses = chardet.detect_all(
            content, True, include_encodings=candidates, compat_names=False
        )
    except ValueError as error:
        raise UserError(f"dataset.encoding is not understood: {error}.") from None
    # A word or two hardly tell Europe's encodings apart, and the western one is the commonest.
    found = max(guesses, key=lambda x: x["confidence"] * (2 if x["encoding"] == "cp1252" else 1))
    name = found["encoding"] or "utf-8"
    readings = {content.decode(x, "replace") for x in (name, "cp1252")}
    if found["confidence"] < _DOUBTFUL and len(readings) > 1:
        raise UserError(
            f"It is not clear how {file} is encoded. Save it as UTF-8, or set dataset.encoding, "
            "such as cp1252 for Western Europe or gb18030 for China."
        )
    return "utf-8" if name == "ascii" else name


def _telling_words(content: bytes) -> bytes:
    """Returns the first distinct cells or phrases that are not ASCII. Digits would drown them."""
    cells = (
        re.split(_BETWEEN_CELLS, content[max(0, x.start() - 20) : x.end()])[-1]
        for x in itertools.islice(_FROM_A_LETTER.finditer(content), 5000)
    )
    return b" ".join(dict.fromkeys(cells))
