"""A file's rows and columns, whichever format held them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from .cells import AmbiguousCell, Cells, Decimal
from .layout import loose_name, unique_names
from .values import Misfit


@dataclass(frozen=True, eq=False)
class Table:
    """The cells of a file, without its titles, its header and its empty rows."""

    file: Path
    columns: list[Cells]
    lines: np.ndarray  # each row's number, as a spreadsheet shows it
    names: Sequence[str] = ()  # if it has a header
    notes: tuple[str, ...] = ()
    decimal: Decimal | None = None  # the user's setting
    prefers_point: bool = False  # whether 1.234 is a fraction, unless other cells say otherwise
    # The columns that a Parquet file declares as a "category", or as "text" that has only digits.
    declared: Mapping[int, str] = field(default_factory=dict)
    day_first: bool | None = None  # the user's setting
    folder: Path = Path()  # from which its cells' paths start, relative to the file's folder
    objects: Mapping[int, Sequence[object]] = field(
        default_factory=dict
    )  # columns that are not text
    first_line: int = 1  # the row below the header, even if it is empty

    @property
    def width(self) -> int:
        return len(self.columns)

    def __len__(self) -> int:
        return len(self.lines)

    def name(self, column: int) -> str:
        """Returns a column's unique name: its heading, or else its position."""
        return self._unique_names[column]

    def heading(self, column: int) -> str:
        """Returns a column's name for the user to read."""
        return (self.names[column] if self.names else "") or f"column {column}"

    @cached_property
    def _unique_names(self) -> list[str]:
        return unique_names(self.names) if self.names else list(map(str, range(self.width)))

    def where(self, chosen: np.ndarray) -> "Table":
        """Returns the table of the rows for which `chosen` is true."""
        if chosen.all():
            return self
        columns = [Cells(x.values.filter(chosen), x.missing_values) for x in self.columns]
        return replace(self, columns=columns, lines=self.lines[chosen])

    def with_empty_rows(self) -> "Table":
        """Returns the table with those empty rows again that stood before its last."""
        lines = np.arange(self.first_line, self.lines[-1] + 1)
        rows = pa.array(np.searchsorted(self.lines, lines), mask=~np.isin(lines, self.lines))
        columns = [Cells(x.values.take(rows), x.missing_values) for x in self.columns]
        return replace(self, columns=columns, lines=lines)

    def named(self, candidates: Sequence[str]) -> int | None:
        """Returns the column with the first of these names that the table has, matched loosely."""
        folded = [loose_name(name) for name in self.names]
        return next((folded.index(x) for x in map(loose_name, candidates) if x in folded), None)

    def counterpart(self, other: "Table", column: int) -> int | None:
        """Returns the column that corresponds to one of another table, by name or by position."""
        if not (self.names and other.names):
            return column if self.width == other.width else None
        name, names = other.name(column), self._unique_names
        return names.index(name) if name in names else self.named([name])

    def require_counterpart(self, other: "Table", column: int) -> int:
        """Returns the `counterpart` of another table's column, and refuses a table without it."""
        if (found := self.counterpart(other, column)) is None:
            raise Misfit(
                f"{self.file} lacks the column {other.name(column)}, which {other.file.name} has. "
                "Save them alike."
            )
        return found

    def place(self, row: int, column: int) -> str:
        """Returns a cell's row, column and file, for a message."""
        name = (self.names and self.names[column]) or f"{column} (from 0)"
        return f"Row {self.lines[row]}, column {name} of {self.file}"

    def cell_error(self, row: int, column: int, rest: str) -> Misfit:
        """Returns an error that gives a cell's place and text, and continues with `rest`."""
        text = self.columns[column].text(row)[:40] or "empty"
        return Misfit(f"{self.place(row, column)} is {text}{rest}")

    def require_filled(self, column: int, *, na_is_value: bool = False) -> None:
        """Refuses a column that has a gap."""
        cells = self.columns[column]
        if (gaps := cells.gaps(na_is_value=na_is_value)).any():
            raise self.cell_error(cells.first_row(gaps), column, ". Fill it in, or remove the row.")

    def require_single_lines(self, column: int) -> None:
        """Refuses a cell with a line break, which means that a quote swallowed the next rows."""
        cells = self.columns[column]
        if (broken := cells.match(r".*[\r\n].*")).any():
            place = self.place(cells.first_row(broken), column)
            raise Misfit(f"{place} is a text of several lines. Check its quotes.")

    def texts(self, column: int) -> list[str]:
        """Returns every row's cell, as it was typed."""
        texts, rows = self.columns[column].distinct
        return texts.take(rows).to_pylist()

    def items(self, column: int) -> Sequence[object]:
        """Returns every row's cell, which in a DataFrame may be any object, such as a file."""
        return self.objects[column] if column in self.objects else self.texts(column)

    def numbers(self, column: int) -> np.ndarray:
        """Returns a column's values in float64, with `STRAY` for a cell that is not a number."""
        with self._explaining_doubts(column):
            return self.columns[column].numbers(self.decimal, self._guess_decimal)

    def dates(self, column: int, day_first: bool | None) -> np.ndarray:
        """Returns a column's dates in days since 1970. The user's `day_first` comes first."""
        with self._explaining_doubts(column):
            order = day_first if self.day_first is None else self.day_first
            return self.columns[column].dates(order)

    @contextmanager
    def _explaining_doubts(self, column: int) -> Iterator[None]:
        try:
            yield
        except AmbiguousCell as doubt:
            rest = f", which may be {doubt}. {self._advice(doubt)}."
            raise self.cell_error(doubt.row, column, rest) from None

    def _advice(self, doubt: AmbiguousCell) -> str:
        return doubt.fix

    @property
    def has_decimal_commas(self) -> bool:
        """Whether the user's setting, or else any column, has a comma as its decimal mark."""
        marks = (cells.decimal for cells in self.columns if cells.plain_numbers is None)
        return self.decimal == "," if self.decimal else "," in marks

    def _guess_decimal(self, doubtful: str) -> Decimal | None:
        """Guesses the decimal mark of an ambiguous cell from the table's other columns."""
        shown = {cells.decimal for cells in self.columns} - {None}
        if len(shown) == 1:
            return shown.pop()
        return "." if self.prefers_point and "." in doubtful else None


class RowNames(Sequence[str]):
    """The names of a table's rows in reports, each made when it is asked for."""

    def __init__(self, file: Path, lines: np.ndarray) -> None:
        self._file, self._lines = file, lines

    def __len__(self) -> int:
        return len(self._lines)

    def __getitem__(self, row: Any) -> Any:
        return f"row {self._lines[row]} of {self._file.name}"
