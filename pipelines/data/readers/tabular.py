"""`dataset=csv`: pixel tables as Kaggle ships them, and tables of numeric features."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
from annotated_types import MinLen

from ropeway.conf.schema import OneOrMore
from ropeway.errors import UserError
from ropeway.pipelines.data.readers import files, guesses
from ropeway.pipelines.data.readers.label_columns import LabelColumns
from ropeway.pipelines.data.readers.numbers import Decimal, read_numbers
from ropeway.pipelines.data.readers.table import Table, fold, is_number
from ropeway.pipelines.data.source import Examples, Source
from ropeway.ranges import Count, LabelKind


@dataclass(frozen=True)
class Dialect:
    """The user's settings for reading a CSV file. What is None is guessed from the file."""

    header: bool | None = None
    decimal: Decimal | None = None
    encoding: str | None = None

    def open(self, file: Path) -> Table:
        table = Table(file, self.encoding)
        if guesses.has_header(table) if self.header is None else self.header:
            table.take_header()
        if not table.head:
            raise UserError(f"{file} has a header and no rows. Check the file.")
        return table


def load(
    path: Path,
    label_column: Annotated[Annotated[tuple[int | str, ...], MinLen(1)] | None, OneOrMore],
    ignore_columns: Annotated[tuple[int | str, ...], OneOrMore],
    shape: tuple[Count, ...] | None,
    header: bool | None,
    decimal: Decimal | None,
    encoding: str | None,
    label_kind: LabelKind = "auto",
) -> Source:
    """Reads one CSV file, or a folder with train, val and test in its files' names."""
    dialect = Dialect(header, decimal, encoding)
    tables = {split: dialect.open(file) for split, file in _files(path).items()}
    train = tables["train"]
    notes = [note for table in tables.values() for note in table.notes]
    labels, inputs = _choose_columns(train, label_column, ignore_columns, notes)
    names = tuple(train.names[i] for i in inputs) if train.names else ()

    values, label_columns = {}, {}
    for split, table in tables.items():
        by_name = table is not train and bool(names and table.names)
        own = labels if table.width == train.width else []
        if by_name:
            own = [i for x in labels if (i := table.named([train.names[x]])) is not None]
        if not own and split == "test" and (by_name or table.width == train.width - len(labels)):
            notes.append(f"{table.file.name} has no labels, so it is left for pipeline=predict.")
            continue
        if len(own) < len(labels):
            raise UserError(
                f"{table.file} lacks columns that {train.file.name} has. Save them alike."
            )
        values[split] = read_numbers(
            table, columns_by_name(table, names) if by_name else inputs, decimal
        )
        label_columns[split] = LabelColumns(table, own, decimal)

    is_8_bit = all(((x == x.round()) & (x >= 0) & (x <= 255)).all() for x in values.values())
    shape = (
        _checked_shape(shape, len(inputs))
        if shape
        else guesses.example_shape(len(inputs), names, is_8_bit)
    )
    is_8_bit &= len(shape) > 1
    classes = label_columns["train"].classes(label_kind, path)
    if any(map(is_number, names)):
        notes.append(f"The first row of {train.file.name} is taken as a header.")
    if shape[2:] == (3,):
        notes.append("Colours are read pixel by pixel (RGBRGB). For planes, use dataset=npz.")

    def examples(split: str) -> Examples:
        x = values[split].reshape(-1, *shape).astype(np.uint8 if is_8_bit else "f4", copy=False)
        own = label_columns[split]
        return Examples(x, own.indices(classes) if classes else own.numbers(), own.row_names)

    parts = {split: examples(split) for split in values}
    return Source(
        parts["train"],
        classes.names if classes else (),
        parts.get("val"),
        parts.get("test"),
        max_value=255 if is_8_bit else 1,
        origin=str(path),
        columns=names,
        notes=(*notes, *(classes.notes if classes else ())),
        label_names=() if classes else label_columns["train"].names,
    )


def _choose_columns(
    train: Table,
    label_column: Sequence[int | str] | int | str | None,
    ignore: Sequence[int | str],
    notes: list[str],
) -> tuple[list[int], list[int]]:
    """The labels' and the inputs'. What is a guess is added to the notes."""
    ignored = {train.column(column, "dataset.ignore_columns") for column in ignore}
    if label_column is not None:
        asked = [label_column] if isinstance(label_column, int | str) else label_column
        labels = [train.column(column, "dataset.label_column") for column in asked]
        if len(set(labels)) < len(labels):
            raise UserError("dataset.label_column names a column twice. Name each once.")
    else:
        labels = [guesses.label_column(train, ignored)]
        name = train.names[labels[0]] if train.names else str(labels[0])
        if fold(name) not in guesses.LABEL_NAMES:
            notes.append(
                f"The labels are taken from column {name}; dataset.label_column changes that."
            )
    numbering = guesses.row_number_columns(train) - {*labels}
    for index in sorted(numbering - ignored):
        notes.append(f"Column {train.names[index] or index} numbers the rows, so it is left out.")
    inputs = [i for i in range(train.width) if i not in {*labels, *ignored, *numbering}]
    if not inputs:
        raise UserError(f"{train.file} has no column beside the labels. Check its separators.")
    return labels, inputs


def columns_by_name(table: Table, names: Sequence[str]) -> list[int]:
    """Returns the index of each named column, and refuses a table that lacks one.

    An exact name comes first, then one that differs only in letter case and separators.
    """
    exact = {name: index for index, name in enumerate(table.names)}
    loose = {fold(name): index for name, index in exact.items()}
    columns = [exact.get(name, loose.get(fold(name), -1)) for name in names]
    if -1 in columns:
        raise UserError(
            f"{table.file} lacks the column {names[columns.index(-1)]}, "
            "which the training data has. Add it."
        )
    if len(set(columns)) < len(columns):
        raise UserError(f"{table.file} has two columns of one name. Rename one.")
    return columns


def _files(path: Path) -> dict[str, Path]:
    if files.require(path).is_file():
        return {"train": path}
    tables = [
        Path(x)
        for x in files.files_under(path, depth=0)
        if {"csv", "tsv"} & {*files.words(Path(x).name)}
    ]
    found: dict[str, Path] = {}
    for file in tables:
        if (split := files.split_of(file.name)) and found.setdefault(split, file) != file:
            raise UserError(
                f"Both {found[split]} and {file.name} look like the {split} data. Give one file, "
                "or keep one."
            )
    if "train" not in found and len(tables) != 1:
        raise UserError(f"dataset.path={path} has no train.csv. Give the file itself.")
    if len(tables) == 1:
        return {"train": tables[0]}
    return {split: found[split] for split in ("train", "val", "test") if split in found}


def _checked_shape(shape: tuple[int, ...], count: int) -> tuple[int, ...]:
    if math.prod(shape) != count:
        raise UserError(
            f"dataset.shape={list(shape)} does not hold the table's {count} inputs. Correct it."
        )
    return (*shape, 1) if len(shape) == 2 else shape
