"""A DataFrame, records or an array as a `Table`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api.types import is_list_like

from .cells import AmbiguousCell, Cells, Decimal
from .column import Column
from .field import Field
from .layout import Layout
from .table import Table
from .values import Misfit


@dataclass(frozen=True, eq=False)
class _Request(Table):
    """A table that was never a file. Its columns say nothing about each other's spelling."""

    def place(self, row: int, column: int) -> str:
        return f"Row {row + 1}, column {self.name(column)}"

    def _advice(self, doubt: AmbiguousCell) -> str:
        return "Send numbers as 1234.5, and dates as 2024-12-31"

    def _guess_decimal(self, doubtful: str) -> Decimal | None:
        return "." if self.prefers_point and "." in doubtful else None


def as_table(rows: object, layout: Layout, fields: Sequence[Field]) -> Table:
    """Returns a table of the columns that these fields read, from all that pandas takes as one."""
    is_one_record = isinstance(rows, dict) and not any(map(is_list_like, rows.values()))
    rows = [rows] if is_one_record else rows
    try:
        # Without `object`, one gap would turn a column of long codes into rounded floats.
        frame = pd.DataFrame(rows, dtype=object if isinstance(rows, list | dict) else None)
        if len(frame) == 1 and all(map(is_list_like, frame.iloc[0])):
            # MLflow turns a dict of lists of strings into a single row of lists.
            frame = pd.DataFrame(frame.iloc[0].to_dict())
    except ValueError as error:
        raise Misfit(
            f"The input is not a table: {str(error).rstrip('.!')}. Give a DataFrame or records, "
            f"with {', '.join(layout.names)[:200]}."
        ) from None
    names = [str(name) for name in frame.columns]
    is_numbered = names == list(map(str, range(len(names))))
    found = layout.locate([] if is_numbered else names, len(names), "The input")
    columns, objects = [], {}
    for place, (field, index) in enumerate(zip(fields, found, strict=True)):
        if isinstance(field, Column):
            values = _as_arrow(frame.iloc[:, index], field)
        else:
            values, objects[place] = pa.nulls(len(frame)), frame.iloc[:, index].tolist()
        columns.append(Cells(pa.chunked_array(values), layout.missing_values))
    lines, prefers_point = np.arange(len(frame)) + 1, not layout.has_decimal_commas
    return _Request(
        Path(), columns, lines, layout.names, prefers_point=prefers_point, objects=objects
    )


def _as_arrow(series: pd.Series, column: Column) -> pa.Array:
    if series.dtype == object and any(map(is_list_like, series)):
        raise Misfit(f"The column {column.name} holds lists. Give one value in each cell.")
    if isinstance(series.dtype, pd.PeriodDtype):
        series = series.dt.to_timestamp()
    if column.is_amount:
        series = series.infer_objects()
    elif series.dtype.kind == "f" and (series.abs() >= 2**53).any():
        raise Misfit(
            f"The column {column.name} has long codes as floats, which have lost their last "
            "digits. Send them as text."
        )
    return pa.array(series if series.dtype.kind in "biufM" else series.astype("string"))
