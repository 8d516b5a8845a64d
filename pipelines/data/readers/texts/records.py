"""The text or the rows of a file, read a piece at a time."""

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path

from ropeway.errors import UserError
from ropeway.pipelines.data.readers.files import opening
from ropeway.pipelines.data.readers.files.opening import encoding_of

COMPRESSED = r"(\.(gz|bz2|xz|zip))?"
_WITH_ROWS = rf".*\.(jsonl?|ndjson){COMPRESSED}|.*\.(parquet|pq)"
# How JSON begins, and JSONL does not.
_ONE_VALUE = re.compile(r'\s*(\[|\{ *\n|\{\s*"data"\s*:\s*\[)')
_BLOCK = 2**20  # characters of a text file that are tokenized at once
_SAMPLED_BYTES = 2**18  # from which the encoding is found
_LONGEST_LINE = 2**26  # of JSONL
# Matches up to the last single space between two words. A cut there does not change the tokens.
_UP_TO_LAST_SPACE = re.compile(r"(?s).*\S(?= \S)")


def has_rows(file: Path) -> bool:
    """Returns whether a file's name says that it is JSON, JSONL or Parquet."""
    return bool(re.fullmatch(_WITH_ROWS, file.name.lower()))


def rows(file: Path, encoding: str | None) -> Iterator[tuple[object, str]]:
    """Yields each row of a JSON, JSONL or Parquet file, with its place for messages."""
    if file.suffix.lower() in (".parquet", ".pq"):
        records = _parquet_rows(file)
    elif _ONE_VALUE.match(next(_read(file, encoding, by_line=False), "")):
        rule = "It must hold one array of objects, or an object on each line"
        value = _parsed("".join(_read(file, encoding, by_line=False)), str(file), rule)
        if isinstance(value, dict) and isinstance(inner := value.get("data"), list):
            value = inner
        records = iter(value if isinstance(value, list) else [value])
    else:
        for line, place in lines(file, encoding):
            yield _parsed(line, place, "Each line must hold one whole object"), place
        return
    yield from ((x, f"Row {number:,} of {file}") for number, x in enumerate(records, 1))


def lines(file: Path, encoding: str | None) -> Iterator[tuple[str, str]]:
    """Yields each line that is not blank, with its place for messages."""
    for number, line in enumerate(_read(file, encoding, by_line=True), 1):
        if line.strip():
            yield line.removesuffix("\n"), f"Line {number:,} of {file}"


def blocks(file: Path, encoding: str | None) -> Iterator[str]:
    """Yields a file's text in blocks that end between two words, where that is possible."""
    pieces = _read(file, encoding, by_line=False)
    rest = next(pieces, "")
    for block in pieces:
        end = match.end() if (match := _UP_TO_LAST_SPACE.match(rest)) else len(rest)
        yield rest[:end]
        rest = rest[end:] + block
    yield rest


def _parsed(text: str, place: str, rule: str) -> object:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " * ("\n" in text)
        cause = f"{error.msg}, at {line}column {error.colno}"
    except (ValueError, RecursionError) as error:
        cause = str(error)
    raise UserError(f"{place} is not valid JSON ({cause}). {rule}.")


def _parquet_rows(file: Path) -> Iterator[object]:
    import pyarrow as pa
    from pyarrow import parquet

    with opening.open_binary(file) as stream:
        try:
            batches = parquet.ParquetFile(stream).iter_batches(1024)
            yield from map(_without_nulls, (x for batch in batches for x in batch.to_pylist()))
        except pa.ArrowException as error:
            raise opening.damaged(file) from error


def _without_nulls(value: object) -> object:
    """Undoes Parquet's way of giving each object the fields of all the others in its column."""
    if isinstance(value, dict):
        return {name: _without_nulls(x) for name, x in value.items() if x is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _read(file: Path, encoding: str | None, *, by_line: bool) -> Iterator[str]:
    """Yields a file's lines or blocks, with every kind of line ending turned into a line feed."""
    with opening.open_unpacked(file) as stream:
        # Whole lines, so that no character is cut in half.
        start = stream.read(_SAMPLED_BYTES) + stream.readline(_SAMPLED_BYTES)
    encoding = encoding_of(start, file, encoding)
    with opening.open_unpacked(file) as stream:
        try:
            text = io.TextIOWrapper(stream, encoding)
            while piece := text.readline(_LONGEST_LINE) if by_line else text.read(_BLOCK):
                if "\0" in piece:
                    raise UnicodeError
                if len(piece) == _LONGEST_LINE:
                    raise UserError(f"{file} has a line of {_LONGEST_LINE:,} characters. Split it.")
                yield piece.removeprefix("\N{ZERO WIDTH NO-BREAK SPACE}")
        except UnicodeError:
            raise UserError(
                f"{file} is not text in {encoding}. Save it as UTF-8, or set dataset.encoding, "
                "such as cp1252."
            ) from None
