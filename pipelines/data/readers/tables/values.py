"""Reading the chosen columns of a dataset's tables, as the examples of each split."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from ropeway.errors import UserError
from ropeway.pipelines.data.fields.classes import Classes
from ropeway.pipelines.data.fields.column import Column
from ropeway.pipelines.data.fields.field import Field, Input, Selection
from ropeway.pipelines.data.fields.image import Image
from ropeway.pipelines.data.fields.layout import Layout
from ropeway.pipelines.data.fields.row import CODES, FEATURES, Row
from ropeway.pipelines.data.fields.table import RowNames, Table
from ropeway.pipelines.data.fields.values import View, map_fields
from ropeway.pipelines.data.readers import image_cache
from ropeway.pipelines.data.readers.images import ImageSettings, paths_in
from ropeway.pipelines.data.readers.tables import labels, ordering
from ropeway.pipelines.data.readers.tables.roles import (
    Roles,
)
from ropeway.pipelines.data.source import Examples

_BAD_CELL_ADVICE = ", or list the column in dataset.category_columns or dataset.ignore_columns"


class Values:
    """The input fields of some tables, and the values that they read from each table."""

    def __init__(
        self,
        tables: Mapping[str, Table],
        layout: Layout,
        fields: Sequence[Field],
        images: ImageSettings,
        notes: list[str],
    ) -> None:
        located = {key: located_in(table, layout) for key, table in tables.items()}
        columns = tuple(
            field.covering([(table, located[key][place]) for key, table in tables.items()])
            for place, field in enumerate(fields)
            if isinstance(field, Column)
        )
        self.inputs: list[Input] = [Row(columns=columns)] if columns else []
        self.values: dict[str, dict[str, Any]] = {key: {} for key in tables}  # by table and field
        self.is_read = {key: np.ones(len(table), bool) for key, table in tables.items()}
        self.unreadable: dict[str, str] = {}
        for key, table in tables.items() if columns else ():
            selection = Selection(table, located[key][: len(columns)], _BAD_CELL_ADVICE)
            self.values[key][FEATURES] = self.inputs[0].read(selection)
        for place, name in list(enumerate(layout.names))[len(columns) :]:
            if name in (FEATURES, CODES):
                raise UserError(f"A column of images cannot be named {name}. Rename it.")
            paths = {key: paths_in(x, located[key][place], notes) for key, x in tables.items()}
            root = f"{tables['train'].file} {name}"
            self.inputs.append(field := images.propose(name, paths["train"], root, notes))
            for key in tables:
                self._decode(field, key, paths[key], f"{root} {key}")

    def _decode(self, field: Image, key: str, paths: list[str], cache_name: str) -> None:
        distinct, rows = np.unique(paths, return_inverse=True)
        decoded = image_cache.decode_images(distinct.tolist(), field.format, cache_name)
        self.values[key][field.name] = View(decoded.images, rows=rows)
        self.is_read[key] &= decoded.is_read[rows]
        self.unreadable |= decoded.unreadable

    def of(self, key: str, chosen: np.ndarray) -> Any:
        """Returns the values of a table's chosen rows: a field's alone, or a dict of them."""

        def subset(values: Any) -> Any:
            if chosen.all():
                return values
            is_array = isinstance(values, np.ndarray)
            return values[chosen] if is_array else View(values, rows=np.flatnonzero(chosen))

        values = map_fields(subset, self.values[key])
        return values if len(values) > 1 else values[self.inputs[0].name]


def located_in(table: Table, layout: Layout) -> list[int]:
    """Returns the index in a table of each column that the model reads."""
    return layout.locate(table.names, table.width, table.file)


def splits_of(
    tables: Mapping[str, Table],
    rows: Mapping[str, tuple[str, np.ndarray]],
    found: Values,
    roles: Roles,
    classes: Classes | None,
    *,
    is_inferred: bool,
) -> dict[str, Any]:
    """Returns the examples of each split that the files give."""
    train, first = tables["train"], found.inputs[0]
    # An order that was inferred decides only how the training file is cut.
    ordered = {"train": train} if is_inferred else tables
    orders: dict[str, dict[str, np.ndarray]] = {key: {} for key in tables}
    for name, column, read in (
        ("groups", roles.group, ordering.groups),
        ("times", roles.time, ordering.times),
    ):
        if column is not None:
            columns = [(x, x.require_counterpart(train, column)) for x in ordered.values()]
            for key, values in zip(ordered, read(columns, is_inferred=is_inferred), strict=True):
                orders[key][name] = values
    splits = {}
    for key, table in tables.items():
        label_columns = [table.require_counterpart(train, column) for column in roles.labels]
        y = (
            labels.indices(table, label_columns[0], classes)
            if classes
            else labels.amounts(table, label_columns)
        )
        for split, chosen in ((x, mask) for x, (of, mask) in rows.items() if of == key):
            values = found.of(key, chosen := chosen & found.is_read[key])
            order: dict[str, Any] = {name: x[chosen] for name, x in orders[key].items()}
            matrix = (
                values[FEATURES] if isinstance(values, dict) and first.plain_columns else values
            )
            original = partial(_cells, first, matrix) if isinstance(first, Row) else None
            names = RowNames(table.file, table.lines[chosen])
            splits[split] = Examples(values, y[chosen], names, original=original, **order)
    if not is_inferred:
        ordering.check_given_splits(splits)
    return splits


def _cells(field: Row, values: np.ndarray, row: int) -> dict[str, object]:
    return field.decode(values[row])
