"""The groups and the times of a table's rows, which decide how it is cut into splits."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ropeway.errors import UserError
from ropeway.pipelines.data.source import Examples
from ropeway.pipelines.data.tables.cells import DATE
from ropeway.pipelines.data.tables.encoding import Column, Encoding
from ropeway.pipelines.data.tables.kinds import has_many_values, value_sizes
from ropeway.pipelines.data.tables.roles import Roles
from ropeway.pipelines.data.tables.table import Table

_TIME_NAME = re.compile(r"(?i)(year|yr|quarter|month|week|day|date|hour|time|timestamp|period)s?")
_YEARS = 1600, 2200
_SHORTEST_SERIES = 10
_USUAL_STEPS = 0.75  # the share of steps that must be alike. Working days have a long one in five


def with_inferred_order(table: Table, roles: Roles, encoding: Encoding) -> tuple[Roles, str]:
    """Returns the roles with a repeated id as the group, or a series' column as the time.

    It also returns a phrase for the user, which is empty if the table has neither.
    """
    ids = [x for x in range(table.width) if table.name(x) in encoding.id_columns]
    repeated = [x for x in ids if _names_groups(table, x)]
    if repeated:
        group = min(repeated, key=lambda x: len(table.columns[x].counts))  # the widest groups
        return replace(
            roles, group=group
        ), f"rows with the same {table.heading(group)} stay together"
    by_name = {table.name(x): x for x in range(table.width)}
    for column in (x for x in encoding.columns if x.kind in ("date", "number")):
        if (time := by_name.get(column.name)) is not None and is_series(table, time, column):
            return replace(
                roles, time=time
            ), f"the latest rows by {table.heading(time)} are held out"
    return roles, ""


def _names_groups(table: Table, column: int) -> bool:
    cells = table.columns[column]
    return bool((value_sizes(cells) > 1).any()) and has_many_values(cells)


def is_series(table: Table, column: int, like: Column | None) -> bool:
    """Returns whether a column has one row for each of evenly spaced dates, years or the like."""
    is_date = like is not None and like.kind == "date"
    if like and is_date:
        cells = table.columns[column]
        if len(cells.counts) < len(table):  # which spares most columns the parsing
            return False
        values = table.values(column, like, "")
    else:
        is_named = _TIME_NAME.fullmatch(table.heading(column))
        if not is_named and len(table) > _YEARS[1] - _YEARS[0]:
            return False
        values = table.numbers(column)
        if not (is_named or ((values >= _YEARS[0]) & (values <= _YEARS[1])).all()):
            return False
    if len(values) < _SHORTEST_SERIES or not np.isfinite(values).all():
        return False
    steps = np.diff(np.sort(values))
    are_usual = np.isclose(steps, np.median(steps), rtol=0.11 if is_date else 1e-3, atol=0)
    return bool(steps.all() and are_usual.mean() >= _USUAL_STEPS)


def groups(tables: Sequence[tuple[Table, int]], *, may_have_gaps: bool) -> list[np.ndarray]:
    """Returns the name of each row's group, for each table. A row without one is its own."""
    found = []
    for table, column in tables:
        if not may_have_gaps:
            table.require_filled(column, na_is_value=True)
        cells = table.columns[column]
        names = np.array([x or "" for x in cells.categories(na_is_value=True)])[cells.distinct.rows]
        if (gaps := names == "").any():
            names = np.where(gaps, np.strings.add(" row ", table.lines.astype(str)), names)
        found.append(names)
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
