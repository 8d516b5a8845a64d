"""Reading the chosen input columns of a dataset's tables."""

from collections.abc import Mapping, Sequence

import numpy as np

from ropeway.errors import UserError
from ropeway.pipelines.data.fields.column import Column
from ropeway.pipelines.data.fields.field import Field, Input, Selection
from ropeway.pipelines.data.fields.image import Image
from ropeway.pipelines.data.fields.layout import Layout
from ropeway.pipelines.data.fields.row import CODES, FEATURES, Row
from ropeway.pipelines.data.fields.schema import Schema
from ropeway.pipelines.data.fields.table import Table
from ropeway.pipelines.data.fields.text import Text
from ropeway.pipelines.data.fields.values import Indexable, View, map_fields
from ropeway.pipelines.data.readers.images import cache
from ropeway.pipelines.data.readers.images.settings import ImageSettings
from ropeway.pipelines.data.readers.tables.image_paths import paths_in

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
        self.values: dict[str, dict[str, Indexable]] = {key: {} for key in tables}  # by table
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
        decoded = cache.decode_images(distinct.tolist(), field.format, cache_name)
        self.values[key][field.name] = View(decoded.images, rows=rows)
        self.is_read[key] &= decoded.is_read[rows]
        self.unreadable |= decoded.unreadable

    def of(self, key: str, chosen: np.ndarray) -> Indexable | dict[str, Indexable]:
        """Returns the values of a table's chosen rows: a field's alone, or a dict of them."""

        def subset(values: Indexable) -> Indexable:
            if chosen.all():
                return values
            is_array = isinstance(values, np.ndarray)
            return values[chosen] if is_array else View(values, rows=np.flatnonzero(chosen))

        values = map_fields(subset, self.values[key])
        return values if len(values) > 1 else values[self.schema.inputs[0].name]


def located_in(table: Table, layout: Layout) -> list[int]:
    """Returns the index in a table of each column that the model reads."""
    return layout.locate(table.names, table.width, table.file)
