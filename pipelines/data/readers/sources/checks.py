"""Checking the arrays of a `Source` from any reader, and completing its schema."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ropeway.errors import UserError, shape_text
from ropeway.pipelines.data.fields.values import (
    Indexable,
    fields_of,
    first_non_finite_row,
    map_fields,
    shapes_text,
    whole,
)
from ropeway.pipelines.data.readers.sources.inputs import with_input_fields, with_texts
from ropeway.pipelines.data.readers.sources.labels import with_label
from ropeway.pipelines.data.refusing import refusing
from ropeway.pipelines.data.source import Examples, Source
from ropeway.ranges import LabelKind


@refusing()
def check_source(source: Source, label_kind: LabelKind = "auto") -> Source:
    """Checks a source, and completes its schema, with labels of the kind that the task wants."""
    # Tokens as labels are as large as the text, so they stay where they are.
    splits = {name: _as_arrays(x, bool(source.vocabulary)) for name, x in source.parts.items()}
    source = source.with_parts(splits if source.schema.inputs else with_texts(splits))
    for name, examples in source.parts.items():
        _check_arrays(f"The {name} data of {source.origin}", examples, source.train)
    source = source.with_parts({name: _weighted(source, name) for name in source.parts})
    return with_input_fields(with_label(source, label_kind))


def _as_arrays(examples: Examples, has_tokens: bool) -> Examples:
    """Converts lists and pandas objects to arrays, which an array of row numbers can index."""

    def array(values: Any) -> Indexable:
        is_indexable = hasattr(values, "dtype") and not hasattr(values, "iloc")
        # NumPy would pad every string to the longest.
        has_texts = isinstance(values, list | tuple) and any(isinstance(x, str) for x in values[:1])
        return values if is_indexable else np.asarray(values, object if has_texts else None)

    if isinstance(examples.labels, Mapping):
        raise UserError("Labels must be one array. Put further ones into the dict of inputs.")
    labels = None if examples.labels is None else array(examples.labels)
    if labels is not None and len(labels.shape) < 3 and not (has_tokens or examples.is_unread):
        labels = np.asarray(whole(labels))
    return replace(
        examples,
        inputs=map_fields(array, examples.inputs),
        labels=labels,
        groups=None if examples.groups is None else np.asarray(examples.groups),
        times=None if examples.times is None else _as_times(np.asarray(examples.times)),
    )


def _weighted(source: Source, name: str) -> Examples:
    """Returns a split's examples, with any weights checked and scaled to a training mean of 1."""
    examples, where = source.parts[name], f"The {name} data of {source.origin}"
    if examples.weights is None or not len(examples):
        return examples
    weights = np.asarray(examples.weights)
    if weights.shape != (len(examples),) or weights.dtype.kind not in "buif":
        raise UserError(f"{where} needs one number as the weight of each example. Give that.")
    for row in np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))[:1].tolist():
        raise UserError(
            f"{where} has the weight {weights[row]:g} in {examples.name(row)}. Use 0 or more."
        )
    if not weights.any():
        raise UserError(f"{where} has only weights of 0. Give some examples more.")
    scale = weights if source.train.weights is None else np.asarray(source.train.weights)
    return replace(examples, weights=weights / np.mean(scale, dtype=np.float64))


def _as_times(times: np.ndarray) -> np.ndarray:
    """Returns numbers, dates, or dates in ISO's spelling, as numbers in the same order."""
    if times.dtype.kind not in "buif":
        import pandas as pd

        texts = times if times.dtype.kind == "M" else times.astype(str)
        moments = pd.to_datetime(texts, format="ISO8601", errors="coerce", utc=True)
        times = np.asarray((moments - moments.min()).total_seconds())
    if times.dtype.kind == "f" and np.isnan(times).any():
        raise UserError(
            f"The time of row {np.isnan(times).argmax() + 1} is missing, or is no number or date "
            "such as 2024-12-31. Correct it."
        )
    return times if times.dtype.kind in "if" else times.astype(np.int64)


def _check_arrays(where: str, examples: Examples, train: Examples) -> None:
    arrays = fields_of(examples.inputs)
    has_values = arrays and all(x.shape and all(x.shape) for x in arrays.values())
    if examples is train and not has_values:
        raise UserError(f"{where} is empty.")
    if not isinstance(examples.inputs, dict) and len(examples.inputs.shape) < 2:
        raise UserError(f"{where} has one number for each example. Give it as a column, [n, 1].")
    for name, values in arrays.items():
        if values.dtype.kind not in "buifO":
            raise UserError(f"{where} has {name} of the type {values.dtype}. Give numbers.")
    found, wanted = (map_fields(lambda x: x.shape[1:], x.inputs) for x in (examples, train))
    if found != wanted:
        raise UserError(
            f"{where} has examples of {shapes_text(found)}, and the training data of "
            f"{shapes_text(wanted)}. They must agree."
        )
    found, wanted = (
        "none" if x.labels is None else shape_text(("n", *x.labels.shape[1:]))
        for x in (examples, train)
    )
    if found != wanted:
        raise UserError(
            f"{where} has the labels {found}, and the training data {wanted}. They must agree."
        )
    labels = {} if examples.labels is None else {"labels": examples.labels}
    for name, values in (arrays | labels).items():
        if values.shape[0] != len(examples):
            raise UserError(
                f"{where} has {len(examples)} {next(iter(arrays))} and {values.shape[0]} {name}."
            )
    if labels and (row := first_non_finite_row(examples.sample.labels)) is not None:
        raise UserError(
            f"{where} has a label that is NaN or infinite, in {examples.sample.name(row)}. "
            "Correct or remove it."
        )
