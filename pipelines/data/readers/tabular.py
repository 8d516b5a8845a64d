"""`dataset=table`: tables of numbers, words and dates, and pixel tables as Kaggle ships them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
from annotated_types import MinLen

from ropeway.conf.schema import OneOrMore
from ropeway.errors import UserError
from ropeway.pipelines.data.decoding import Encodings
from ropeway.pipelines.data.readers import files
from ropeway.pipelines.data.source import Examples, Source
from ropeway.pipelines.data.tables import inputs, labels, ordering
from ropeway.pipelines.data.tables.cells import Decimal
from ropeway.pipelines.data.tables.encoding import Encoding
from ropeway.pipelines.data.tables.formats import SUFFIXES, Dialect
from ropeway.pipelines.data.tables.roles import Roles, find_roles, split_names
from ropeway.pipelines.data.tables.table import RowNames, Table
from ropeway.ranges import Count, LabelKind, Natural

Columns = Annotated[tuple[int | str, ...] | None, OneOrMore]
_ONE_HOT_LIMIT = 32
_BAD_CELL_ADVICE = ", or list the column in dataset.category_columns or dataset.ignore_columns"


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
    number_columns: Columns = None,
    category_columns: Columns = None,
    boolean_columns: Columns = None,
    date_columns: Columns = None,
    na_is_value: Columns = None,
    na_is_missing: Columns = None,
    missing_values: Annotated[tuple[str, ...] | None, OneOrMore] = None,
    day_first: bool | None = None,
    sheet: str | None = None,
    one_hot_limit: Natural | None = None,
    keep_row_numbers: bool = False,
    simple_columns: bool = False,
    infer_splits: bool = True,
    trained_table: Encoding | None = None,
) -> Source:
    """Reads one file, or a folder with train, val and test in its files' names.

    The inputs are the columns' raw values, with missing values as NaN and categories as codes.
    `load_dataset` encodes them for the model once it has cut the training split.
    """
    dialect = Dialect(header, decimal, encoding, sheet, missing_values or (), not simple_columns)
    tables = _open_tables(path, dialect, trained_table)
    settings = {
        "label_column": label_column,
        "ignore_columns": ignore_columns,
        "id_column": id_column,
        "split_column": split_column,
        "group_column": group_column,
        "time_column": time_column,
        "number_columns": number_columns,
        "category_columns": category_columns,
        "boolean_columns": boolean_columns,
        "date_columns": date_columns,
        "na_is_value": na_is_value,
        "na_is_missing": na_is_missing,
    }
    trained_inputs = inputs.locate_columns(tables["train"], trained_table) if trained_table else ()
    roles = find_roles(tables["train"], settings, tables.get("test"), trained_inputs)
    notes = [*(note for table in tables.values() for note in table.notes), *roles.notes]
    tables = _drop_unlabelled(tables, roles, notes)
    train = tables["train"]
    if trained_table:
        raw_encoding, left_out = trained_table, inputs.unread_columns(trained_table, train, roles)
    else:
        chosen, left_out = inputs.choose_inputs(
            train,
            roles,
            day_first,
            finds_counters=not keep_row_numbers,
            finds_series=infer_splits,
            is_simple=simple_columns,
        )
        ids = tuple(train.name(column) for column, x in left_out.items() if x.kind == "id")
        limit = _ONE_HOT_LIMIT if one_hot_limit is None else one_hot_limit
        layout = bool(train.names), train.width, tuple(roles.labels)
        raw_encoding = Encoding(
            tuple(chosen), *layout, ids, missing_values or (), limit, train.has_decimal_commas
        )
    inferred = ""
    if infer_splits and roles.group is None and roles.time is None:
        roles, inferred = ordering.with_inferred_order(train, roles, raw_encoding)
    source = _build_source(
        tables, roles, raw_encoding, label_kind, day_first, path, simple_columns, inferred
    )
    source = replace(
        source,
        notes=(*notes, *source.notes),
        left_out={train.heading(i): f"{x.kind}: {x.why}" for i, x in left_out.items()},
    )
    return source if trained_table else _reshape_rows(source, shape)


def _open_tables(path: Path, dialect: Dialect, trained_table: Encoding | None) -> dict[str, Table]:
    found, tables = _find_files(path), {}
    names: Sequence[str] = trained_table.header if trained_table else ()
    for split, file in found.items():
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


def _build_source(
    tables: Mapping[str, Table],
    roles: Roles,
    raw_encoding: Encoding,
    label_kind: LabelKind,
    day_first: bool | None,
    path: Path,
    is_simple: bool,
    inferred_order: str,
) -> Source:
    train = tables["train"]
    with_inputs = [(table, inputs.locate_columns(table, raw_encoding)) for table in tables.values()]
    raw_encoding = inputs.with_categories(raw_encoding, with_inputs)
    # An order that was inferred decides only how the training file is cut.
    ordered = {"train": train} if inferred_order else tables
    groups, times = dict[str, np.ndarray](), dict[str, np.ndarray]()
    if roles.group is not None:
        columns = [(x, x.require_counterpart(train, roles.group)) for x in ordered.values()]
        found = ordering.groups(columns, is_inferred=bool(inferred_order))
        groups = dict(zip(ordered, found, strict=True))
    if roles.time is not None:
        columns = [(x, x.require_counterpart(train, roles.time)) for x in ordered.values()]
        times = dict(
            zip(
                ordered,
                ordering.times(columns, day_first, is_inferred=bool(inferred_order)),
                strict=True,
            )
        )
    rows = _rows_by_split(tables, roles)
    training_rows = train.where(rows["train"][1])
    classes = labels.classes_in(training_rows, roles.labels, label_kind, path, is_simple=is_simple)
    splits = {}
    for key, (table, read) in zip(tables, with_inputs, strict=True):
        label_columns = [table.require_counterpart(train, column) for column in roles.labels]
        y = (
            labels.indices(table, label_columns[0], classes)
            if classes
            else labels.amounts(table, label_columns)
        )
        x = inputs.read_values(table, read, raw_encoding, _BAD_CELL_ADVICE)
        for split, (table_key, mask) in rows.items():
            chosen = slice(None) if mask.all() else mask  # a slice copies nothing
            if table_key == key:
                splits[split] = Examples(
                    values := x[chosen],
                    y[chosen],
                    RowNames(table.file, table.lines[chosen]),
                    groups=groups[key][chosen] if key in groups else None,
                    times=times[key][chosen] if key in times else None,
                    original=partial(raw_encoding.cells, values),
                )
    if not inferred_order:
        ordering.check_given_splits(splits)
    return Source(
        splits["train"],
        classes.names if classes else (),
        splits.get("val"),
        splits.get("test"),
        origin=str(path),
        columns=tuple(train.names[x] for x in with_inputs[0][1]) if train.names else (),
        notes=classes.notes if classes else (),
        label_names=() if classes else tuple(map(train.heading, roles.labels)),
        table=raw_encoding,
        inferred_order=inferred_order,
        has_text_labels=train.declared.get(roles.labels[0]) == "text",
    )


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


def _reshape_rows(source: Source, shape: tuple[int, ...] | None) -> Source:
    """Reshapes the rows to `shape`, or to square images if they look like pixels.

    A source whose rows stay flat is returned unchanged.
    """
    assert source.table
    values, columns = [x.inputs for x in source.parts.values()], source.table.columns
    if shape and math.prod(shape) != len(columns):
        raise UserError(
            f"dataset.shape={list(shape)} does not hold the table's {len(columns)} inputs. "
            "Correct it."
        )
    possible_shape = shape or inputs.example_shape(source.columns, len(columns), is_8_bit=True)
    if len(possible_shape) == 1 or not (shape or source.table.takes_arrays):
        return source
    are_bytes = (np.isnan(x) | ((x == x.round()) & (x >= 0) & (x <= 255)) for x in values)
    is_8_bit = all(x.all() for x in are_bytes)
    shape = shape or inputs.example_shape(source.columns, len(columns), is_8_bit)
    if len(shape) == 1:
        return source
    for examples in source.parts.values():
        are_wrong = np.isnan(examples.inputs) | [x.kind in ("category", "date") for x in columns]
        for row, index in np.argwhere(are_wrong)[:1].tolist():
            raise UserError(
                f"In {examples.name(row)}, column {columns[index].name} has no number, which an "
                f"example of the shape {list(shape)} needs. Correct it, or set "
                f"dataset.shape=[{len(columns)}]."
            )
    shape = (*shape, 1) if len(shape) == 2 else shape
    dtype = np.uint8 if is_8_bit else np.float32
    splits = {
        name: replace(
            x, inputs=x.inputs.reshape(-1, *shape).astype(dtype, copy=False), original=None
        )
        for name, x in source.parts.items()
    }
    notes = ["Colours are read pixel by pixel (RGBRGB). For planes, use dataset=npz."]
    notes = [*source.notes, *(notes if shape[2:] == (3,) else [])]
    max_value = 255 if is_8_bit else 1
    return replace(source.with_parts(splits), max_value=max_value, notes=tuple(notes), table=None)
