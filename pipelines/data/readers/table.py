"""A CSV file as people and spreadsheets save it, as rows of cells."""

import csv
import itertools
import re
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from bs4 import UnicodeDammit

from ropeway.errors import UserError, suggest
from ropeway.pipelines.data.readers import files
from ropeway.pipelines.data.readers.labels import is_missing

MAX_BYTES = 2**30
_DELIMITERS = "\t;|,"  # a comma last, as it may also be a decimal one
_SAMPLED_ROWS = 50

Row = tuple[int, list[str]]  # its line in the file, and its cells


def is_number(cell: str) -> bool:
    """Returns whether a cell looks like a number, with either decimal mark."""
    return bool(re.fullmatch(r"[-+]?[\d.,]*\d[\d.,]*(e[-+]?\d+)?", cell.strip(), re.IGNORECASE))


class Table:
    """A CSV file as rows of cells, with its encoding and delimiter detected.

    Titles above the table, empty rows and empty columns at its right are not part of it.
    """

    def __init__(self, file: Path, encoding: str | None) -> None:
        self.file = file
        self._text, self.notes = _decoded(file, encoding)
        self.delimiter = max(_DELIMITERS, key=self._evenness)
        self.has_quotes = '"' in self._text
        sample = list(itertools.islice(self._cells(self.delimiter), _SAMPLED_ROWS))
        if not sample:
            raise UserError(f"{file} is empty. Check the path.")
        self.width = statistics.mode(_filled_width(cells) for _, cells in reversed(sample))
        self._titles = sum(1 for _ in itertools.takewhile(self._is_title, sample[:-1]))
        self.head = sample[self._titles :]
        self.width = max(self.width, _filled_width(self.head[0][1]))  # an optional last column
        self.names: list[str] = []
        if self._titles:
            self.notes += (f"The table in {file.name} starts at row {self.head[0][0]}.",)

    def _cells(self, delimiter: str) -> Iterator[Row]:
        lines = (match[0] for match in re.finditer(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+", self._text))
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        try:
            yield from ((reader.line_num, cells) for cells in reader if any(map(str.strip, cells)))
        except csv.Error as error:
            raise UserError(
                f"Row {reader.line_num} of {self.file} cannot be read: {error}. Check its quotes."
            ) from error

    def _evenness(self, delimiter: str) -> int:
        """How many of the first rows this delimiter cuts into the same number of cells."""
        try:
            widths = Counter(
                len(cells) for _, cells in itertools.islice(self._cells(delimiter), _SAMPLED_ROWS)
            )
        except UserError:
            return 0
        return max((count for width, count in widths.items() if width > 1), default=0)

    def _is_title(self, row: Row) -> bool:
        filled = [cell for cell in row[1] if cell.strip()]
        is_short = len(filled) < max(self.width - 1, min(self.width, 2))
        return is_short and not any(map(is_number, filled))

    def take_header(self) -> None:
        line, cells = self.head[0]
        if len(cells) == self.width - 1:  # R does not name its row numbers
            cells = ["", *cells]
        self.names = [" ".join(cell.split()) for cell in self._fitted((line, cells))[1]]
        self.head = self.head[1:]

    def rows(self) -> Iterator[Row]:
        above = self._titles + bool(self.names)
        return map(self._fitted, itertools.islice(self._cells(self.delimiter), above, None))

    def _fitted(self, row: Row) -> Row:
        line, cells = row
        if len(cells) < self.width or any(map(str.strip, cells[self.width :])):
            raise UserError(
                f"Row {line} of {self.file} has "
                f"{max(_filled_width(cells), min(len(cells), self.width))} cells, and the "
                f"others have {self.width}. Correct or remove it."
            )
        return line, cells[: self.width]

    def column(self, wanted: str | int, key: str) -> int:
        """Finds a column by its index, else by its exact name, else by a loosely equal name."""
        if isinstance(wanted, int) and -self.width <= wanted < self.width:
            return wanted % self.width
        exact = [i for i, name in enumerate(self.names) if name == str(wanted)]
        loose = [i for i, name in enumerate(self.names) if fold(name) == fold(str(wanted))]
        if len(found := exact or loose) == 1:
            return found[0]
        if found:
            raise UserError(
                f"{key}={wanted} fits {len(found)} columns of {self.file}. "
                f"Give the index instead: {' or '.join(map(str, found))}."
            )
        fix = (
            suggest(str(wanted), self.names[:30])
            if self.names
            else f"It has no header; give an index below {self.width}."
        )
        raise UserError(f"{key}={wanted} is not a column of {self.file}. {fix}")

    def word(self, row: Row, column: int) -> str:
        """A cell that must have text on one line."""
        line, cells = row
        text = cells[column].strip()
        if "\n" in text or "\r" in text:
            raise UserError(
                f"{self.place(line, column)} ends a text of several lines. Check its quotes."
            )
        if is_missing(text):
            raise UserError(
                f"{self.place(line, column)} is {text or 'empty'}. Fill it in, or remove the row."
            )
        return text

    def named(self, candidates: Sequence[str]) -> int | None:
        folded = [fold(name) for name in self.names]
        return next((folded.index(fold(name)) for name in candidates if fold(name) in folded), None)

    def place(self, line: int, column: int) -> str:
        name = self.names[column] if self.names else ""
        return f"Row {line}, column {name or column + 1} of {self.file}"


def fold(name: str) -> str:
    """Returns a name in lower case and without spaces, `_`, `#` or `-`, for loose matching."""
    return re.sub(r"[\s_#-]+", "", name).casefold()


def _filled_width(cells: list[str]) -> int:
    return next((len(cells) - i for i, cell in enumerate(reversed(cells)) if cell.strip()), 0)


def _decoded(file: Path, encoding: str | None) -> tuple[str, tuple[str, ...]]:
    with files.unpacked(file) as stream:
        content = (
            files.read_at_most(stream, MAX_BYTES + 1) if file.stat().st_size <= MAX_BYTES else None
        )
    if content is None or len(content) > MAX_BYTES:
        raise UserError(
            f"{file} has over {MAX_BYTES // 2**30} GiB of text. Save it as .npy, which is mapped."
        )
    if not content:
        return "", ()  # of which UnicodeDammit would log a false warning
    if encoding:
        try:
            return content.decode(encoding).removeprefix("\ufeff"), ()
        except (LookupError, UnicodeError) as error:
            raise UserError(
                f"{file} cannot be read with dataset.encoding={encoding}: {error}."
            ) from error
    # A byte-order mark decides; else UTF-8; else what Excel writes in Western locales.
    text = UnicodeDammit(bytes(content), user_encodings=["utf-8", "cp1252"])
    used = text.original_encoding or "utf-8"
    note = f"{file.name} is read as {used}; dataset.encoding changes that."
    return text.unicode_markup or "", () if used.startswith(("ascii", "utf")) else (note,)
