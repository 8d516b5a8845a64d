"""What a served model tells MLflow that it takes and gives, and an example of a table's row."""

import datetime
from typing import Any, NamedTuple

from ropeway.pipelines.data.tables.encoding import Column, Encoding
from ropeway.pipelines.training.state import Arrays
from ropeway.pipelines.weights.weights_file import Header

Schema = list[dict[str, Any]]


class Flavor(NamedTuple):
    """What differs between a model that predicts and one that writes text."""

    modules: tuple[str, ...]  # that are copied into it, with its loader last
    facts: dict[str, Any]  # for that loader
    metadata: dict[str, Any]  # for MLflow to show
    schemas: dict[str, Schema]  # of its inputs, its outputs and any parameters
    packages: tuple[str, ...] = ()  # that it needs, beyond those of every model


def input_schema(header: Header) -> Schema:
    """Returns a schema that lets through all that the loader reads, which does the checking."""
    if table := header.table:
        # A stricter type would refuse a gap among integers, or a code that is sent as a number.
        takes_positions = table.takes_arrays or not table.has_header
        # MLflow drops columns that are not listed, so one too many shows an array that is too wide.
        # Positions come first, as MLflow takes the name 0 for no name, and uses the place instead.
        positions = range(table.width + 1) if takes_positions else ()
        named = [x.name for x in table.columns] if table.has_header else [*map(str, positions)]
        # pandas reads a workbook's heading 2021 as a number.
        numbered = {int(name) for name in named if takes_positions and name.isdecimal()}
        names = [*positions, *named, *sorted(numbered - {*positions})]
        return [{"type": "any", "name": name, "required": not takes_positions} for name in names]
    # The only type that MLflow lets through for arrays and for files alike.
    anything = {"type": "tensor", "tensor-spec": {"dtype": "object", "shape": [-1]}}
    fields = header.preprocessing
    return (
        [anything | {"name": name} for name in fields] if isinstance(fields, dict) else [anything]
    )


def output_schema(shapes: Arrays, columns: dict[str, list[str]]) -> Schema:
    """Returns the schema of a table with these columns, or else of a dict of arrays."""
    if columns:
        types = {name: "double" if x.dtype.kind == "f" else "long" for name, x in shapes.items()}
        return [
            {"type": types[name], "name": column, "required": True}
            for name, names in columns.items()
            for column in names
        ]
    specs = {k: {"dtype": x.dtype.name, "shape": [-1, *x.shape[1:]]} for k, x in shapes.items()}
    return [{"name": name, "type": "tensor", "tensor-spec": spec} for name, spec in specs.items()]


def input_example(table: Encoding) -> dict[str, Any]:
    """Returns a row of each column's usual value, so that nobody's own row is published."""
    return {
        "columns": [column.name for column in table.columns],
        "data": [list(map(_usual_cell, table.columns))],
    }


def _usual_cell(column: Column) -> object:
    value = column.fill or 0
    if column.kind == "category":
        return next(iter(column.categories), None)
    if column.kind == "date":
        return (datetime.date(1970, 1, 1) + datetime.timedelta(value)).isoformat()
    return bool(value) if column.kind == "boolean" else float(f"{value:.7g}")
