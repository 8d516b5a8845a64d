"""Choosing the columns that a model reads, and reading their values from a dataset's files."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ropeway.errors import UserError
from ropeway.pipelines.data.tables import kinds, ordering
from ropeway.pipelines.data.tables.encoding import KINDS, Column, Encoding
from ropeway.pipelines.data.tables.frames import loose_name, match_columns, shift_positions
from ropeway.pipelines.data.tables.kinds import Verdict
from ropeway.pipelines.data.tables.roles import ROLES, ColumnSetting, Roles, as_list
from ropeway.pipelines.data.tables.table import Table

_PIXEL_NAME = re.compile(r"(pixel|pix|px|p)?\d+(x?\d+)?")
_SMALLEST_SIDE = 8


def choose_inputs(
    table: Table,
    roles: Roles,
    day_first: bool | None,
    *,
    finds_counters: bool,
    finds_series: bool,
    is_simple: bool,
) -> tuple[list[Column], dict[int, Verdict]]:
    """Returns the input columns, and the reason for each non-label column that is left out."""
    verdicts = {}
    for column in range(table.width):
        if (role := roles.by_column.get(column)) in KINDS:
            verdicts[column] = Verdict(role)
        elif role in ("id", "ignored"):
            verdicts[column] = Verdict(role, "as set")
        elif role is None and column == roles.group:
            verdicts[column] = Verdict("id", "it names the groups")
        elif role is None:
            verdicts[column] = kinds.infer_kind(
                table, column, na_is_value=column in roles.na_values, is_simple=is_simple
            )
    input_kinds = {column: x.kind for column, x in verdicts.items() if x.kind in KINDS}
    counters = [column for column, x in verdicts.items() if x == kinds.COUNTER]
    if finds_counters and input_kinds:
        are_times = (
            x for x in counters if x == roles.time or ordering.is_series(table, x, roles.labels)
        )
        counters = list(are_times) if finds_series else []
    input_kinds |= dict.fromkeys(counters, "number")
    # A table of only numbers may hold pixels or stand for an array, so its constant columns stay.
    constants = [column for column, x in verdicts.items() if x == kinds.CONSTANT_NUMBER]
    if constants and all(x == "number" and kinds.is_full(table, i) for i, x in input_kinds.items()):
        input_kinds |= dict.fromkeys(constants, "number")
    if not input_kinds:
        raise UserError(
            f"{table.file} has no column to learn from beside the labels. Check its separators, "
            "or name some in dataset.category_columns."
        )

    def describe(column: int) -> Column:
        found = Column(table.name(column), input_kinds[column], column)
        if found.kind == "date":
            shown = table.columns[column].day_first()
            return replace(found, day_first=shown if day_first is None else day_first)
        return replace(found, na_is_value=found.kind == "category" and column in roles.na_values)

    left_out = {column: x for column, x in verdicts.items() if column not in input_kinds}
    return list(map(describe, sorted(input_kinds))), left_out


def unread_columns(trained: Encoding, table: Table, roles: Roles) -> dict[int, Verdict]:
    """Returns the columns that trained weights do not read.

    A setting that gives a column another role than it had in training is refused.
    """
    read = dict(zip(locate_columns(table, trained), trained.columns, strict=True))
    for index, column in read.items():
        if (role := roles.by_column.get(index, column.kind)) != column.kind:
            key = next(key for key, key_role in ROLES.items() if key_role == role)
            raise UserError(
                f"dataset.{key} names the column {table.name(index)}, which the weights read as a "
                f"{column.kind}. Change it, or train a new model."
            )
    others = {*range(table.width)} - {*read, *roles.labels, roles.split}
    return dict.fromkeys(sorted(others), Verdict("ignored", "the weights do not read it"))


def locate_columns(table: Table, encoding: Encoding) -> list[int]:
    """Returns the index in this table of each column that a model reads."""
    try:
        return match_columns(encoding, table.names, table.width)
    except ValueError as error:
        raise UserError(f"{table.file} does not fit the training data. {error}") from None


def id_columns(table: Table, encoding: Encoding, asked: ColumnSetting) -> list[int]:
    """Returns the id columns of a table to predict: those of training, and those named as ids."""
    if table.names:
        found = {table.named([name]) for name in encoding.id_columns}
        found |= {x for x in range(table.width) if kinds.is_named_as_id(table, x)}
        # A training file's columns may stand elsewhere here, so only their names count.
        found |= {table.named([x]) for x in as_list(asked) if isinstance(x, str)}
    else:
        positions = [int(name) for name in encoding.id_columns if not encoding.has_header]
        found = {*shift_positions(encoding, positions, table.width)}
    return sorted({x for x in found if x is not None} - {*locate_columns(table, encoding)})


def with_categories(encoding: Encoding, tables: Sequence[tuple[Table, Sequence[int]]]) -> Encoding:
    """Returns the encoding with every category that occurs in these tables.

    Each table comes with the indices of its input columns.
    """

    def with_all_categories(index: int, column: Column) -> Column:
        if column.kind != "category":
            return column
        found: set[str | None] = set()
        for table, indices in tables:
            table.require_single_lines(indices[index])
            found.update(table.columns[indices[index]].categories(na_is_value=column.na_is_value))
        return replace(column, categories=tuple(sorted(filter(None, found))))

    return replace(
        encoding,
        columns=tuple(map(with_all_categories, range(len(encoding.columns)), encoding.columns)),
    )


def read_values(
    table: Table, indices: Sequence[int], encoding: Encoding, fix: str = ""
) -> np.ndarray:
    """Returns the values [rows, columns] of the columns at `indices`.

    `fix` is further advice for the error about a cell that is refused.
    """
    has_dates = any(column.kind == "date" for column in encoding.columns)
    values = np.empty(
        (len(table), len(indices)), np.float64 if has_dates else np.float32, order="F"
    )
    for index, column in enumerate(encoding.columns):
        values[:, index] = table.values(indices[index], column, fix)
    return np.ascontiguousarray(values)


def example_shape(names: Sequence[str], count: int, is_8_bit: bool) -> tuple[int, ...]:
    """Guesses whether a row of `count` numbers is a square image or flat, and returns the shape."""
    named_as_pixels = all(_PIXEL_NAME.fullmatch(loose_name(name)) for name in names)
    if named_as_pixels and (is_8_bit or "pix" in "".join(names).lower()):
        for channels in 1, 3:
            side = math.isqrt(count // channels)
            if side >= _SMALLEST_SIDE and side * side * channels == count:
                return side, side, channels
    return (count,)
