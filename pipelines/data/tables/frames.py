"""Encoding new rows from a file, a DataFrame or a request as a model's inputs."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ropeway.pipelines.data.tables.cells import AmbiguousCell, Cells, Decimal
from ropeway.pipelines.data.tables.encoding import RARE, Column, Encoding

_SHOWN, _SHOWN_ROWS = 3, 10


class BadCell(ValueError):
    """The error for a cell that cannot be used. Its `row` counts from 0."""

    def __init__(self, row: int, cause: str) -> None:
        super().__init__(cause)
        self.row = row


def encode(rows: Any, stored: Mapping[str, Any]) -> tuple[dict[str, np.ndarray], list[str]]:
    """Returns a model's inputs for some rows, and warnings about those rows.

    `rows` is anything that `pd.DataFrame` accepts, and `stored` is an `Encoding` as JSON fields.
    """
    import pandas as pd

    encoding = Encoding.from_json(stored)
    # Without `object`, one gap would turn a column of long codes into rounded floats.
    frame = pd.DataFrame(rows, dtype=object if isinstance(rows, list | dict) else None)
    if len(frame) == 1 and all(map(pd.api.types.is_list_like, frame.iloc[0])):
        # MLflow turns a dict of lists of strings into a single row of lists.
        frame = pd.DataFrame(frame.iloc[0].to_dict())
    names = [str(name) for name in frame.columns]
    is_numbered = names == list(map(str, range(len(names))))
    found, by_column = match_columns(encoding, [] if is_numbered else names, len(names)), []

    def guess_decimal(doubtful: str) -> Decimal | None:
        return "." if "." in doubtful and not encoding.has_decimal_commas else None

    for column, index in zip(encoding.columns, found, strict=True):
        series = frame.iloc[:, index]
        if series.dtype == object and any(map(pd.api.types.is_list_like, series)):
            raise ValueError(f"The column {column.name} holds lists. Give one value in each cell.")
        if isinstance(series.dtype, pd.PeriodDtype):
            series = series.dt.to_timestamp()
        if column.kind != "category":
            series = series.infer_objects()
        elif series.dtype.kind == "f" and (series.abs() >= 2**53).any():
            raise ValueError(
                f"The column {column.name} has long codes as floats, which have lost their last "
                "digits. Send them as text."
            )
        series = series if series.dtype.kind in "biufM" else series.astype("string")
        cells = Cells(pa.chunked_array(pa.array(series)), encoding.missing_values)
        try:
            by_column.append(values_of(cells, column, None, guess_decimal))
        except AmbiguousCell as doubt:
            raise ValueError(
                f"Row {doubt.row + 1}, column {column.name} is {cells.text(doubt.row)}, which may "
                f"be {doubt}. Send numbers as 1234.5, and dates as 2024-12-31."
            ) from None
        except BadCell as error:
            raise ValueError(f"Row {error.row + 1}, column {column.name} {error}.") from None
    values = np.column_stack(by_column)
    inputs = {name: encoder(values) for name, encoder in encoding.encoders.items()}
    return inputs, drift_warnings(values, encoding)


def values_of(
    cells: Cells,
    column: Column,
    decimal: Decimal | None,
    guess_decimal: Callable[[str], Decimal | None],
) -> np.ndarray:
    """Returns a column's values, and raises `BadCell` for the first cell of the wrong kind."""
    if column.kind == "category":
        categories = cells.categories(na_is_value=column.na_is_value)
        codes = column.codes([category or "" for category in categories])
        codes[[category is None for category in categories]] = np.nan
        return codes[cells.distinct.rows]
    if column.kind == "number":
        with np.errstate(over="ignore"):
            values = cells.numbers(decimal, guess_decimal).astype(np.float32)
    else:
        values = cells.dates(column.day_first) if column.kind == "date" else cells.booleans()
    for row in np.flatnonzero(np.isinf(values))[:1].tolist():
        raise BadCell(row, f"is {cells.text(row)[:40]}, which is not a {column.kind}")
    if column.fill is None:
        for row in np.flatnonzero(np.isnan(values))[:1].tolist():
            raise BadCell(row, f"is {cells.text(row) or 'empty'}, and this model takes no gaps")
    return values


def match_columns(encoding: Encoding, names: Sequence[str], width: int) -> list[int]:
    """Returns the index of each of the model's columns among a new table's columns.

    An exact name is preferred to one that differs only in letter case and separators. If there are
    no `names`, the columns are matched by position.
    """
    count = len(encoding.columns)
    exact = {name: index for index, name in enumerate(unique_names(names))}
    if not width or (
        names and (encoding.has_header or all(x.name in exact for x in encoding.columns))
    ):
        loose = {loose_name(name): index for name, index in exact.items()}
        found = [exact.get(x.name, loose.get(loose_name(x.name), -1)) for x in encoding.columns]
        if -1 in found:
            raise ValueError(
                f"The column {encoding.columns[found.index(-1)].name} is missing. Add it."
            )
        wanted = {x.name for x in encoding.columns}
        twice = [
            x for x, n in Counter(names).items() if n > 1 and x in wanted and f"{x}.1" not in wanted
        ]
        if twice or len(set(found)) < count:
            raise ValueError("Two columns have one name. Rename one.")
        return found
    if width == count:
        return list(range(count))
    if found := shift_positions(encoding, [column.position for column in encoding.columns], width):
        return found
    raise ValueError(
        f"There are {width} columns to match by position, and the model reads {count}. "
        "Remove any labels and ids."
    )


def shift_positions(encoding: Encoding, positions: Sequence[int], width: int) -> list[int]:
    """Maps positions in the training file to those in a file with or without its label columns.

    The result is empty if `width` fits neither.
    """
    if width == encoding.width - len(labels := encoding.label_positions):
        return [position - sum(label < position for label in labels) for position in positions]
    return list(positions) if width == encoding.width else []


def drift_warnings(values: np.ndarray, encoding: Encoding) -> list[str]:
    """Returns a warning for each way in which new rows differ from the training split."""
    pairs = list(zip(encoding.columns, values.T, strict=True))
    counts = {
        "Categories that training saw never or too rarely get the rare code": {
            column.name: (x == RARE).sum() for column, x in pairs if column.kind == "category"
        },
        "Gaps in columns that had none in training are filled": {
            column.name: np.isnan(x).sum() for column, x in pairs if not column.has_indicator
        },
    }
    notes = []
    for what, by_name in counts.items():
        if found := [f"{count:,} in {name}" for name, count in by_name.items() if count]:
            more = f", and others in {len(found) - _SHOWN} columns" if len(found) > _SHOWN else ""
            notes.append(f"{what}: {', '.join(found[:_SHOWN])}{more}.")
    far = [
        f"{column.name} in row {row + 1}"
        for column, x in pairs
        if column.bounds
        for row in np.flatnonzero((x < column.bounds[0]) | (x > column.bounds[1])).tolist()
    ]
    if far:
        more = f", and {len(far) - _SHOWN_ROWS:,} more" if len(far) > _SHOWN_ROWS else ""
        what = "Numbers far outside the training data are bounded"
        notes.append(f"{what}: {', '.join(far[:_SHOWN_ROWS])}{more}.")
    return notes


def loose_name(name: str) -> str:
    """Returns a name in lower case and without spaces, `_`, `#` or `-`, for loose matching."""
    return re.sub(r"[\s_#-]+", "", name).casefold()


def unique_names(names: Sequence[str]) -> list[str]:
    """Makes names unique as pandas does: the repeats of `a` become `a.1`, `a.2` and so on."""
    seen, unique = Counter[str](), []
    for name in names:
        unique.append(f"{name}.{seen[name]}" if seen[name] else name)
        seen[name] += 1
    return unique
