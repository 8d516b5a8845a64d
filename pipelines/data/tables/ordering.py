"""The groups and the times of a table's rows, which decide how it is cut into splits."""

from collections.abc import Mapping, Sequence

import numpy as np

from ropeway.errors import UserError
from ropeway.pipelines.data.source import Examples
from ropeway.pipelines.data.tables.cells import DATE
from ropeway.pipelines.data.tables.encoding import Column
from ropeway.pipelines.data.tables.table import Table


def groups(tables: Sequence[tuple[Table, int]]) -> list[np.ndarray]:
    """Returns the name of each row's group, for each table."""
    found = []
    for table, column in tables:
        table.require_filled(column, na_is_value=True)
        names = [name or "" for name in table.columns[column].categories(na_is_value=True)]
        found.append(np.array(names)[table.columns[column].distinct.rows])
    return found


def times(tables: Sequence[tuple[Table, int]], day_first: bool | None) -> list[np.ndarray]:
    """Returns each row's time in each table, from a column of dates or of numbers."""
    first = tables[0][0].columns[tables[0][1]]
    are_dates = first.plain_numbers is None and first.match(DATE).any()
    date_column = Column(
        "", "date", day_first=first.day_first() if day_first is None else day_first
    )
    found = []
    for table, column in tables:
        values = table.values(column, date_column, "") if are_dates else table.numbers(column)
        for row in np.flatnonzero(~np.isfinite(values))[:1].tolist():
            rest = ", and dataset.time_column needs a date or a number in each row. Correct it."
            raise table.cell_error(row, column, rest)
        found.append(values)
    return found


def check_given_splits(splits: Mapping[str, Examples]) -> None:
    """Refuses splits given by the user that have a group in common, or are out of time order."""
    pairs = [("train", "val"), ("train", "test"), ("val", "test")]
    for one, other in (pair for pair in pairs if splits.keys() >= {*pair}):
        early, late = splits[one], splits[other]
        if early.groups is not None and late.groups is not None:
            wrong = np.isin(late.groups, early.groups)
            cause, key = f"is of a group that the {one} split has too", "group_column"
        elif early.times is not None and late.times is not None:
            wrong = late.times < early.times.max()
            cause, key = f"is earlier than the end of the {one} split", "time_column"
        else:
            return
        if wrong.any():
            raise UserError(
                f"In the {other} split, {late.name(int(wrong.argmax()))} {cause}. "
                f"Move it, or unset dataset.{key}."
            )
