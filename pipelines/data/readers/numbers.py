"""A table's cells as numbers, with a decimal point or a decimal comma."""

import re
from collections.abc import Sequence
from operator import itemgetter
from typing import Literal

import numpy as np

from ropeway.errors import UserError
from ropeway.pipelines.data.readers.table import Table

Decimal = Literal[".", ","]


def read_numbers(table: Table, columns: Sequence[int], decimal: Decimal | None) -> np.ndarray:
    """Reads columns as float32 [rows, columns], and refuses any cell that is no finite number."""
    pick = itemgetter(*columns, columns[0])  # which would not give a tuple for one column
    decimal = decimal or decimal_mark(table, columns)
    rows = []
    with np.errstate(over="ignore"):
        for line, cells in table.rows():
            texts = pick(cells)[:-1]
            try:
                row = np.array(texts, np.float32) if decimal == "." else None
            except ValueError:
                row = None
            if row is None:
                row = np.array([parse_number(text, decimal) for text in texts], np.float32)
            if not np.isfinite(row).all():
                column = columns[int(np.isfinite(row).argmin())]
                cause = (
                    f"is {cells[column].strip()[:40]}, which is no number"
                    if cells[column].strip()
                    else "is empty"
                )
                raise UserError(
                    f"{table.place(line, column)} {cause}. Correct it, "
                    "or add the column to dataset.ignore_columns."
                )
            rows.append(row)
    return np.stack(rows)


def parse_number(text: str, decimal: Decimal) -> float:
    """Returns a cell's number, or NaN if it is none.

    Marks between thousands count only where they group by three.
    """
    text, other = text.strip().replace("\u2212", "-"), "," if decimal == "." else "."
    if not text.isdecimal():
        marks = f"[{other}' \u00a0\u202f]"
        if re.fullmatch(rf"[-+]?[1-9]\d{{0,2}}({marks}\d{{3}})+(\{decimal}\d*)?", text):
            text = re.sub(marks, "", text)
        if other in text:
            return np.nan
    try:
        return float(text.replace(decimal, "."))
    except ValueError:
        return np.nan


def decimal_mark(table: Table, columns: Sequence[int]) -> Decimal:
    """Returns the decimal mark of these columns, from the first cell that shows it.

    A cell such as 1,234 does not. If only such cells have a mark, `UserError` asks for it.
    """
    doubtful = None
    if table.delimiter == "," and not table.has_quotes:
        return "."
    for line, cells in table.rows():
        for column in columns:
            text = cells[column].strip()
            if (
                text.isdecimal()
                or not (marks := re.findall(r"[.,]", text))
                or not re.fullmatch(r"[-+]?[\d.,' ]+(?i:e[-+]?\d+)?", text)
            ):
                continue
            if not re.fullmatch(r"[-+]?[1-9]\d{0,2}[.,]\d{3}", text):
                is_grouping = marks.count(marks[-1]) > 1
                return "," if (marks[-1] == ",") != is_grouping else "."
            if (marks[0], table.delimiter) != (".", ","):
                doubtful = doubtful or (line, column, text)
    if doubtful:
        line, column, text = doubtful
        raise UserError(
            f"{table.place(line, column)} is {text}, which may be a fraction or thousands. "
            "Set dataset.decimal=. or dataset.decimal=, to say which."
        )
    return "."
