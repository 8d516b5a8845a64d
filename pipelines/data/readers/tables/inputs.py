"""Choosing the columns that a model reads, and those that identify its rows."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ropeway.errors import UserError
from ropeway.pipelines.data.fields.cells import Cells
from ropeway.pipelines.data.fields.classes import FEW_VALUES
from ropeway.pipelines.data.fields.field import Field, kind_named
from ropeway.pipelines.data.fields.layout import Layout
from ropeway.pipelines.data.fields.pictures import SUFFIXES
from ropeway.pipelines.data.fields.table import Table
from ropeway.pipelines.data.fields.text import Text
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
_ONE_HOT_LIMIT = 32


@dataclass(frozen=True)
class Choice:
    """The columns that a model reads, and why each other that is no label is left out."""

    kinds: dict[int, str]
    fields: dict[int, Field]  # a new model's images have none until their files are found
    left_out: dict[int, Verdict]

    @property
    def order(self) -> tuple[int, ...]:
        """The columns in the order of the model's inputs, in which images come last."""
        return *self.fields, *(column for column in self.kinds if column not in self.fields)

    def layout(self, table: Table, roles: Roles, missing_values: tuple[str, ...]) -> Layout:
        """Returns where the columns stand, by which they are found in other tables."""
        return Layout(
            names=tuple(map(table.name, self.order)),
            positions=self.order,
            has_header=bool(table.names),
            width=table.width,
            label_positions=tuple(roles.labels),
            id_columns=tuple(table.name(i) for i, x in self.left_out.items() if x.kind == "id"),
            missing_values=missing_values,
            has_decimal_commas=table.has_decimal_commas,
        )


def choose(
    table: Table,
    roles: Roles,
    *,
    finds_counters: bool,
    finds_series: bool,
    is_simple: bool,
    optional_kinds: Collection[str],
    one_hot_limit: int | None,
) -> Choice:
    """Chooses the inputs of a new model.

    Free text, and images beside other inputs, are read only if they are set or in `optional_kinds`.
    """
    verdicts = _verdicts(table, roles, is_simple)
    input_kinds = {column: x.kind for column, x in verdicts.items() if is_input(x.kind)}
    free = (x for x in verdicts if x not in roles.by_column and not is_simple)
    images = [
        x for x in free if _names_images(table.columns[x], is_alone=input_kinds.keys() <= {x})
    ]
    input_kinds = {column: kind for column, kind in input_kinds.items() if column not in images}
    if "text" in optional_kinds:
        for column in verdicts.keys() - {*images, *roles.by_column}:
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
    input_kinds = dict(sorted(input_kinds.items()))
    limit = _ONE_HOT_LIMIT if one_hot_limit is None else one_hot_limit
    return Choice(input_kinds, _proposed(table, input_kinds, roles, limit), left_out)


def _verdicts(table: Table, roles: Roles, is_simple: bool) -> dict[int, Verdict]:
    """Returns what each column is by itself, but for those of the labels and the splits."""
    verdicts = {}
    for column in range(table.width):
        if (role := roles.by_column.get(column)) and is_input(role):
            verdicts[column] = Verdict(role)
        elif role in ("id", "ignored", "weight"):
            verdicts[column] = Verdict(role, "as set")
        elif role is None and column == roles.group:
            verdicts[column] = Verdict("id", "it names the groups")
        elif role is None:
            verdicts[column] = kinds.infer_kind(
                table, column, na_is_value=column in roles.na_values, is_simple=is_simple
            )
    return verdicts


def _proposed(
    table: Table, input_kinds: dict[int, str], roles: Roles, one_hot_limit: int
) -> dict[int, Field]:
    """Returns the field of each plain column, and then the one that all texts share."""
    plain = {
        column: kind_named(kind).propose(
            table, column, na_is_value=column in roles.na_values, one_hot_limit=one_hot_limit
        )
        for column, kind in input_kinds.items()
        if kind not in ("text", "image")
    }
    texts = [column for column, kind in input_kinds.items() if kind == "text"]
    return plain | dict.fromkeys(texts, Text(columns=tuple(map(table.name, texts))))


def _names_images(cells: Cells, *, is_alone: bool) -> bool:
    """Returns whether cells are image files. Beside other inputs, a few files are categories."""
    if cells.plain_numbers is not None:
        return False
    first = Cells(cells.values[:FEW_VALUES])
    are_files = first.counts @ first.match(_IMAGE_FILE) > len(first) / 2
    return bool(are_files and (is_alone or len(cells.counts) > FEW_VALUES))


def as_trained(table: Table, roles: Roles, read: dict[int, Field]) -> Choice:
    """Returns the inputs of trained weights, given the field of each column that they read.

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
    left_out = dict.fromkeys(sorted(others), Verdict("ignored", "the weights do not read it"))
    return Choice({index: field.kind for index, field in read.items()}, read, left_out)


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
