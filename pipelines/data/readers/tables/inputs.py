"""Choosing the columns that a model reads, and those that identify its rows."""

from collections.abc import Collection, Sequence

from ropeway.errors import UserError
from ropeway.pipelines.data.fields.cells import Cells
from ropeway.pipelines.data.fields.classes import FEW_VALUES
from ropeway.pipelines.data.fields.field import Field
from ropeway.pipelines.data.fields.layout import Layout
from ropeway.pipelines.data.fields.pictures import SUFFIXES
from ropeway.pipelines.data.fields.table import Table
from ropeway.pipelines.data.readers.tables import kinds, ordering
from ropeway.pipelines.data.readers.tables.kinds import Verdict
from ropeway.pipelines.data.readers.tables.roles import (
    ROLES,
    ColumnSetting,
    Roles,
    as_list,
    is_input,
)

_IMAGE_FILE = rf"(?i:.*\.(?:{'|'.join(suffix[1:] for suffix in SUFFIXES)}))"


def choose_inputs(
    table: Table,
    roles: Roles,
    *,
    finds_counters: bool,
    finds_series: bool,
    is_simple: bool,
    optional_kinds: Collection[str] = (),
) -> tuple[dict[int, str], dict[int, Verdict]]:
    """Returns the kind of each input column, and why each other that is no label is left out.

    Free text, and images beside other inputs, are read only if they are set or in `optional_kinds`.
    """
    verdicts = {}
    for column in range(table.width):
        if is_input(role := roles.by_column.get(column)):
            verdicts[column] = Verdict(role)
        elif role in ("id", "ignored", "weight"):
            verdicts[column] = Verdict(role, "as set")
        elif role is None and column == roles.group:
            verdicts[column] = Verdict("id", "it names the groups")
        elif role is None:
            verdicts[column] = kinds.infer_kind(
                table, column, na_is_value=column in roles.na_values, is_simple=is_simple
            )
    input_kinds = {column: x.kind for column, x in verdicts.items() if is_input(x.kind)}
    free = (x for x in verdicts if x not in roles.by_column and not is_simple)
    images = [
        x for x in free if _names_images(table.columns[x], is_alone=input_kinds.keys() <= {x})
    ]
    input_kinds = {column: kind for column, kind in input_kinds.items() if column not in images}
    for column in verdicts.keys() - {*images, *roles.by_column} if "text" in optional_kinds else ():
        if kinds.may_be_text(table.columns[column], verdicts[column]):
            input_kinds[column] = "text"
    if "image" in optional_kinds or (len(images) == 1 and not input_kinds):
        input_kinds |= dict.fromkeys(images, "image")
    verdicts |= dict.fromkeys(images, Verdict("id", "dataset.image_columns would read its files"))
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
    texts = [column for column, x in verdicts.items() if x.kind == "free text"]
    if texts and not input_kinds:
        raise UserError(
            f"{table.file} has only text to learn from ({table.heading(texts[0])}), which this "
            "model leaves out. Use model=bert, or name the column in dataset.text_columns."
        )
    if not input_kinds:
        raise UserError(
            f"{table.file} has no column to learn from beside the labels. Check its separators, "
            "or name some in dataset.text_columns, category_columns or image_columns."
        )
    left_out = {column: x for column, x in verdicts.items() if column not in input_kinds}
    return dict(sorted(input_kinds.items())), left_out


def _names_images(cells: Cells, *, is_alone: bool) -> bool:
    """Returns whether cells are image files. Beside other inputs, a few files are categories."""
    first = Cells(cells.values[:FEW_VALUES])
    if (
        cells.plain_numbers is not None
        or not first.counts @ first.match(_IMAGE_FILE) > len(first) / 2
    ):
        return False
    return is_alone or len(cells.counts) > FEW_VALUES


def unread_columns(read: dict[int, Field], table: Table, roles: Roles) -> dict[int, Verdict]:
    """Returns the columns that trained weights do not read, given the fields of those they do.

    A setting that gives a column another role than it had in training is refused.
    """
    for index, field in read.items():
        if (role := roles.by_column.get(index, field.kind)) != field.kind:
            key = next((key for key, x in ROLES.items() if x == role), f"{role}_columns")
            raise UserError(
                f"dataset.{key} names the column {table.name(index)}, which the weights read as a "
                f"{field.kind}. Change it, or train a new model."
            )
    others = {*range(table.width)} - {*read, *roles.labels, roles.split}
    return dict.fromkeys(sorted(others), Verdict("ignored", "the weights do not read it"))


def text_columns(table: Table, asked: Sequence[str] | None, usual: Sequence[str]) -> list[str]:
    """Returns the columns of a table for a model of text that was trained on no table."""
    if asked:
        return list(asked)
    if all(table.named([name]) is not None for name in usual):
        return list(usual)
    found = [
        column
        for column, cells in enumerate(table.columns)
        if table.width == 1
        or kinds.may_be_text(cells, kinds.infer_kind(table, column, na_is_value=False))
    ]
    if len(found) != len(usual):
        raise UserError(
            f"It is not clear which column of {table.file} has the text. Name it {usual[0]}, or "
            "for pipeline=embed set pipeline.columns."
        )
    return list(map(table.name, found))


def id_columns(table: Table, layout: Layout, asked: ColumnSetting) -> list[int]:
    """Returns the id columns of a table to predict: those of training, and those named as ids."""
    if table.names:
        found = {table.named([name]) for name in layout.id_columns}
        found |= {x for x in range(table.width) if kinds.is_named_as_id(table, x)}
        # A training file's columns may stand elsewhere here, so only their names count.
        found |= {table.named([x]) for x in as_list(asked) if isinstance(x, str)}
    else:
        positions = [int(name) for name in layout.id_columns if not layout.has_header]
        found = {*layout.shifted(positions, table.width)}
    inputs = layout.locate(table.names, table.width, table.file)
    return sorted({x for x in found if x is not None} - {*inputs})
