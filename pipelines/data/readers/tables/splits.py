"""Which files and rows make each split of a table, and their examples."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from ropeway.errors import UserError
from ropeway.pipelines.data.fields.classes import Classes
from ropeway.pipelines.data.fields.table import RowNames, Table
from ropeway.pipelines.data.readers.files import finding
from ropeway.pipelines.data.readers.tables import labels, ordering
from ropeway.pipelines.data.readers.tables.formats import SUFFIXES, Dialect
from ropeway.pipelines.data.readers.tables.roles import Roles, split_names
from ropeway.pipelines.data.readers.tables.values import Values
from ropeway.pipelines.data.source import Examples

Rows = dict[str, tuple[str, np.ndarray]]  # by split: the key of its table, and a mask of its rows


def open_tables(path: Path, dialect: Dialect, names: Sequence[str]) -> dict[str, Table]:
    """Reads the file of each split. `names` are those of the columns, if they are known."""
    tables = {}
    for split, file in _find_files(path).items():
        tables[split] = dialect.open(file, names)
        names = tables["train"].names
    return tables


def _find_files(path: Path) -> dict[str, Path]:
    if finding.require(path).is_file():
        return {"train": path}
    formats = {suffix.removeprefix(".") for suffix in SUFFIXES}
    paths = map(Path, finding.files_under(path, depth=0))
    tables = [file for file in paths if formats & {*finding.words(file.name)}]
    found: dict[str, Path] = {}
    for file in tables:
        if (split := finding.split_of(file.name)) and found.setdefault(split, file) != file:
            raise UserError(
                f"Both {found[split]} and {file.name} look like the {split} data. Give one file, "
                "or keep one."
            )
    if "train" not in found and len(tables) != 1:
        raise UserError(f"dataset.path={path} has no train.csv. Give the file itself.")
    if len(tables) == 1:
        return {"train": tables[0]}
    return {split: found[split] for split in ("train", "val", "test") if split in found}


def drop_unlabelled(
    tables: Mapping[str, Table], roles: Roles, notes: list[str]
) -> dict[str, Table]:
    """Drops the rows that have no labels, and appends what was dropped to `notes`."""
    train, labelled = tables["train"], {}
    for split, table in tables.items():
        label_columns = [table.counterpart(train, column) for column in roles.labels]
        lacks_labels = all(column is None for column in label_columns)
        # Without headers, only the width shows that it is the labels that are missing.
        is_certain = (table.names and train.names) or table.width == train.width - len(roles.labels)
        if split == "test" and lacks_labels and is_certain:
            has_labels = np.zeros(len(table), bool)
        else:
            found = [table.require_counterpart(train, column) for column in roles.labels]
            has_labels = labels.labelled_rows(
                table, found, na_is_value=roles.labels[0] in roles.na_values
            )
        if has_labels.any():
            labelled[split] = table.where(has_labels)
            count = len(table) - len(labelled[split])
            notes += finding.left_out({f"rows of {table.file.name} with no label": count})
        elif split == "test":
            notes.append(f"{table.file.name} has no labels, so it is left for pipeline=predict.")
        else:
            raise UserError(f"No row of {table.file} has a label. Check dataset.label_column.")
    return labelled


def rows_by_split(tables: Mapping[str, Table], roles: Roles) -> Rows:
    """Returns each split's rows: those of its own file, or those that a column names."""
    rows = {split: (split, np.ones(len(table), bool)) for split, table in tables.items()}
    if roles.split is None:
        return rows
    train = tables["train"]
    names, column = split_names(train, roles.split), train.name(roles.split)
    for split in "train", "val", "test":
        if (chosen := names == split).any():
            if split != "train" and split in tables:
                raise UserError(
                    f"Both {tables[split].file} and column {column} of {train.file.name} give "
                    f"{split} rows. Keep one."
                )
            rows[split] = "train", chosen
        elif split == "train":
            raise UserError(f"Column {column} of {train.file} has no train row. Add some.")
    return rows


def examples_by_split(
    tables: Mapping[str, Table],
    rows: Rows,
    values: Values,
    roles: Roles,
    classes: Classes | None,
    *,
    is_inferred: bool,
) -> dict[str, Examples]:
    """Returns the examples of each split. `is_inferred` is about any groups or times."""
    train, schema = tables["train"], values.schema
    # An order that was inferred decides only how the training file is cut.
    ordered = {"train": train} if is_inferred else tables
    groups, times = {}, {}
    if roles.group is not None:
        groups = ordering.groups(ordered, roles.group, is_inferred=is_inferred)
    if roles.time is not None:
        times = ordering.times(ordered, roles.time, is_inferred=is_inferred)
    splits = {}
    for key, table in tables.items():
        weights = None
        if roles.weight is not None:
            weights = _weights(table, table.require_counterpart(train, roles.weight))
        columns = [table.require_counterpart(train, column) for column in roles.labels]
        if classes:
            y = labels.indices(table, columns[0], classes)
        else:
            y = labels.amounts(table, columns)
        for split in (split for split in rows if rows[split][0] == key):
            chosen = rows[split][1] & values.is_read[key]
            inputs = values.of(key, chosen)
            splits[split] = Examples(
                inputs,
                y[chosen],
                RowNames(table.file, table.lines[chosen]),
                groups=groups[key][chosen] if key in groups else None,
                times=times[key][chosen] if key in times else None,
                weights=None if weights is None else weights[chosen],
                original=partial(schema.cells, inputs) if schema.columns or schema.text else None,
            )
    if not is_inferred:
        _refuse_overlaps(splits)
    return splits


def _weights(table: Table, column: int) -> np.ndarray:
    weights = table.numbers(column)
    for row in np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))[:1].tolist():
        raise table.cell_error(row, column, ", which is no weight. Use a number of 0 or more.")
    return weights


def _refuse_overlaps(splits: Mapping[str, Examples]) -> None:
    """Refuses splits given by the user that have a group in common, or are out of time order."""
    pairs = [("train", "val"), ("train", "test"), ("val", "test")]
    for one, other in (pair for pair in pairs if splits.keys() >= {*pair}):
        early, late = splits[one], splits[other]
        if early.groups is not None and late.groups is not None:
            wrong = np.isin(late.groups, early.groups)
            cause, key = f"is of a group that the {one} split has too", "group_column"
        elif early.times is not None and late.times is not None:
            wrong = late.times < early.times.max()
            cause, key = f"is earlier than the end of the {one} split", "time_column"
        else:
            return
        if wrong.any():
            raise UserError(
                f"In the {other} split, {late.name(int(wrong.argmax()))} {cause}. "
                f"Move it, or unset dataset.{key}."
            )
