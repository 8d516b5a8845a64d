"""Deciding whether a table's first row is a header."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ropeway.errors import UserError
from ropeway.pipelines.data.fields.category import RARE
from ropeway.pipelines.data.fields.cells import DATE, GAP, Cells
from ropeway.pipelines.data.fields.column import Column
from ropeway.pipelines.data.fields.field import Field
from ropeway.pipelines.data.fields.layout import Layout, loose_name
from ropeway.pipelines.data.fields.table import Table
from ropeway.pipelines.data.fields.values import Misfit
from ropeway.pipelines.data.readers.tables.grids import is_number
from ropeway.pipelines.data.readers.tables.kinds import are_sentences

LABEL_NAMES = ("label", "labels", "class", "target", "category")
_SAMPLED_ROWS = 20
_SENTENCE = r"(\S+ ){3}.*|[^\x00-\u2e7f]{8}.*"  # four words, or as much in a script without spaces


def with_header(grid: Table, header: bool | None, known_names: Collection[str]) -> Table:
    """Returns the table with its first row as the names, if that row is a header."""
    first = [" ".join((cells.values[0].as_py() or "").split()) for cells in grid.columns]
    columns = [Cells(cells.values[1:]) for cells in grid.columns]
    table = replace(
        grid, columns=columns, lines=grid.lines[1:], names=first, first_line=grid.lines[0] + 1
    )
    known = {*map(loose_name, known_names)}
    if header is None:
        header = 2 * len(known & {*map(loose_name, first)}) > len(known) or _has_header(table)
    if header and any(map(is_number, first)):
        note = f"The first row of {grid.file.name} is taken as a header."
        return replace(table, notes=(*table.notes, note))
    return table if header else grid


def starts_with_data(grid: Table, trained: Layout, fields: Sequence[Field]) -> bool:
    """Returns whether the first row is like the rows of a training file that had no header."""
    first = replace(grid.where(np.arange(len(grid)) == 0), prefers_point=True)
    if _count_from_0([str(cells.values[0]) for cells in first.columns]):
        return False
    try:
        pairs = list(zip(fields, trained.locate([], grid.width, grid.file), strict=True))
    except Misfit:
        return True  # the caller then refuses the file, because its columns do not match
    columns = [(column, index) for column, index in pairs if isinstance(column, Column)]
    fitting = 0
    for column, index in columns:
        with suppress(Misfit):
            fitting += bool(column.read(first, index)[0] != RARE or column.is_amount)
    return not columns or 2 * fitting > sum(column.is_amount for column, _ in columns)


def _count_from_0(names: list[str]) -> bool:
    """Returns whether the names are 0, 1, 2 and so on, as pandas gives to unnamed columns."""
    return len(names) > 3 and names == list(map(str, range(len(names))))


def _is_number_or_date(cell: str) -> bool:
    return is_number(cell) or bool(re.fullmatch(DATE, cell.strip()))


def _has_header(table: Table) -> bool:
    """Returns whether the names are unlike the cells below them. A doubtful case is refused."""
    numbers = [name for name in table.names if _is_number_or_date(name)]
    if _count_from_0(numbers):
        return True
    words = {
        index: name
        for index, name in enumerate(table.names)
        if name not in numbers and not re.fullmatch(GAP, name)
    }
    for index in words:
        below = table.columns[index].values[:_SAMPLED_ROWS].drop_null().to_pylist()
        if 2 * sum(map(_is_number_or_date, below)) > len(below):
            return True
    # Any text is new to a column of sentences, so there it counts whether it is one too.
    texts = {x for x in words if are_sentences(table.columns[x])}
    data = {x for x in texts if re.fullmatch(_SENTENCE, words[x])}
    if len(texts) == table.width:
        return not data
    words = {index: name for index, name in words.items() if index not in data}
    below = {i: {*map(loose_name, table.columns[i].distinct.texts.to_pylist())} for i in words}
    new = [index for index, word in words.items() if loose_name(word) not in below[index]]
    if 2 * len(new) < len(words):
        return False
    # Columns may be named by numbers, such as years. The row is then a header if it has a usual
    # name for the label column, and may be one if it has a word that is new to a repetitive column.
    if not numbers or any(loose_name(words[index]) in LABEL_NAMES for index in new):
        return True
    for index in new:
        if 3 * len(below[index]) <= len(table):
            raise UserError(
                f"Only the first row of {table.file} has {words[index]}, so it may be a header. "
                "Set dataset.header to true or false."
            )
    return False
