"""Finding the table among the rows of a text or a sheet, without titles and empty rows."""

import itertools
import re
import statistics
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ropeway.errors import UserError
from ropeway.pipelines.data.fields.cells import Cells
from ropeway.pipelines.data.fields.table import Table

Row = tuple[int, list[str]]  # its number in the file, and its cells
SAMPLED_ROWS = 50  # from which a table's start and width are found
_ROWS_AT_ONCE = 10_000


def from_rows(file: Path, rows: Iterator[Row]) -> Table:
    """Returns the table of some rows that are not empty. Any header is still its first row."""
    head = list(itertools.islice(rows, SAMPLED_ROWS))
    (first, cells), width, notes = find_start(file, head)
    if len(cells) == width - 1 and not any(map(is_number, cells)):
        cells = ["", *cells]  # R does not name its row numbers
    rows = itertools.chain([(first, cells)], (row for row in head if row[0] > first), rows)
    lines, pieces = [], []
    while chunk := list(itertools.islice(rows, _ROWS_AT_ONCE)):
        for line, cells in chunk:
            if len(cells) < width or (filled := _filled_width(cells)) > width:
                raise UserError(
                    f"Row {line} of {file} has {len(cells) if len(cells) < width else filled} "
                    f"cells, and the others have {width}. Correct or remove it."
                )
            lines.append(line)
        by_column = zip(*(cells[:width] for _, cells in chunk), strict=True)
        pieces.append([pa.array(x, pa.string()) for x in by_column])
    columns = [Cells(pa.chunked_array(x)) for x in zip(*pieces, strict=True)]
    return Table(file, columns, np.array(lines), notes=notes)


def find_start(file: Path, head: list[Row]) -> tuple[Row, int, tuple[str, ...]]:
    """Returns the first row below any titles, the table's width, and notes for the user."""
    if not head:
        raise UserError(f"{file} is empty. Check the path.")
    filled = [[cell for cell in cells if cell.strip()] for _, cells in head]
    usual_width = statistics.mode(map(len, reversed(filled)))
    least_width = max(usual_width - 1, min(usual_width, 2))
    first_full = next((i for i, cells in enumerate(filled) if len(cells) >= least_width), 0)
    # A short row with a number is data with gaps, unless a header follows it.
    with_numbers = [i for i in range(first_full + 1) if any(map(is_number, filled[i]))]
    title_rows = with_numbers[0] if first_full in with_numbers else first_full
    first, widths = head[title_rows], [_filled_width(cells) for _, cells in head[title_rows:]]
    if title_rows in with_numbers:  # no header gives the width, and a row may end in gaps
        width = min(max(widths), statistics.mode(len(cells) for _, cells in reversed(head)))
    else:
        width = max(widths[0], statistics.mode(reversed(widths)))
    note = f"The table in {file.name} starts at row {first[0]}."
    return first, width, (note,) if title_rows else ()


def is_number(cell: str) -> bool:
    """Returns whether a cell looks like a number, with either decimal mark."""
    return bool(re.fullmatch(r"[-+]?[\d.,]*\d[\d.,]*(e[-+]?\d+)?", cell.strip(), re.IGNORECASE))


def _filled_width(cells: list[str]) -> int:
    """Returns the number of cells, without the empty ones at the end."""
    return next((len(cells) - i for i, cell in enumerate(reversed(cells)) if cell.strip()), 0)


def non_empty(rows: Iterable[Row]) -> Iterator[Row]:
    """Yields the rows in which some cell is not blank."""
    return (row for row in rows if any(map(str.strip, row[1])))


def without_empty_rows(table: Table) -> Table:
    """Returns the table without the rows whose cells are all blank."""
    are_empty = np.ones(len(table), bool)
    for cells in table.columns:
        if not are_empty.any():
            break
        values = cells.values if are_empty.all() else cells.values.filter(are_empty)
        if pa.types.is_string(values.type):
            is_blank = pc.or_(pc.utf8_is_space(values), pc.equal(values, "")).fill_null(True)
        else:
            is_blank = values.is_null(nan_is_null=True)
        are_empty[are_empty] = is_blank.to_numpy()
    return table.where(~are_empty)
