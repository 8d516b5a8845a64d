"""Reading a CSV, Parquet or Excel file as a `Table`."""

import csv
import io
import itertools
import os
import re
import statistics
import zipfile
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ropeway.errors import UserError, suggest
from ropeway.pipelines.data.fields.cells import Cells, Decimal
from ropeway.pipelines.data.fields.field import Field
from ropeway.pipelines.data.fields.layout import Layout, loose_name
from ropeway.pipelines.data.fields.table import Table
from ropeway.pipelines.data.readers import files
from ropeway.pipelines.data.readers.decoding import encoding_of
from ropeway.pipelines.data.readers.tables import headers
from ropeway.pipelines.data.readers.tables.headers import Row
from ropeway.pipelines.data.readers.tables.roles import as_list

MAX_BYTES = 2**30  # of text, or of a workbook once it is unpacked
MAX_CELLS = 500_000_000  # of a Parquet file
FOLDER_KEY = b"ropeway.folder"  # in a Parquet file's metadata, for `Table.folder`
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
SUFFIXES = (".csv", ".tsv", ".parquet", ".pq", *_WORKBOOKS)
_DELIMITERS = "\t;|,"  # the comma is last, because it may also be a decimal mark
_NO_DELIMITER = "\x1f"  # a control character that no text holds
_SAMPLED_ROWS, _ROWS_AT_ONCE = 50, 10_000
# A cell of a TSV file that begins with a quotation mark, and one that does not end with its match.
_FROM_A_QUOTE = re.compile(rb'"(?<![^\t\r\n]")[^\t\r\n]*')
_UNENCLOSED = re.compile(rb'"(?<![^\t\r\n]")(?!(?:[^"\t\r\n]|"")*+"(?![^\t\r\n]))')


@dataclass(frozen=True)
class Dialect:
    """The user's settings for reading a table's file. A setting that is None is detected."""

    header: bool | None = None
    decimal: Decimal | None = None
    encoding: Sequence[str] | None = None
    sheet: str | None = None
    missing_values: Collection[str] = ()
    has_types: bool = True  # whether the types that a Parquet file declares count
    day_first: bool | None = None

    @classmethod
    def of(cls, options: Mapping[str, Any], missing_values: Collection[str]) -> "Dialect":
        """Returns a dialect from any dataset's settings, for reading a file of new rows."""
        extra = map(str, as_list(options.get("missing_values")))
        settings = {key: options.get(key) for key in ("header", "decimal", "sheet", "day_first")}
        return cls(
            **settings,
            encoding=tuple(map(str, as_list(options.get("encoding")))),
            missing_values=(*missing_values, *extra),
            has_types=not options.get("simple_columns"),
        )

    def open_like(self, file: Path, trained: Layout, fields: Sequence[Field]) -> Table:
        """Reads a file of new rows, which may be too few to tell a header from data."""
        if self.header is not None or trained.has_header:
            return self.open(file, trained.header)
        grid = replace(self, header=False).open(file)
        is_data = headers.starts_with_data(grid, trained, fields)
        return grid if is_data else replace(self, header=True).open(file)

    def open(self, file: Path, known_names: Collection[str] = ()) -> Table:
        """Reads a file. A first row that has most of the `known_names` is a header."""
        with files.open_binary(file) as stream:
            start = stream.read(8)
        if start.startswith(b"PAR1"):
            table = _read_parquet(file, self.has_types)
        else:
            is_workbook = start.startswith(b"\xd0\xcf\x11\xe0") or _is_zipped_workbook(file)
            grid = (
                _read_sheet(file, self.sheet)
                if is_workbook
                else _read_delimited(file, self.encoding, known_names)
            )
            table = headers.with_header(grid, self.header, known_names)
        if not len(table):
            raise UserError(f"{file} has a header and no rows. Check the file.")
        columns = [Cells(cells.values, self.missing_values) for cells in table.columns]
        with ThreadPoolExecutor(pa.cpu_count()) as threads:
            list(threads.map(Cells.read_ahead, columns))
        return replace(table, columns=columns, decimal=self.decimal, day_first=self.day_first)


def _read_parquet(file: Path, has_types: bool) -> Table:
    from pyarrow import parquet

    try:
        stored = parquet.ParquetFile(file)
        if (count := stored.metadata.num_rows * stored.metadata.num_columns) > MAX_CELLS:
            raise UserError(
                f"{file} has {count:,} cells, and the limit is {MAX_CELLS:,}. "
                "Save fewer rows or columns."
            )
        content = stored.read()
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{file} is cut off or damaged. Copy or download it again.") from error
    names, columns, kinds = list[str](), [], {}
    of_pandas = {
        x["field_name"]: x for x in (content.schema.pandas_metadata or {}).get("columns", ())
    }
    for name, values in zip(content.column_names, content.columns, strict=True):
        declared = of_pandas.get(name, {})
        if has_types and str(declared.get("numpy_type")).startswith("period"):
            values = _period_starts(values, declared["numpy_type"])
        if declared.get("pandas_type") == "categorical" or pa.types.is_dictionary(values.type):
            kinds[len(names)] = "category"
        elif _is_text_of_digits(values):
            kinds[len(names)] = "text"
        # An unnamed pandas index gets an empty heading, as it has in a CSV file.
        names.append("" if name.startswith("__index_level_") else " ".join(name.split()))
        with suppress(pa.ArrowException):
            columns.append(Cells(_as_in_a_csv(values)))
        if len(columns) < len(names):
            raise UserError(
                f"The column {name} of {file} holds {values.type}, and a cell must be one number, "
                "word or date. Save the table without it."
            )
    table = Table(file, columns, np.arange(len(content)) + 1, names, prefers_point=True)
    folder = Path(os.fsdecode((content.schema.metadata or {}).get(FOLDER_KEY, b"")))
    return _without_empty_rows(replace(table, declared=kinds if has_types else {}, folder=folder))


def _period_starts(values: pa.ChunkedArray, dtype: str) -> pa.ChunkedArray:
    """Returns the first moment of each of pandas' periods, which a file holds as numbers."""
    import pandas as pd

    numbers = values.cast(pa.int64()).fill_null(pd.NaT.value).to_numpy()
    periods = pd.arrays.PeriodArray(numbers, dtype=pd.PeriodDtype(dtype))
    return pa.chunked_array(pa.array(periods.to_timestamp()))


def _is_text_of_digits(values: pa.ChunkedArray) -> bool:
    is_text = pa.types.is_string(values.type) or pa.types.is_large_string(values.type)
    return bool(is_text and pc.all(pc.match_substring_regex(values, r"^\d*$")).as_py())


def _as_in_a_csv(values: pa.ChunkedArray) -> pa.ChunkedArray:
    """Leaves numbers as they are, and converts other types to the text that pandas would write."""
    if pa.types.is_floating(values.type) or pa.types.is_integer(values.type):
        return values
    if pa.types.is_boolean(values.type):
        return pc.if_else(values, "True", "False")
    texts = values.cast(pa.string())
    return (
        pc.replace_substring_regex(texts, r"\.0+$", "") if pa.types.is_time(values.type) else texts
    )


def _is_zipped_workbook(file: Path) -> bool:
    with suppress(*files.DAMAGE_ERRORS), zipfile.ZipFile(file) as archive:
        if {"[Content_Types].xml", "mimetype"} & {*archive.namelist()}:
            _check_size(file, sum(member.file_size for member in archive.infolist()))
            return True
    return False


def _read_sheet(file: Path, wanted: str | None) -> Table:
    import pandas as pd

    try:
        with file.open("rb") as stream, pd.ExcelFile(stream, engine="calamine") as book:
            names = book.sheet_names
            if wanted is not None and wanted not in names:
                raise UserError(
                    f"dataset.sheet={wanted} is not a sheet of {file}. {suggest(wanted, names)}"
                )
            for name in [wanted] if wanted else names:
                frame = pd.read_excel(book, name, header=None, dtype=object, na_filter=False)
                if not frame.empty:
                    break
    except UserError:
        raise
    except Exception as error:  # calamine has an error for each format
        raise UserError(
            f"{file} cannot be read: {error}. Save it again, with no password."
        ) from error
    cells = ([str(cell) for cell in row] for row in frame.itertuples(index=False))
    table = _from_rows(file, _non_empty(enumerate(cells, 1)))
    note = f"Of its {len(names)} sheets, {name} is read; dataset.sheet changes that."
    notes = (note, *table.notes) if len(names) > 1 and not wanted else table.notes
    return replace(table, notes=notes, prefers_point=True)


def _read_delimited(
    file: Path, encoding: Sequence[str] | None, known_names: Collection[str]
) -> Table:
    content, notes = _as_utf8(file, encoding)
    delimiter = _delimiter(file, content, known_names)
    content = _with_quotes_as_text(file, content) if delimiter == "\t" else content
    head = list(itertools.islice(_rows(file, content, delimiter), _SAMPLED_ROWS))
    table = _read_with_arrow(file, content, delimiter, head)
    if table is None:
        table = _from_rows(file, _rows(file, content, delimiter))
        if any(pc.any(pc.match_substring(x.values, "\n")).as_py() for x in table.columns):
            sum(1 for _ in _rows(file, content, delimiter, strict=True))  # finds an unclosed quote
    return replace(table, notes=(*notes, *table.notes), prefers_point=delimiter == ",")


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
    (first, cells), width, notes = headers.find_start(file, head)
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
        return None
    if any(x.null_count < len(x) for x in found.columns[width:]):
        return None
    columns = [Cells(x) for x in found.columns[:width]]
    return _without_empty_rows(Table(file, columns, np.arange(len(found)) + first, notes=notes))


def _from_rows(file: Path, rows: Iterator[Row]) -> Table:
    head = list(itertools.islice(rows, _SAMPLED_ROWS))
    (first, cells), width, notes = headers.find_start(file, head)
    if len(cells) == width - 1 and not any(map(headers.is_number, cells)):
        cells = ["", *cells]  # R does not name its row numbers
    rows = itertools.chain([(first, cells)], (row for row in head if row[0] > first), rows)
    lines, pieces = [], []
    while chunk := list(itertools.islice(rows, _ROWS_AT_ONCE)):
        for line, cells in chunk:
            if len(cells) < width or (filled := headers.filled_width(cells)) > width:
                raise UserError(
                    f"Row {line} of {file} has {len(cells) if len(cells) < width else filled} "
                    f"cells, and the others have {width}. Correct or remove it."
                )
            lines.append(line)
        by_column = zip(*(cells[:width] for _, cells in chunk), strict=True)
        pieces.append([pa.array(x, pa.string()) for x in by_column])
    columns = [Cells(pa.chunked_array(x)) for x in zip(*pieces, strict=True)]
    return Table(file, columns, np.array(lines), notes=notes)


def _without_empty_rows(table: Table) -> Table:
    are_empty = np.ones(len(table), bool)
    for cells in table.columns:
        if are_empty.any():
            candidates = cells.values if are_empty.all() else cells.values.filter(are_empty)
            if pa.types.is_string(candidates.type):
                is_blank = pc.or_(pc.utf8_is_space(candidates), pc.equal(candidates, "")).fill_null(
                    True
                )
            else:
                is_blank = candidates.is_null(nan_is_null=True)
            are_empty[are_empty] = is_blank.to_numpy()
    return table.where(~are_empty)


def _rows(file: Path, content: bytes, delimiter: str, *, strict: bool = False) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))
    lines = io.TextIOWrapper(io.BytesIO(content), "utf-8", newline="")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = 0
    try:
        for line, cells in enumerate(reader, 1):
            yield from _non_empty([(line, cells)])
    except csv.Error as error:
        raise UserError(
            f"Row {line + 1} of {file} cannot be read: {error}. Check its quotes."
        ) from error


def _non_empty(rows: "Iterator[Row] | list[Row]") -> Iterator[Row]:
    return (row for row in rows if any(map(str.strip, row[1])))


def _delimiter(file: Path, content: bytes, known_names: Collection[str]) -> str:
    """Returns the delimiter that cuts the rows most evenly, unless they are a single column."""
    best = max(_DELIMITERS, key=lambda each: _evenness(file, content, each))
    head = [cells for _, cells in itertools.islice(_rows(file, content, best), _SAMPLED_ROWS)]
    if not head or len(head[0]) > 1 or not _evenness(file, content, best):
        return best
    is_its_header = [loose_name(head[0][0])] == list(map(loose_name, known_names))
    are_most_uncut = 2 * sum(len(cells) == 1 for cells in head[1:]) >= len(head) - 1 > 1
    return _NO_DELIMITER if is_its_header or are_most_uncut else best


def _evenness(file: Path, content: bytes, delimiter: str) -> int:
    """Returns how many of the first rows this delimiter cuts into the same number of cells."""
    try:
        head = itertools.islice(_rows(file, content, delimiter), _SAMPLED_ROWS)
        widths = Counter(len(cells) for _, cells in head)
    except UserError:
        return 0
    return max((count for width, count in widths.items() if width > 1), default=0)


def _as_utf8(file: Path, encoding: Sequence[str] | None) -> tuple[bytes, tuple[str, ...]]:
    """Returns a file's text as UTF-8, and a note for the user if its encoding was guessed."""
    _check_size(file, file.stat().st_size)
    with files.open_unpacked(file) as stream:
        content = stream.read(MAX_BYTES + 1)
    _check_size(file, len(content))
    if content.isascii() and b"\0" not in content[:100]:
        return content, ()  # skipping the decoding saves two copies of the text
    used = encoding_of(content, file, encoding)
    note = f"{file.name} is read as {used}; dataset.encoding changes that."
    notes = () if used.startswith("utf") or encoding in (used, (used,)) else (note,)
    try:
        return content.decode(used).removeprefix("\ufeff").encode(), notes
    except (LookupError, UnicodeError) as error:
        raise UserError(f"{file} cannot be read with dataset.encoding={used}: {error}.") from error


def _check_size(file: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise UserError(
            f"{file} has over {MAX_BYTES // 2**30} GiB of text. Save it as Parquet, or as .npy."
        )
