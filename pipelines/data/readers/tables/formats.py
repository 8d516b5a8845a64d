"""Reading a CSV, Parquet or Excel file as a `Table`."""

import os
import warnings
import zipfile
from collections.abc import Collection, Mapping, Sequence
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
from ropeway.pipelines.data.fields.layout import Layout
from ropeway.pipelines.data.fields.table import Table
from ropeway.pipelines.data.readers.files import opening
from ropeway.pipelines.data.readers.tables import delimited, grids, headers
from ropeway.pipelines.data.readers.tables.roles import as_list

MAX_CELLS = 500_000_000  # of a Parquet file
FOLDER_KEY = b"ropeway.folder"  # in a Parquet file's metadata, for `Table.folder`
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
SUFFIXES = (".csv", ".tsv", ".parquet", ".pq", *_WORKBOOKS)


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
        with opening.open_binary(file) as stream:
            start = stream.read(8)
        if start.startswith(b"PAR1"):
            table = _read_parquet(file, self.has_types)
        elif start.startswith(b"\xd0\xcf\x11\xe0") or _is_zipped_workbook(file):
            table = headers.with_header(_read_sheet(file, self.sheet), self.header, known_names)
        else:
            grid = delimited.read(file, self.encoding, known_names)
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
        raise opening.damaged(file) from error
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
        try:
            columns.append(Cells(_as_in_a_csv(values)))
        except pa.ArrowException:
            raise UserError(
                f"The column {name} of {file} holds {values.type}, and a cell must be one number, "
                "word or date. Save the table without it."
            ) from None
    table = Table(file, columns, np.arange(len(content)) + 1, names, prefers_point=True)
    folder = Path(os.fsdecode((content.schema.metadata or {}).get(FOLDER_KEY, b"")))
    return grids.without_empty_rows(
        replace(table, declared=kinds if has_types else {}, folder=folder)
    )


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
    if pa.types.is_time(values.type):
        return pc.replace_substring_regex(texts, r"\.0+$", "")
    return texts


def _is_zipped_workbook(file: Path) -> bool:
    with suppress(*opening.DAMAGE_ERRORS), zipfile.ZipFile(file) as archive:
        if {"[Content_Types].xml", "mimetype"} & {*archive.namelist()}:
            delimited.check_size(file, sum(member.file_size for member in archive.infolist()))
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
                with warnings.catch_warnings():
                    # pandas cannot pass this argument, and no cell's value depends on it.
                    warnings.filterwarnings("ignore", ".*load_merged_cells")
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
    table = grids.from_rows(file, grids.non_empty(enumerate(cells, 1)))
    note = f"Of its {len(names)} sheets, {name} is read; dataset.sheet changes that."
    notes = (note, *table.notes) if len(names) > 1 and not wanted else table.notes
    return replace(table, notes=notes, prefers_point=True)
