"""`dataset=csv`: pixel tables as Kaggle ships them, and tables of numeric features."""

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np

from ropeway.conf.ranges import Count
from ropeway.conf.schema import OneOrMore
from ropeway.errors import UserError
from ropeway.pipelines.data.readers import files
from ropeway.pipelines.data.readers.labels import Classes, clean
from ropeway.pipelines.data.readers.numbers import Decimal, read_numbers
from ropeway.pipelines.data.readers.table import Table, fold, is_number
from ropeway.pipelines.data.source import Examples, Source

LABEL_NAMES = ("label", "labels", "class", "target", "category", "y")
_ROW_NUMBER_NAMES = ("", "id", "imageid", "index", "unnamed:0")
_PIXEL_NAME = re.compile(r"(pixel|pix|px|p)?\d+(x?\d+)?")
_SMALLEST_SIDE = 8
_FEW_CLASSES = 100


@dataclass(frozen=True)
class Dialect:
    """What the user says of the files. None is left to be worked out."""

    header: bool | None = None
    decimal: Decimal | None = None
    encoding: str | None = None

    def open(self, file: Path) -> Table:
        table = Table(file, self.encoding)
        if _has_header(table) if self.header is None else self.header:
            table.take_header()
        if not table.head:
            raise UserError(f"{file} has a header and no rows. Check the file.")
        return table


def load(
    path: Path,
    label_column: int | str | None,
    ignore_columns: Annotated[tuple[int | str, ...], OneOrMore],
    shape: tuple[Count, ...] | None,
    header: bool | None,
    decimal: Decimal | None,
    encoding: str | None,
) -> Source:
    """One file, or a folder with train, val and test in its files' names."""
    dialect = Dialect(header, decimal, encoding)
    tables = {split: dialect.open(file) for split, file in _files(path).items()}
    train = tables["train"]
    notes = [note for table in tables.values() for note in table.notes]
    ignored = {train.column(column, "dataset.ignore_columns") for column in ignore_columns}
    label = (
        _label_column(train, ignored)
        if label_column is None
        else train.column(label_column, "dataset.label_column")
    )
    if label_column is None and (not train.names or fold(train.names[label]) not in LABEL_NAMES):
        notes.append(
            f"The labels are taken from column {train.names[label] if train.names else label}; "
            "dataset.label_column changes that."
        )
    numbering = {i for i, name in enumerate(train.names) if fold(name) in _ROW_NUMBER_NAMES} - {
        label
    }
    notes += [
        f"Column {train.names[i] or i} numbers the rows, so it is left out."
        for i in sorted(numbering - ignored)
    ]
    inputs = [i for i in range(train.width) if i not in {label, *ignored, *numbering}]
    if not inputs:
        raise UserError(f"{train.file} has no column beside the labels. Check its separators.")
    names = tuple(train.names[i] for i in inputs) if train.names else ()

    values, texts, lines = {}, {}, {}
    for split, table in tables.items():
        by_name = table is not train and bool(names and table.names)
        own_label = (
            table.named([train.names[label]])
            if by_name
            else label
            if table.width == train.width
            else None
        )
        if own_label is None and split == "test" and (by_name or table.width == train.width - 1):
            notes.append(f"{table.file.name} has no labels, so it is left for pipeline=predict.")
            continue
        if own_label is None:
            raise UserError(
                f"{table.file} lacks columns that {train.file.name} has. Save them alike."
            )
        values[split] = read_numbers(
            table, columns_by_name(table, names) if by_name else inputs, decimal
        )
        lines[split], texts[split] = _labels(table, own_label)

    is_8_bit = all(((x == x.round()) & (x >= 0) & (x <= 255)).all() for x in values.values())
    shape = (
        _checked_shape(shape, len(inputs))
        if shape
        else _guessed_shape(len(inputs), names, is_8_bit)
    )
    is_8_bit &= len(shape) > 1
    classes = Classes(texts["train"], path)

    def examples(split: str) -> Examples:
        rows = [f"row {line} of {tables[split].file.name}" for line in lines[split]]
        x = (
            values[split]
            .astype(np.uint8 if is_8_bit else np.float32, copy=False)
            .reshape(-1, *shape)
        )
        return Examples(x, classes.numbers(texts[split], lambda row: f"R{rows[row][1:]}"), rows)

    parts = {split: examples(split) for split in values}
    return Source(
        parts["train"],
        classes.names,
        parts.get("val"),
        parts.get("test"),
        max_value=255 if is_8_bit else 1,
        origin=str(path),
        columns=names,
        notes=tuple(notes),
    )


def columns_by_name(table: Table, names: Sequence[str]) -> list[int]:
    known = {fold(name): index for index, name in enumerate(table.names)}
    if missing := [name for name in names if fold(name) not in known]:
        raise UserError(
            f"{table.file} lacks the column {missing[0]}, which the training data has. Add it."
        )
    if len(known) < len(table.names) and len({fold(name) for name in names}) < len(names):
        raise UserError(
            f"{table.file} has two columns of one name, so they cannot be matched. Rename one."
        )
    return [known[fold(name)] for name in names]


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
    return (
        {split: found[split] for split in ("train", "val", "test") if split in found}
        if len(tables) > 1
        else {"train": tables[0]}
    )


def _has_header(table: Table) -> bool:
    """If the first row has words where the second has numbers, or counts the columns."""
    first, second = table.head[0][1], table.head[min(1, len(table.head) - 1)][1]
    numbers = [cell.strip() for cell in first if is_number(cell)]
    if len(numbers) > 3 and numbers == list(map(str, range(len(numbers)))):
        return True
    above_numbers = [
        is_number(above) for above, below in zip(first, second, strict=False) if is_number(below)
    ]
    return not any(above_numbers) or any(fold(cell) in LABEL_NAMES[:4] for cell in first)


def _label_column(table: Table, ignored: set[int]) -> int:
    if (named := table.named(LABEL_NAMES[:-1])) is not None:
        return named
    free = [
        i
        for i in range(table.width)
        if i not in ignored and not (table.names and fold(table.names[i]) in _ROW_NUMBER_NAMES)
    ]
    sample = [cells for _, cells in itertools.islice(table.rows(), len(table.head))]
    candidates = [i for i in free if not any(is_number(cells[i]) for cells in sample)]
    if not candidates and free:
        ends = {
            i: {clean(cells[i]) for _, cells in table.rows()}
            for i in {free[0], free[-1], table.named(["y"]) or free[0]}
        }
        candidates = [
            i
            for i, seen in ends.items()
            if 1 < len(seen) <= _FEW_CLASSES and all(x.lstrip("-").isdecimal() for x in seen)
        ]
    if len(candidates) != 1:
        raise UserError(
            f"It is not clear which column of {table.file} has the labels. "
            "Set dataset.label_column to its name or index."
        )
    return candidates[0]


def _labels(table: Table, column: int) -> tuple[list[int], list[str]]:
    lines, texts = [], []
    for line, cells in table.rows():
        text = clean(cells[column])
        if (
            not text
            or text.lower() in ("nan", "n/a", "#n/a")
            or re.fullmatch(r"-?\d*[.,]\d+", text)
        ):
            cause = f"is {text}, which is no class" if text else "is empty"
            raise UserError(
                f"{table.place(line, column)} {cause}. Give each row a whole number or a word."
            )
        lines.append(line)
        texts.append(text)
    return lines, texts


def _checked_shape(shape: tuple[int, ...], count: int) -> tuple[int, ...]:
    if math.prod(shape) != count:
        raise UserError(
            f"dataset.shape={list(shape)} does not hold the table's {count} inputs. Correct it."
        )
    return (*shape, 1) if len(shape) == 2 else shape


def _guessed_shape(count: int, names: Sequence[str], is_8_bit: bool) -> tuple[int, ...]:
    looks_like_pixels = all(_PIXEL_NAME.fullmatch(fold(name)) for name in names) and (
        is_8_bit or "pix" in "".join(names).lower()
    )
    for channels in (1, 3) if looks_like_pixels else ():
        side = math.isqrt(count // channels)
        if side >= _SMALLEST_SIDE and side * side * channels == count:
            return side, side, channels
    return (count,)
