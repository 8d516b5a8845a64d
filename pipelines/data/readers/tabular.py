"""`dataset=table`: numbers, categories, dates, text and images, and Kaggle's tables of pixels."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
from annotated_types import MinLen

from ropeway.conf.schema import OneOrMore
from ropeway.errors import UserError
from ropeway.pipelines.data.fields.cells import Decimal
from ropeway.pipelines.data.fields.field import kind_named
from ropeway.pipelines.data.fields.layout import Layout
from ropeway.pipelines.data.fields.schema import Schema
from ropeway.pipelines.data.fields.table import Table
from ropeway.pipelines.data.fields.text import Text
from ropeway.pipelines.data.readers import files
from ropeway.pipelines.data.readers.decoding import Encodings
from ropeway.pipelines.data.readers.images import Channels, Fitting, ImageSettings, Sizes
from ropeway.pipelines.data.readers.tables import inputs, labels, ordering
from ropeway.pipelines.data.readers.tables.formats import SUFFIXES, Dialect
from ropeway.pipelines.data.readers.tables.pixels import reshaped
from ropeway.pipelines.data.readers.tables.roles import (
    ColumnSetting,
    Roles,
    find_roles,
    split_names,
)
from ropeway.pipelines.data.readers.tables.values import Values, located_in, splits_of
from ropeway.pipelines.data.source import Source
from ropeway.ranges import Count, LabelKind, Natural

Columns = Annotated[tuple[int | str, ...] | None, OneOrMore]
_ONE_HOT_LIMIT = 32


def load(
    path: Path,
    label_column: Annotated[Annotated[tuple[int | str, ...], MinLen(1)] | None, OneOrMore],
    ignore_columns: Columns,
    shape: tuple[Count, ...] | None,
    header: bool | None,
    decimal: Decimal | None,
    encoding: Encodings,
    label_kind: LabelKind = "auto",
    *,
    id_column: Columns = None,
    split_column: int | str | None = None,
    group_column: int | str | None = None,
    time_column: int | str | None = None,
    weight_column: int | str | None = None,
    image_size: Sizes = None,
    fit: Fitting = "auto",
    channels: Channels = None,
    na_is_value: Columns = None,
    na_is_missing: Columns = None,
    missing_values: Annotated[tuple[str, ...] | None, OneOrMore] = None,
    day_first: bool | None = None,
    sheet: str | None = None,
    one_hot_limit: Natural | None = None,
    keep_row_numbers: bool = False,
    simple_columns: bool = False,
    infer_splits: bool = True,
    trained_with: Schema | None = None,
    optional_kinds: tuple[str, ...] = (),
    **columns_by_kind: ColumnSetting,
) -> Source:
    """Reads one file, or a folder with train, val and test in its files' names.

    Each kind of column has a setting, such as `date_columns`. The plain columns' values are one
    matrix, with gaps as NaN and categories as codes.
    """
    gaps = missing_values or ()
    dialect = Dialect(header, decimal, encoding, sheet, gaps, not simple_columns, day_first)
    trained = trained_with.layout if trained_with else None
    tables = _open_tables(path, dialect, trained.header if trained else ())
    settings = {
        "label_column": label_column,
        "ignore_columns": ignore_columns,
        "id_column": id_column,
        "split_column": split_column,
        "group_column": group_column,
        "time_column": time_column,
        "weight_column": weight_column,
        "na_is_value": na_is_value,
        "na_is_missing": na_is_missing,
        **columns_by_kind,
    }
    known = located_in(tables["train"], trained) if trained else []
    roles = find_roles(tables["train"], settings, tables.get("test"), known)
    notes = [*(note for table in tables.values() for note in table.notes), *roles.notes]
    tables = _drop_unlabelled(tables, roles, notes)
    train = tables["train"]
    if trained and trained_with:
        fields = dict(zip(known, trained_with.as_columns[1], strict=True))
        kinds = {index: field.kind for index, field in fields.items()}
        left_out = inputs.unread_columns(fields, train, roles)
    else:
        kinds, left_out = inputs.choose_inputs(
            train,
            roles,
            finds_counters=not keep_row_numbers,
            finds_series=infer_splits,
            is_simple=simple_columns,
            optional_kinds=optional_kinds,
        )
        limit = _ONE_HOT_LIMIT if one_hot_limit is None else one_hot_limit
        fields = {
            i: kind_named(kind).propose(
                train, i, na_is_value=i in roles.na_values, one_hot_limit=limit
            )
            for i, kind in kinds.items()
            if kind not in ("text", "image")
        }
        texts = [index for index, kind in kinds.items() if kind == "text"]
        fields |= dict.fromkeys(texts, Text(columns=tuple(map(train.name, texts))))
    order = [*fields, *(index for index in kinds if index not in fields)]  # images come last
    layout = trained or Layout(
        tuple(map(train.name, order)),
        tuple(order),
        bool(train.names),
        train.width,
        tuple(roles.labels),
        tuple(train.name(index) for index, x in left_out.items() if x.kind == "id"),
        gaps,
        train.has_decimal_commas,
    )
    why = tuple((train.heading(index), f"{x.kind}: {x.why}") for index, x in left_out.items())
    schema = Schema(
        headings=tuple(train.names[index] for index in order) if train.names else (),
        layout=replace(layout, left_out=why),
    )
    inferred = ""
    if infer_splits and roles.group is None and roles.time is None:
        roles, inferred = ordering.with_inferred_order(train, roles, kinds, layout.id_columns)
    rows = _rows_by_split(tables, roles)
    training_rows = train.where(rows["train"][1])
    label = labels.classes_in(
        training_rows, roles.labels, label_kind, notes, is_simple=simple_columns
    )
    images = ImageSettings(image_size, channels, fit, trained_with)
    found = Values(tables, layout, list(fields.values()), images, notes)
    splits = splits_of(tables, rows, found, roles, label, is_inferred=bool(inferred))
    source = Source(
        **splits,
        origin=str(path),
        notes=tuple(notes),
        label_names=() if label else tuple(map(train.heading, roles.labels)),
        unreadable=found.unreadable,
        schema=replace(schema, inputs=found.schema.inputs, label=label),
        inferred_order=inferred,
    )
    return source if trained else reshaped(source, shape)


def _open_tables(path: Path, dialect: Dialect, names: Sequence[str]) -> dict[str, Table]:
    tables = {}
    for split, file in _find_files(path).items():
        tables[split] = dialect.open(file, names)
        names = tables["train"].names
    return tables


def _find_files(path: Path) -> dict[str, Path]:
    if files.require(path).is_file():
        return {"train": path}
    formats = {suffix.removeprefix(".") for suffix in SUFFIXES}
    paths = map(Path, files.files_under(path, depth=0))
    tables = [file for file in paths if formats & {*files.words(file.name)}]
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


def _drop_unlabelled(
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
            if count := len(table) - len(labelled[split]):
                notes.append(f"Left out: rows of {table.file.name} with no label ({count:,}).")
        elif split == "test":
            notes.append(f"{table.file.name} has no labels, so it is left for pipeline=predict.")
        else:
            raise UserError(f"No row of {table.file} has a label. Check dataset.label_column.")
    return labelled


def _rows_by_split(tables: Mapping[str, Table], roles: Roles) -> dict[str, tuple[str, np.ndarray]]:
    """Maps each split to the key of the table that holds its rows, and a mask of those rows."""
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
