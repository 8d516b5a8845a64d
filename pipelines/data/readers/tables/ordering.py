"""The groups and the times of a table's rows, which decide how it is cut into splits."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ropeway.pipelines.data.fields.cells import DATE, Cells
from ropeway.pipelines.data.fields.classes import FEW_VALUES
from ropeway.pipelines.data.fields.date import Date
from ropeway.pipelines.data.fields.table import Table
from ropeway.pipelines.data.fields.values import Misfit
from ropeway.pipelines.data.readers.tables.kinds import QUARTER, names_individuals, value_sizes
from ropeway.pipelines.data.readers.tables.roles import Roles

_TIME_NAME = re.compile(
    r"(?i)(.*[ _-])?(year|yr|quarter|month|week|day|date|hour|time|timestamp|ts|period)s?"
    r"([ _(-].*)?"
)
_ROW_NUMBERS = re.compile(r"(?i)|index|unnamed: 0")
_YEAR_NAME = re.compile(r"(?i)year|yr")
_PART_OF_A_YEAR = re.compile(r"(?i)quarter|qtr|month|week")
_YEARS = 1600, 2200
_SHORTEST_SERIES, _FEWEST_YEARS = 10, 4
_USUAL_STEPS = 0.75  # the share of steps that must be alike. Working days have a long one in five
_FEW_FLAWS = 0.02  # the share of a series' times that may be missing or repeated
_PLACEHOLDER = 0.25  # an inferred id that has this share of all rows stands for nobody


def with_inferred_order(
    table: Table, roles: Roles, kinds: Mapping[int, str], id_names: Sequence[str]
) -> tuple[Roles, str]:
    """Returns the roles with a repeated id as the group, or a series' column as the time.

    `kinds` are those of the input columns. It also returns a phrase for the user, which is empty if
    the table has neither.
    """
    by_name = {table.name(x): x for x in range(table.width)}
    ids = [by_name[name] for name in id_names if name in by_name]
    images = [column for column, kind in kinds.items() if kind == "image"]
    repeated = [x for x in (*ids, *images) if _names_groups(table, x)]
    # People come first, and then the id with the widest groups.
    repeated.sort(
        key=lambda x: (not names_individuals(table, x), len(value_sizes(table.columns[x])))
    )
    if not (repeated and names_individuals(table, repeated[0])):
        inputs = [column for column, kind in kinds.items() if kind in ("date", "number")]
        for time in (*inputs, *ids):
            if is_series(table, time, roles.labels) or _has_parts_of_years(table, time):
                phrase = f"the latest rows by {table.heading(time)} are held out"
                return replace(roles, time=time), phrase
    if not repeated:
        return roles, ""
    name, *others = map(table.heading, repeated)
    rest = f" (not those with the same {' or '.join(others)})" if others else ""
    if _are_placeholders(value_sizes(table.columns[repeated[0]]), len(table)).any():
        rest += " (but for a value in over a quarter of the rows; dataset.group_column includes it)"
    return replace(roles, group=repeated[0]), f"rows with the same {name} stay together{rest}"


def _names_groups(table: Table, column: int) -> bool:
    if table.names and _ROW_NUMBERS.fullmatch(table.names[column]):
        return False
    sizes = value_sizes(table.columns[column])
    return bool(((sizes > 1) & ~_are_placeholders(sizes, len(table))).any())


def _are_placeholders(sizes: np.ndarray, rows: int) -> np.ndarray:
    return sizes > max(FEW_VALUES, _PLACEHOLDER * rows)


def is_series(table: Table, column: int, labels: Sequence[int]) -> bool:
    """Returns whether a column has one row for each of evenly spaced dates, years or the like."""
    cells, is_named = table.columns[column], _TIME_NAME.fullmatch(table.heading(column))
    is_short = len(table) <= _YEARS[1] - _YEARS[0]
    is_date = _has_dates(Cells(cells.values[:100]))
    if len(table) < _SHORTEST_SERIES or not (is_date or is_named or is_short):
        return False
    if len(value_sizes(cells)) < (1 - _FEW_FLAWS) * len(table):
        return False
    try:
        values = _times_in(table, column, is_date, cells.day_first() if is_date else None)
    except Misfit:  # such as an id of words
        return False
    known = np.sort(values[~np.isnan(values)])
    if np.isinf(known).any():
        return False
    if not (is_date or is_named or _YEARS[0] <= known[0] <= known[-1] <= _YEARS[1]):
        return False
    steps = np.diff(known)
    are_usual = np.isclose(steps, np.median(steps), rtol=0.11 if is_date else 1e-3, atol=0)
    if are_usual.mean() < _USUAL_STEPS:
        return False
    return is_date or not _is_sorted_by_class(
        table.columns[labels[0]].distinct.rows[np.argsort(values)]
    )


def _has_parts_of_years(table: Table, column: int) -> bool:
    """Returns whether a column holds years, each with one row for each month or the like."""
    years = table.columns[column]
    if not _YEAR_NAME.fullmatch(table.heading(column)) or years.plain_numbers is None:
        return False
    parts = [x for i, x in enumerate(table.columns) if _PART_OF_A_YEAR.fullmatch(table.heading(i))]
    for part in parts if len(years.counts) >= _FEWEST_YEARS else ():
        pairs = len(np.unique(years.distinct.rows * len(part.counts) + part.distinct.rows))
        is_full = pairs >= _USUAL_STEPS * len(years.counts) * len(part.counts)
        if is_full and pairs >= (1 - _FEW_FLAWS) * len(table):
            return True
    return False


def _is_sorted_by_class(labels: np.ndarray) -> bool:
    """Returns whether each of a few labels fills one block, as in a file sorted by them."""
    blocks = 1 + np.count_nonzero(np.diff(labels))
    return bool(blocks == len(np.unique(labels)) and 2 * blocks < len(labels))


def _has_dates(cells: Cells) -> bool:
    return bool(cells.plain_numbers is None and cells.match(f"{DATE}|{QUARTER}").any())


def _times_in(table: Table, column: int, is_date: bool, day_first: bool | None) -> np.ndarray:
    if is_date and (cells := table.columns[column]).match(QUARTER).all():
        texts = cells.distinct.texts.to_pylist()
        found = (re.findall(r"\d{4}|\d", re.sub(r"(?i)Q(\d)(.*)", r"\2 \1", x)) for x in texts)
        return np.array([4.0 * int(year) + int(n) for year, n in found])[cells.distinct.rows]
    return Date(day_first=day_first).read(table, column) if is_date else table.numbers(column)


def groups(
    tables: Mapping[str, Table], of_train: int, *, is_inferred: bool
) -> dict[str, np.ndarray]:
    """Returns the name of each row's group, for each table. An inferred one may have gaps."""
    found = {}
    for key, table in tables.items():
        column = table.require_counterpart(tables["train"], of_train)
        if not is_inferred:
            table.require_filled(column, na_is_value=True)
        cells = table.columns[column]
        names = np.array([x or "" for x in cells.categories(na_is_value=True)])
        are_alone = (names == "") | (is_inferred & _are_placeholders(cells.counts, len(table)))
        names, are_alone = names[cells.distinct.rows], are_alone[cells.distinct.rows]
        if are_alone.any():
            names = np.where(are_alone, np.strings.add(" row ", table.lines.astype(str)), names)
        found[key] = names
    return found


def times(
    tables: Mapping[str, Table], of_train: int, *, is_inferred: bool
) -> dict[str, np.ndarray]:
    """Returns each row's time in each table, from a column of dates or of numbers."""
    cells = tables["train"].columns[of_train]
    is_date = _has_dates(cells)
    day_first = cells.day_first() if is_date else None
    found = {}
    for key, table in tables.items():
        column = table.require_counterpart(tables["train"], of_train)
        values = _times_in(table, column, is_date, day_first)
        if is_inferred:  # a row without a time trains
            values = np.where(np.isnan(values), np.nanmin(values), values)
        for row in np.flatnonzero(~np.isfinite(values))[:1].tolist():
            rest = ", and dataset.time_column needs a date or a number in each row. Correct it."
            raise table.cell_error(row, column, rest)
        found[key] = values
    return found
