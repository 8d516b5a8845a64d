"""The input and output schemas that a served model declares to MLflow, and an example row."""

from typing import Any, NamedTuple

from ropeway.pipelines.data.fields.classes import DECISION
from ropeway.pipelines.data.fields.schema import Schema
from ropeway.pipelines.training.state import Arrays

Specs = list[dict[str, Any]]


class Flavor(NamedTuple):
    """What differs between the folders of a model that predicts and a model that writes text."""

    loader: str  # the name of its module
    facts: dict[str, Any]  # what the loader reads from model.json, beside the schema
    metadata: dict[str, Any]  # what MLflow shows
    schemas: dict[str, Specs]  # for the inputs, the outputs and any parameters
    packages: tuple[str, ...] = ()  # required beyond those that every model needs


def input_schema(schema: Schema) -> Specs:
    """Returns a schema that admits all that the loader can read. The loader does the checking."""
    if layout := schema.as_columns[0] if schema.text and not schema.is_dict else schema.layout:
        are_numbers = sum(column.is_plain for column in schema.columns) == len(layout.names)
        takes_positions = (
            are_numbers or bool(schema.text and not layout.names[1:]) or not layout.has_header
        )
        # MLflow drops unlisted columns, so one extra position lets the loader detect a row that is
        # too wide. Positions come first, as MLflow treats the name 0 as absent and uses the index.
        positions = range(max(layout.width, len(layout.names)) + 1) if takes_positions else ()
        named = layout.header or [*map(str, positions)]
        # pandas reads a workbook's heading 2021 as a number.
        numbered = {int(name) for name in named if takes_positions and name.isdecimal()}
        names = [*positions, *named, *sorted(numbered - {*positions})]
        # A stricter type would refuse a missing integer, or a category that is sent as a number.
        return [{"type": "any", "name": name, "required": not takes_positions} for name in names]
    # The only type that MLflow lets through for arrays and for files alike.
    anything = {"type": "tensor", "tensor-spec": {"dtype": "object", "shape": [-1]}}
    fields = schema.preprocessing
    return (
        [anything | {"name": name} for name in fields] if isinstance(fields, dict) else [anything]
    )


def output_schema(shapes: Arrays, columns: dict[str, list[str]], schema: Schema) -> Specs:
    """Returns the schema of a table with these columns, or else of a dict of arrays."""
    if columns:
        types = {name: "double" if x.dtype.kind == "f" else "long" for name, x in shapes.items()}
        types |= {DECISION: "string"} if schema.class_names else {}
        return [
            {"type": types[name], "name": column, "required": True}
            for name, names in columns.items()
            for column in names
        ]
    specs = {k: {"dtype": x.dtype.name, "shape": [-1, *x.shape[1:]]} for k, x in shapes.items()}
    return [{"name": name, "type": "tensor", "tensor-spec": spec} for name, spec in specs.items()]


def input_example(schema: Schema) -> dict[str, Any] | None:
    """Returns a row of each column's typical value, so that no real row is published.

    There is none for a model that reads anything but plain columns.
    """
    if not all(field.plain_columns for field in schema.inputs):
        return None
    cells = [column.decode(column.fill or 0) for column in schema.columns]
    return {"columns": [column.name for column in schema.columns], "data": [cells]}
