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
from ropeway.pipelines.data.fields.schema import Schema
from ropeway.pipelines.data.fields.table import RowNames, Table
from ropeway.pipelines.data.fields.text import Text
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
        inputs: list[Input] = [Row(columns=columns)] if columns else []
        inputs += {Text(columns=x.columns) for x in fields if isinstance(x, Text)}
        self.values: dict[str, dict[str, Any]] = {key: {} for key in tables}  # by table and field
        self.is_read = {key: np.ones(len(table), bool) for key, table in tables.items()}
        self.unreadable: dict[str, str] = {}
        start = 0
        for field in inputs:
            places = slice(start, start := start + len(field.by_column))
            for key, table in tables.items():
                selection = Selection(table, located[key][places], _BAD_CELL_ADVICE)
                self.values[key][field.name] = field.read(selection)
        for place, name in list(enumerate(layout.names))[start:]:
            if name in (FEATURES, CODES, *(x.name for x in inputs)):
                raise UserError(f"A column of images cannot be named {name}. Rename it.")
            paths = {key: paths_in(x, located[key][place], notes) for key, x in tables.items()}
            root = f"{tables['train'].file} {name}"
            inputs.append(image := images.propose(name, paths["train"], root, notes))
            for key in tables:
                self._decode(image, key, paths[key], f"{root} {key}")
        self.schema = Schema(tuple(inputs))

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
        return values if len(values) > 1 else values[self.schema.inputs[0].name]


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
    train, schema = tables["train"], found.schema
    has_cells = schema.columns or schema.text
    # An order that was inferred decides only how the training file is cut.
    ordered = {"train": train} if is_inferred else tables
    extras: dict[str, dict[str, np.ndarray]] = {key: {} for key in tables}
    for name, column, read in (
        ("groups", roles.group, ordering.groups),
        ("times", roles.time, ordering.times),
    ):
        if column is not None:
            columns = [(x, x.require_counterpart(train, column)) for x in ordered.values()]
            for key, values in zip(ordered, read(columns, is_inferred=is_inferred), strict=True):
                extras[key][name] = values
    splits = {}
    for key, table in tables.items():
        if roles.weight is not None:
            extras[key]["weights"] = _weights(table, table.require_counterpart(train, roles.weight))
        label_columns = [table.require_counterpart(train, column) for column in roles.labels]
        y = (
            labels.indices(table, label_columns[0], classes)
            if classes
            else labels.amounts(table, label_columns)
        )
        for split, chosen in ((x, mask) for x, (of, mask) in rows.items() if of == key):
            values = found.of(key, chosen := chosen & found.is_read[key])
            extra: dict[str, Any] = {name: x[chosen] for name, x in extras[key].items()}
            original = partial(schema.cells, values) if has_cells else None
            names = RowNames(table.file, table.lines[chosen])
            splits[split] = Examples(values, y[chosen], names, original=original, **extra)
    if not is_inferred:
        ordering.check_given_splits(splits)
    return splits


def _weights(table: Table, column: int) -> np.ndarray:
    weights = table.numbers(column)
    for row in np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))[:1].tolist():
        raise table.cell_error(row, column, ", which is no weight. Use a number of 0 or more.")
    return weights
