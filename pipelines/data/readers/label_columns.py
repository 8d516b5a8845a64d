"""A table's label columns, as classes or as numbers."""

import re
from collections.abc import Sequence

import numpy as np

from ropeway.errors import UserError
from ropeway.pipelines.data.readers.labels import FEW_VALUES, Classes, are_classes, clean
from ropeway.pipelines.data.readers.numbers import Decimal, decimal_mark, parse_number
from ropeway.pipelines.data.readers.table import Table
from ropeway.ranges import LabelKind

_FRACTION = re.compile(r"-?\d*[.,]\d+")
_WITH_UNIT = re.compile(r"-?[$€£¥₹]? ?-?\d([\d.,' ]*\d)?( ?[%$€£¥₹]| [^\W\d]{1,3})?")
_YES_OR_NO = {"true": 1.0, "yes": 1.0, "y": 1.0, "false": 0.0, "no": 0.0, "n": 0.0}


class LabelColumns:
    """The cells of one table's label columns, none of them missing."""

    def __init__(self, table: Table, columns: Sequence[int], decimal: Decimal | None) -> None:
        self._table, self._columns, self._decimal = table, columns, decimal
        rows = [(row[0], [table.word(row, column) for column in columns]) for row in table.rows()]
        self._lines, self._cells = zip(*rows, strict=True)
        self.names = tuple(
            (table.names and table.names[column]) or f"column {column}" for column in columns
        )
        self.row_names = [f"row {line} of {table.file.name}" for line in self._lines]

    def classes(self, wanted: LabelKind, origin: object) -> Classes | None:
        """The classes that the cells name, or None if they are numbers."""
        if len(self._columns) > 1 or wanted == "numbers":
            return None
        texts = [clean(text) for (text,) in self._cells]
        amounts = {x for x in set(texts) if _is_amount(x)}
        if wanted == "classes":
            is_classes = True
        elif all(re.fullmatch(r"[-+]?\d+", x) for x in set(texts)):
            is_classes = are_classes(np.array(texts, float), wanted)
        else:  # a stray word or a unit among many numbers is a mistake, and makes no classes
            has_fractions = any(map(_FRACTION.fullmatch, amounts))
            numeric = amounts | set(filter(_WITH_UNIT.fullmatch, set(texts)))
            are_most = len(numeric) > max(FEW_VALUES, 0.9 * len(set(texts)))
            is_classes = not (has_fractions or are_most or amounts == set(texts))
        return Classes(texts, origin) if is_classes else None

    def indices(self, classes: Classes) -> np.ndarray:
        """Each row's class index."""
        texts = [clean(text) for (text,) in self._cells]
        for line, text in zip(self._lines, texts, strict=True):
            if _FRACTION.fullmatch(text):
                raise UserError(
                    f"{self._table.place(line, self._columns[0])} is {text}, which is no class. "
                    "Give each row a whole number or a word, or use task=regression."
                )
        return classes.numbers(texts, lambda row: f"R{self.row_names[row][1:]}")

    def numbers(self) -> np.ndarray:
        """float64 [rows] for one column, and [rows, columns] for several."""
        table = self._table
        decimal = self._decimal or self._decimal_mark()
        values = np.column_stack([_parsed(x, decimal) for x in zip(*self._cells, strict=True)])
        for row, column in np.argwhere(~np.isfinite(values))[:1]:
            fix = "Correct it" + ", or use task=classification" * (len(self._columns) == 1)
            raise UserError(
                f"{table.place(self._lines[row], self._columns[column])} is "
                f"{self._cells[row][column][:40]}, which is no number. {fix}."
            )
        if _ends_with_total(values):
            raise UserError(
                f"Row {self._lines[-1]} of {table.file} holds the total of the labels above it. "
                "Remove that row."
            )
        return values[:, 0] if len(self._columns) == 1 else values

    def _decimal_mark(self) -> Decimal:
        """By the labels themselves, and by the other columns where the labels leave a doubt."""
        try:
            return decimal_mark(self._table, self._columns)
        except UserError:
            return decimal_mark(self._table, range(self._table.width))


def _parsed(texts: Sequence[str], decimal: Decimal) -> np.ndarray:
    """One column's numbers, or NaN. Yes is 1 and no is 0, unless the column has other amounts."""
    values = np.array([parse_number(text, decimal) for text in texts])
    are_words = np.isnan(values)
    if np.isin(values[~are_words], (0, 1)).all():
        for row in np.flatnonzero(are_words).tolist():
            values[row] = _YES_OR_NO.get(texts[row].casefold(), np.nan)
    return values


def _ends_with_total(values: np.ndarray) -> bool:
    """Whether the last row sums up so many others that it cannot be chance."""
    above, last = values[:-1], values[-1]
    are_many = np.count_nonzero(above) > FEW_VALUES and (above >= 0).all()
    return bool(are_many and np.allclose(above.sum(axis=0), last, rtol=1e-3, atol=0))


def _is_amount(text: str) -> bool:
    return any(np.isfinite(parse_number(text, mark)) for mark in (".", ","))
