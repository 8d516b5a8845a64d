"""`dataset=table`: numbers, categories, dates, text and images, and Kaggle's tables of pixels."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from annotated_types import MinLen

from ropeway.conf.schema import OneOrMore
from ropeway.pipelines.data.fields.cells import Decimal
from ropeway.pipelines.data.fields.schema import Schema
from ropeway.pipelines.data.readers.files.opening import Encodings
from ropeway.pipelines.data.readers.images.settings import (
    BitDepth,
    Channels,
    Fitting,
    ImageSettings,
    Sizes,
)
from ropeway.pipelines.data.readers.tables import inputs, labels, ordering, splits
from ropeway.pipelines.data.readers.tables.formats import Dialect
from ropeway.pipelines.data.readers.tables.pixels import reshaped
from ropeway.pipelines.data.readers.tables.roles import ColumnSetting, find_roles
from ropeway.pipelines.data.readers.tables.values import Values, located_in
from ropeway.pipelines.data.source import Source
from ropeway.ranges import Count, LabelKind, Natural

Columns = Annotated[tuple[int | str, ...] | None, OneOrMore]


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
    bit_depth: BitDepth = None,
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
    tables = splits.open_tables(path, dialect, trained.header if trained else ())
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
    tables = splits.drop_unlabelled(tables, roles, notes)
    train = tables["train"]
    for table in () if simple_columns else tables.values():
        labels.refuse_totals(table, [table.require_counterpart(train, x) for x in roles.labels])

    if trained and trained_with:
        fields = dict(zip(known, trained_with.as_columns[1], strict=True))
        choice = inputs.as_trained(train, roles, fields)
    else:
        choice = inputs.choose(
            train,
            roles,
            finds_counters=not keep_row_numbers,
            finds_series=infer_splits,
            is_simple=simple_columns,
            optional_kinds=optional_kinds,
            one_hot_limit=one_hot_limit,
        )
    why = tuple((train.heading(i), f"{x.kind}: {x.why}") for i, x in choice.left_out.items())
    layout = replace(trained or choice.layout(train, roles, gaps), left_out=why)

    inferred = ""
    if infer_splits and roles.group is None and roles.time is None:
        roles, inferred = ordering.with_inferred_order(
            train, roles, choice.kinds, layout.id_columns
        )
    rows = splits.rows_by_split(tables, roles)
    training_rows = train.where(rows["train"][1])
    classes = labels.classes_in(
        training_rows, roles.labels, label_kind, notes, is_simple=simple_columns
    )
    images = ImageSettings(image_size, channels, fit, trained_with, bit_depth)
    values = Values(tables, layout, list(choice.fields.values()), images, notes)
    parts = splits.examples_by_split(
        tables, rows, values, roles, classes, is_inferred=bool(inferred)
    )
    headings = tuple(train.names[column] for column in choice.order) if train.names else ()
    source = Source(
        parts["train"],
        origin=str(path),
        notes=tuple(notes),
        label_names=() if classes else tuple(map(train.heading, roles.labels)),
        unreadable=values.unreadable,
        schema=Schema(values.schema.inputs, classes, headings=headings, layout=layout),
        inferred_order=inferred,
    ).with_parts(parts)
    return source if trained else reshaped(source, shape, is_simple=simple_columns)
