"""Reading a table's label columns, as classes or as numbers."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ropeway.errors import UserError
from ropeway.pipelines.data.fields.classes import FEW_VALUES, Classes, are_classes, clean
from ropeway.pipelines.data.fields.table import Table
from ropeway.pipelines.data.fields.values import Misfit
from ropeway.pipelines.data.readers.tables.grids import is_number
from ropeway.pipelines.data.readers.tables.kinds import (
    FRACTION,
    NUMBER,
    WITH_UNIT,
    are_many_and_most,
)
from ropeway.ranges import LabelKind

_TOTAL = r"(?i:(grand )?totals?|sum):?"


def labelled_rows(table: Table, columns: Sequence[int], *, na_is_value: bool) -> np.ndarray:
    """Returns whether each row has its labels. A row with only some of them is refused."""
    by_column = []
    for column in columns:
        if (cells := table.columns[column]).plain_numbers is None:
            table.require_single_lines(column)
            gaps = cells.gaps(na_is_value=na_is_value)[cells.distinct.rows]
        else:
            gaps = np.isnan(cells.plain_numbers)
        by_column.append(gaps)
    gaps = np.column_stack(by_column)
    for row, index in np.argwhere(gaps & ~gaps.all(axis=1, keepdims=True))[:1].tolist():
        rest = ", and the row has its other labels. Fill it in, or remove the row."
        raise table.cell_error(row, columns[index], rest)
    return ~gaps[:, 0]


def refuse_totals(table: Table, columns: Sequence[int]) -> None:
    """Refuses a last row that is called a total, or half of whose numbers are their columns' sums.

    `columns` are the labels', where that name may stand too.
    """
    last = [str(cells.values[-1].as_py()).strip() for cells in table.columns]
    named = (table.columns[x] for x in {0, *columns} if re.fullmatch(_TOTAL, last[x]))
    is_named = any(cells.counts @ cells.match(_TOTAL) == 1 for cells in named)
    are_sums = []
    for column in (x for x in range(table.width) if is_number(last[x])):
        with suppress(Misfit):  # a doubtful number is refused where it is read
            values = table.numbers(column)
            are_sums.append(_ends_with_total(np.where(np.isfinite(values), values, 0)))
    if is_named or (any(are_sums) and 2 * sum(are_sums) >= len(are_sums)):
        raise UserError(
            f"Row {table.lines[-1]} of {table.file} holds the totals of the rows above it. "
            "Remove that row."
        )


def classes_in(
    table: Table, columns: Sequence[int], wanted: LabelKind, notes: list[str], *, is_simple: bool
) -> Classes | None:
    """Returns the classes that the label column names, or None if the labels are numbers."""
    if len(columns) > 1 or wanted == "numbers":
        return None
    cells = table.columns[columns[0]]
    if wanted == "classes" or (wanted == "auto" and columns[0] in table.declared):
        is_classes = True
    elif cells.match(r"[-+]?\d+(?:[.,]0+)?").all():
        values = np.array([clean(text) for text in cells.distinct.texts.to_pylist()], float)
        is_classes = are_classes(values[cells.distinct.rows], wanted)
        is_a_guess = is_classes and wanted == "auto" and not is_simple
        if is_a_guess and _may_be_counts(values, cells.counts):
            raise UserError(
                f"The labels in {table.heading(columns[0])} of {table.file} are whole numbers from "
                f"{values.min():g} to {values.max():g}, which may be amounts or classes. Add "
                "task=regression or task=classification."
            )
    else:  # a stray word or unit among many numbers is a mistake, and not a sign of classes
        numbers = cells.match(NUMBER)
        are_most = are_many_and_most(numbers | cells.match(WITH_UNIT), len(numbers))
        is_classes = not (cells.match(FRACTION).any() or are_most or numbers.all())
    if not is_classes:
        return None
    _refuse_fractions(table, columns[0])
    counts = Counter[str]()
    for text, count in zip(cells.distinct.texts.to_pylist(), cells.counts.tolist(), strict=True):
        counts[text] += count
    classes = Classes.among(counts, table.file, notes)
    return replace(classes, is_text=table.declared.get(columns[0]) == "text")


def indices(table: Table, column: int, classes: Classes) -> np.ndarray:
    """Returns each row's class index."""
    _refuse_fractions(table, column)
    texts, rows = table.columns[column].distinct

    def where(index: int) -> str:
        return f"Row {table.lines[(rows == index).argmax()]} of {table.file.name}"

    return classes.encode(texts.to_pylist(), where)[rows]


def amounts(table: Table, columns: Sequence[int]) -> np.ndarray:
    """Returns the labels as float64: [rows] for one column, and [rows, columns] for several."""
    values = np.column_stack([_amounts(table, column) for column in columns])
    for row, index in np.argwhere(~np.isfinite(values))[:1].tolist():
        fix = "Correct it, or use task=classification" if len(columns) == 1 else "Correct it"
        raise table.cell_error(row, columns[index], f", which is not a number. {fix}.")
    if _ends_with_total(values):
        raise UserError(
            f"Row {table.lines[-1]} of {table.file} holds the total of the labels above it. "
            "Remove that row."
        )
    return values[:, 0] if len(columns) == 1 else values


def _may_be_counts(values: np.ndarray, counts: np.ndarray) -> bool:
    """Returns whether many values have uneven frequencies that change smoothly, as amounts do."""
    sizes = np.bincount(np.unique(values, return_inverse=True)[1], counts)
    if len(sizes) <= FEW_VALUES or sizes.max() < 4 * sizes.min():
        return False
    roots = np.sqrt(sizes)  # whose noise is the same at every size
    return bool(np.square(np.diff(roots)).mean() < roots.var())


def _amounts(table: Table, column: int) -> np.ndarray:
    """Returns a column's numbers. Among 0s and 1s only, yes counts as 1 and no as 0."""
    cells = table.columns[column]
    if str(cells.values.type) == "float":
        # float32 goes through text, so that 0.1 stays 0.1, as in a CSV file, and not 0.10000000149.
        return cells.values.cast("string").cast("double").to_numpy()
    values = table.numbers(column)
    are_words = np.isinf(values)
    if are_words.any() and np.isin(values[~are_words], (0, 1)).all():
        return np.where(are_words, cells.booleans(), values)
    return values


def _refuse_fractions(table: Table, column: int) -> None:
    cells = table.columns[column]
    if (fractions := cells.match(FRACTION)).any():
        fix = "Give each row a whole number or a word, or use task=regression."
        raise table.cell_error(cells.first_row(fractions), column, f", which is not a class. {fix}")


def _ends_with_total(values: np.ndarray) -> bool:
    """Returns whether the last row is the sum of the others, which are too many for chance."""
    above, last = values[:-1], values[-1]
    are_many = np.count_nonzero(above) > FEW_VALUES and (above >= 0).all()
    return bool(are_many and np.allclose(above.sum(axis=0), last, rtol=1e-3, atol=0))
