"""Reading a CSV or TSV file, whatever its encoding, its delimiter and its use of quotes."""

import csv
import io
import itertools
import re
import statistics
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ropeway.errors import UserError
from ropeway.pipelines.data.fields.cells import Cells
from ropeway.pipelines.data.fields.layout import loose_name
from ropeway.pipelines.data.fields.table import Table
from ropeway.pipelines.data.readers.files import opening
from ropeway.pipelines.data.readers.files.opening import encoding_of
from ropeway.pipelines.data.readers.tables import grids
from ropeway.pipelines.data.readers.tables.grids import SAMPLED_ROWS, Row

MAX_BYTES = 2**30  # of text, or of a workbook once it is unpacked
_DELIMITERS = "\t;|,"  # the comma is last, because it may also be a decimal mark
_NO_DELIMITER = "\x1f"  # a control character that no text holds
# A cell of a TSV file that begins with a quotation mark, and one that does not end with its match.
_FROM_A_QUOTE = re.compile(rb'"(?<![^\t\r\n]")[^\t\r\n]*')
_UNENCLOSED = re.compile(rb'"(?<![^\t\r\n]")(?!(?:[^"\t\r\n]|"")*+"(?![^\t\r\n]))')


def read(file: Path, encoding: Sequence[str] | None, known_names: Collection[str]) -> Table:
    """Reads a file's cells as text. Any header is still the first row."""
    content, notes = _as_utf8(file, encoding)
    delimiter = _delimiter(file, content, known_names)
    content = _with_quotes_as_text(file, content) if delimiter == "\t" else content
    head = list(itertools.islice(_rows(file, content, delimiter), SAMPLED_ROWS))
    table = _read_with_arrow(file, content, delimiter, head)
    if table is None:
        table = grids.from_rows(file, _rows(file, content, delimiter))
        if any(pc.any(pc.match_substring(x.values, "\n")).as_py() for x in table.columns):
            sum(1 for _ in _rows(file, content, delimiter, strict=True))  # finds an unclosed quote
    return replace(table, notes=(*notes, *table.notes), prefers_point=delimiter == ",")


def check_size(file: Path, size: int) -> None:
    """Refuses a file that has too much text to be held in memory."""
    if size > MAX_BYTES:
        raise UserError(
            f"{file} has over {MAX_BYTES // 2**30} GiB of text. Save it as Parquet, or as .npy."
        )


def _as_utf8(file: Path, encoding: Sequence[str] | None) -> tuple[bytes, tuple[str, ...]]:
    """Returns a file's text as UTF-8, and a note for the user if its encoding was guessed."""
    check_size(file, file.stat().st_size)
    with opening.open_unpacked(file) as stream:
        content = stream.read(MAX_BYTES + 1)
    check_size(file, len(content))
    if opening.is_ascii(content):
        return content, ()  # skipping the decoding saves two copies of the text
    used = encoding_of(content, file, encoding)
    note = f"{file.name} is read as {used}; dataset.encoding changes that."
    notes = () if used.startswith("utf") or encoding in (used, (used,)) else (note,)
    try:
        return content.decode(used).removeprefix("\ufeff").encode(), notes
    except UnicodeError as error:
        raise UserError(f"{file} cannot be read with dataset.encoding={used}: {error}.") from error


def _delimiter(file: Path, content: bytes, known_names: Collection[str]) -> str:
    """Returns the delimiter that cuts the rows most evenly, unless they are a single column."""
    best = max(_DELIMITERS, key=lambda each: _evenness(file, content, each))
    head = [cells for _, cells in itertools.islice(_rows(file, content, best), SAMPLED_ROWS)]
    if not head or len(head[0]) > 1 or not _evenness(file, content, best):
        return best
    is_its_header = [loose_name(head[0][0])] == list(map(loose_name, known_names))
    are_most_uncut = 2 * sum(len(cells) == 1 for cells in head[1:]) >= len(head) - 1 > 1
    return _NO_DELIMITER if is_its_header or are_most_uncut else best


def _evenness(file: Path, content: bytes, delimiter: str) -> int:
    """Returns how many of the first rows this delimiter cuts into the same number of cells."""
    try:
        head = itertools.islice(_rows(file, content, delimiter), SAMPLED_ROWS)
        widths = Counter(len(cells) for _, cells in head)
    except UserError:
        return 0
    return max((count for width, count in widths.items() if width > 1), default=0)


def _with_quotes_as_text(file: Path, content: bytes) -> bytes:
    """Escapes the quotation marks in a TSV file whose writer did not use them to enclose cells."""
    if b'"' not in content or not _UNENCLOSED.search(content):
        return content
    with suppress(UserError):  # a cell of several lines is enclosed too, and holds no whole row
        rows = _rows(file, content, "\t", strict=True)
        if not any("\n" in cell and "\t" in cell for _, cells in rows for cell in cells):
            return content
    return _FROM_A_QUOTE.sub(lambda cell: b'"%s"' % cell[0].replace(b'"', b'""'), content)


def _read_with_arrow(file: Path, content: bytes, delimiter: str, head: list[Row]) -> Table | None:
    """Reads a table with Arrow's fast parser.

    Returns None unless each row is one line, and all rows have the same number of cells.
    """
    (first, cells), width, notes = grids.find_start(file, head)
    names = list(map(str, range(statistics.mode(len(row) for _, row in reversed(head)))))
    is_quoted = b'"' in content
    if len(cells) != len(names) or (is_quoted and f'{delimiter} "'.encode() in content):
        return None  # Arrow would take a quote after a space for text
    try:
        found = pyarrow.csv.read_csv(
            pa.BufferReader(content),
            pyarrow.csv.ReadOptions(
                skip_rows=first - 1, column_names=names, block_size=max(2**20, len(names) * 2**12)
            ),
            pyarrow.csv.ParseOptions(delimiter=delimiter, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
                check_utf8=False,
            ),
            pa.system_memory_pool(),  # Arrow's pool takes huge pages, which are slow in a VM
        )
    except pa.ArrowInvalid:
        return None
    if is_quoted and first - 1 + len(found) != content.count(b"\n") + (content[-1:] != b"\n"):
        return None  # a cell has several lines
    if any(x.null_count < len(x) for x in found.columns[width:]):
        return None
    columns = [Cells(x) for x in found.columns[:width]]
    return grids.without_empty_rows(
        Table(file, columns, np.arange(len(found)) + first, notes=notes)
    )


def _rows(file: Path, content: bytes, delimiter: str, *, strict: bool = False) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))
    lines = io.TextIOWrapper(io.BytesIO(content), "utf-8", newline="")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = 0
    try:
        for line, cells in enumerate(reader, 1):
            yield from grids.non_empty([(line, cells)])
    except csv.Error as error:
        raise UserError(
            f"Row {line + 1} of {file} cannot be read: {error}. Check its quotes."
        ) from error
