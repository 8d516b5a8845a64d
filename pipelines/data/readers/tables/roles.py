"""Finding the label columns, the columns that decide the splits, and those that the user named."""

import functools
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from ropeway.errors import UserError, suggest
from ropeway.pipelines.data.fields.cells import Cells
from ropeway.pipelines.data.fields.classes import clean
from ropeway.pipelines.data.fields.column import Column
from ropeway.pipelines.data.fields.field import kind_named
from ropeway.pipelines.data.fields.layout import loose_name
from ropeway.pipelines.data.fields.table import Table
from ropeway.pipelines.data.fields.values import Misfit
from ropeway.pipelines.data.readers.files.finding import SPLIT_WORDS
from ropeway.pipelines.data.readers.tables import kinds
from ropeway.pipelines.data.readers.tables.headers import LABEL_NAMES

# The settings that give columns a role other than a kind of input. A column has one role at most.
ROLES = {
    "label_column": "label",
    "split_column": "split",
    "weight_column": "weight",
    "id_column": "id",
    "ignore_columns": "ignored",
}
_WITHOUT_A_ROLE = ("group_column", "time_column", "na_is_value", "na_is_missing")
ColumnSetting = Sequence[int | str] | int | str | None
_FEW_CLASSES = 100
_SPLIT_WORD = f"(?i:{'|'.join(SPLIT_WORDS)})"


@dataclass(frozen=True)
class Roles:
    """The indices of the columns whose role is known, and so is not inferred from their cells."""

    by_column: dict[int, str]  # a value of `ROLES`, or a kind of input
    labels: list[int]
    split: int | None
    group: int | None
    time: int | None
    na_values: frozenset[int]  # the columns in which NA is a value, and not a gap
    notes: tuple[str, ...]

    @property
    def weight(self) -> int | None:
        return next((column for column, role in self.by_column.items() if role == "weight"), None)


def find_roles(
    table: Table,
    settings: Mapping[str, ColumnSetting],
    test: Table | None,
    inputs: Collection[int] = (),
) -> Roles:
    """Returns the roles that the settings give, and guesses the labels and any split column.

    `inputs` are columns that a trained model reads, which therefore have no other role.
    """
    for key in settings.keys() - {*ROLES, *_WITHOUT_A_ROLE}:
        if not (key.endswith("_columns") and is_input(key.removesuffix("_columns"))):
            guess = suggest(f"dataset.{key}", [f"dataset.{x}" for x in settings if x != key])
            raise UserError(f"dataset.{key} is not a setting of a table. {guess}")
    asked = {
        key: [_column(table, x, f"dataset.{key}") for x in as_list(value)]
        for key, value in settings.items()
    }
    by_column, notes = _stated_roles(table, asked), _index_notes(table, settings)
    group, time = (next(iter(asked[key]), None) for key in ("group_column", "time_column"))
    if group is not None and time is not None:
        raise UserError(
            "dataset.group_column and dataset.time_column each decide the splits. Unset one, "
            "or make the splits yourself and set dataset.split_column."
        )
    taken = {*by_column, *inputs, group, time}
    free = [column for column in range(table.width) if column not in taken]
    split = asked["split_column"][0] if asked["split_column"] else _split_column(table, free)
    if split is not None:
        by_column[split] = "split"
        changes = "" if asked["split_column"] else "; dataset.ignore_columns changes that"
        notes.append(f"The splits follow column {table.name(split)}{changes}.")
    if not (labels := asked["label_column"]):
        labels = [_label_column(table, [x for x in free if x != split], test)]
        by_column[labels[0]] = "label"
        if loose_name(name := table.name(labels[0])) not in ("label", "labels"):
            notes.append(
                f"The labels are taken from column {name}; dataset.label_column changes that."
            )
    settled = {*asked["na_is_value"], *asked["na_is_missing"]}
    words = [x for x in range(table.width) if by_column.get(x) in ("label", "category", None)]
    na_values = {*asked["na_is_value"], *_with_na_as_code(table, {*words} - settled, notes)}
    return Roles(by_column, labels, split, group, time, frozenset(na_values), tuple(notes))


@functools.cache
def is_input(role: str | None) -> bool:
    """Returns whether a role is a kind of field that a column can be."""
    with suppress(ImportError, AttributeError, Misfit):
        is_plain = role != "column" and issubclass(kind_named(str(role)), Column)
        return is_plain or role in ("text", "image")
    return False


def split_names(table: Table, column: int) -> np.ndarray:
    """Returns "train", "val" or "test" for each row."""
    cells = table.columns[column]
    if (others := ~cells.match(_SPLIT_WORD)).any():
        raise table.cell_error(cells.first_row(others), column, ". Use train, val or test.")
    texts, rows = cells.distinct
    return np.array([SPLIT_WORDS[text.lower()] for text in texts.to_pylist()])[rows]


def as_list(value: ColumnSetting) -> Sequence[int | str]:
    """Returns a setting that names no column, one column or several as a sequence."""
    if value is None:
        return ()
    return value if isinstance(value, Sequence) and not isinstance(value, str) else [value]


def _column(table: Table, wanted: str | int, key: str) -> int:
    """Finds a column by its index, else by its exact name, else by a loosely equal name."""
    if isinstance(wanted, int) and -table.width <= wanted < table.width:
        return wanted % table.width
    exact = [i for i, name in enumerate(table.names) if name == str(wanted)]
    loose = [i for i, x in enumerate(table.names) if loose_name(x) == loose_name(str(wanted))]
    if len(found := exact or loose) == 1:
        return found[0]
    if found:
        raise UserError(
            f"{key}={wanted} fits {len(found)} columns of {table.file}. "
            f"Give the index instead: {' or '.join(map(str, found))}."
        )
    fix = (
        suggest(str(wanted), table.names[:30])
        if table.names
        else f"It seems to have no header. Give an index below {table.width}, "
        "or set dataset.header=true."
    )
    if key == "dataset.weight_column":
        fix += f" With {key}=null, all rows count alike."
    sheets = "".join(f" {note}" for note in table.notes if "dataset.sheet" in note)
    raise UserError(f"{key}={wanted} is not a column of {table.file}. {fix}{sheets}")


def _index_notes(table: Table, settings: Mapping[str, ColumnSetting]) -> list[str]:
    """Returns a note for each number that is one column's index and another column's name."""
    return [
        f"dataset.{key}={index} is an index from 0, which is the column {table.name(index)}."
        for key, value in settings.items()
        for index in as_list(value)
        if isinstance(index, int) and index < table.width and str(index) in table.names
        if table.name(index) != str(index)
    ]


def _stated_roles(table: Table, asked: Mapping[str, list[int]]) -> dict[int, str]:
    """Returns the role that the settings give each column, and refuses a column with two."""
    keys: dict[int, str] = {}
    for key in (key for key in asked if key not in _WITHOUT_A_ROLE):
        for column in asked[key]:
            if keys.get(column) == key == "label_column":
                raise UserError("dataset.label_column names a column twice. Name each once.")
            # Ignoring a column of labels, splits or ids is harmless: it is not an input anyway.
            is_harmless = key == "ignore_columns"
            if keys.setdefault(column, key) != key and not is_harmless:
                raise UserError(
                    f"dataset.{keys[column]} and dataset.{key} both name the column "
                    f"{table.name(column)}. Keep one."
                )
    return {column: ROLES.get(key) or key.removesuffix("_columns") for column, key in keys.items()}


def _with_na_as_code(table: Table, columns: Collection[int], notes: list[str]) -> list[int]:
    """Returns the columns in which NA is a value, and appends each decision to `notes`."""
    doubtful = [x for x in sorted(columns) if kinds.has_na_among_words(table.columns[x])]
    codes = [column for column in doubtful if kinds.na_is_a_code(table.columns[column])]
    gaps = [column for column in doubtful if column not in codes]
    for found, verdict, key in (
        (codes, "a value", "na_is_missing"),
        (gaps, "missing", "na_is_value"),
    ):
        if names := ", ".join(map(table.name, found)):
            notes.append(f"NA is {verdict} in {names}; dataset.{key} changes that.")
    return codes


def _split_column(table: Table, free: Sequence[int]) -> int | None:
    found = [column for column in free if _names_splits(table.columns[column])]
    if len(found) > 1:
        raise UserError(
            f"The columns {' and '.join(map(table.name, found))} of {table.file} each name splits. "
            "Set dataset.split_column to one, and list the rest in dataset.ignore_columns."
        )
    return next(iter(found), None)


def _names_splits(cells: Cells) -> bool:
    if cells.plain_numbers is not None:
        return False
    are_words = cells.match(_SPLIT_WORD)
    splits = {SPLIT_WORDS[x.lower()] for x in cells.distinct.texts.filter(are_words).tolist()}
    # A split column may have a few other cells, which are later refused as typos.
    are_most = cells.counts @ are_words > 0.8 * len(cells)
    return bool("train" in splits and len(splits) > 1 and are_most)


def _label_column(table: Table, free: Sequence[int], test: Table | None) -> int:
    free = [column for column in free if not kinds.is_named_as_id(table, column)]
    if test and test.names and table.names:  # as on Kaggle
        lacking = [column for column in free if test.named([table.names[column]]) is None]
        if len(lacking) == 1:
            return lacking[0]
    for name in LABEL_NAMES:
        if (named := table.named([name])) in free:
            return named
    verdicts = {column: kinds.infer_kind(table, column, na_is_value=False) for column in free}
    candidates = [x for x in free if verdicts[x].kind in ("category", "boolean")]
    if not candidates and (numbers := [x for x in free if verdicts[x].kind == "number"]):
        ends = {free[0], numbers[0], numbers[-1], table.named(["y"])}
        candidates = [x for x in numbers if x in ends and _look_like_classes(table, x)]
    if len(candidates) != 1:
        raise UserError(
            f"It is not clear which column of {table.file} has the labels. "
            "Set dataset.label_column to its name or index."
        )
    return candidates[0]


def _look_like_classes(table: Table, column: int) -> bool:
    cells = table.columns[column]
    values = {*map(clean, cells.distinct.texts.filter(~cells.gaps()).to_pylist())}
    return 1 < len(values) <= _FEW_CLASSES and all(x.lstrip("-").isdecimal() for x in values)
