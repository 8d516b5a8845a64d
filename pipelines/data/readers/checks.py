"""Checking the arrays of a `Source` from any reader, and proposing a field for each input."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, get_args

import numpy as np

from ropeway.errors import UserError, shape_text, suggest
from ropeway.pipelines.data.fields.array import Array
from ropeway.pipelines.data.fields.field import Input
from ropeway.pipelines.data.fields.image import Image
from ropeway.pipelines.data.fields.preprocessing import Preprocessing
from ropeway.pipelines.data.fields.text import TEXT, Text
from ropeway.pipelines.data.fields.values import (
    Indexable,
    fields_of,
    first_non_finite_row,
    map_fields,
    shapes_text,
    whole,
)
from ropeway.pipelines.data.readers.labels import with_label
from ropeway.pipelines.data.refusing import refusing
from ropeway.pipelines.data.source import Examples, Source
from ropeway.ranges import InputKind, LabelKind

_SAMPLED_EXAMPLES = 256
_SMALLEST_SIDE = 8  # of an image that is not square
# Neighbouring columns are unlike if their means are this many standard deviations apart, or if
# their standard deviations differ by this factor.
_JUMP = 5


@refusing()
def check_source(source: Source, label_kind: LabelKind = "auto") -> Source:
    """Checks a source, and completes its schema, with labels of the kind that the task wants."""
    # Tokens as labels are as large as the text, so they stay where they are.
    splits = {name: _as_arrays(x, bool(source.vocabulary)) for name, x in source.parts.items()}
    source = source.with_parts(splits if source.schema.inputs else _with_texts(splits))
    for name, examples in source.parts.items():
        _check_arrays(f"The {name} data of {source.origin}", examples, source.train)
    source = source.with_parts({name: _weighted(source, name) for name in source.parts})
    source, inputs = with_label(source, label_kind), source.train.inputs
    if source.schema.inputs:
        return source
    schema = replace(source.schema, inputs=_proposed(source), is_dict=isinstance(inputs, dict))
    source = replace(source, schema=schema)
    if not schema.text:
        return source
    shown = {
        k: replace(x, original=partial(schema.cells, x.inputs)) for k, x in source.parts.items()
    }
    return source.with_parts(shown)


def guess_input_kind(inputs: Indexable) -> InputKind:
    """Guesses whether examples of [rows, columns] are grey images or sequences of features.

    An example may also have a last axis of one channel. Neighbouring columns of an image have
    similar statistics, whereas features in different units do not.
    """
    count, rows, columns = inputs.shape[:3]
    if inputs.dtype == np.uint8 or columns == 1:
        return "image"
    if columns < _SMALLEST_SIDE and rows != columns:
        return "features"
    sample = inputs[np.arange(0, count, -(-count // _SAMPLED_EXAMPLES))]
    values = sample.reshape(-1, columns).astype(np.float64)
    # Blank columns are skipped, because an image's blank border would look like a jump.
    is_blank = (values == values.min()).mean(axis=0) > 0.5
    mean, std = values.mean(axis=0)[~is_blank], values.std(axis=0)[~is_blank]
    wider, narrower = np.maximum(std[1:], std[:-1]), np.minimum(std[1:], std[:-1])
    jumps = (wider > _JUMP * narrower) | (np.abs(np.diff(mean)) > _JUMP * wider)
    return "features" if jumps.any() else "image"


def _proposed(source: Source) -> tuple[Input, ...]:
    """Returns a field for each array, by what the source states or else by its shape and type."""
    arrays, is_dict = fields_of(source.train.inputs), isinstance(source.train.inputs, dict)
    kinds: dict[str, Any] = {} if source.input_kind is None else fields_of(source.input_kind)
    white = source.max_value
    whites = white if isinstance(white, Mapping) else dict.fromkeys(arrays, white)
    for key, stated in ("input_kind", kinds), ("max_value", whites):
        if not stated.keys() <= arrays.keys():
            raise UserError(
                f"The {key} of {source.origin} must be a dict whose keys are among its "
                f"inputs: {', '.join(arrays)}."
            )

    def field(name: str, values: Indexable) -> Input:
        if values.dtype == object:
            return _text_field(name, values)
        shape = values.shape[1:]
        kind: Any = kinds.get(name)
        if kind is None and is_dict:
            kind = "features" if values.dtype.kind == "f" else "tokens"
        elif kind is None and source.vocabulary:
            kind = "tokens"
        elif kind is None:
            kind = guess_input_kind(values) if len(shape) == 2 else "image"
            kind = "features" if len(shape) == 1 else kind
        elif kind not in (known := get_args(InputKind)):
            raise UserError(f"{source.origin} gives the input_kind {kind}. {suggest(kind, known)}")
        like = Preprocessing(shape, shape, float(whites.get(name, 1)), kind=kind)
        is_image = len(shape) == 3 and shape[2] in (1, 3) and kind != "features"
        return (Image if is_image else Array)(name=name, preprocessing=like)

    return tuple(map(field, arrays, arrays.values()))


def _text_field(name: str, values: Indexable) -> Text:
    count = values.shape[1] if values.shape[1:] else 1
    return Text(name=name, columns=(TEXT, *(f"{TEXT}_{n}" for n in range(2, count + 1))))


def _with_texts(splits: dict[str, Examples]) -> dict[str, Examples]:
    """Reads an input of strings as a table's text would be read."""

    def are_texts(values: Indexable) -> bool:
        if values.dtype.kind not in "OUST" or not values.shape:
            return False
        first = values[np.arange(min(values.shape[0], _SAMPLED_EXAMPLES))]
        return any(isinstance(x, str | bytes) for x in first.flat)

    def read(name: str, values: Indexable) -> Indexable:
        if name in names:
            return _text_field(name, values).read(whole(values))
        if values.dtype == object:
            raise UserError(f"The dataset has {name} of the type object. Give numbers or strings.")
        return values

    names = [name for name, x in fields_of(splits["train"].inputs).items() if are_texts(x)]
    if names[1:]:
        raise UserError(
            f"The dataset has texts in {' and '.join(names)}. Give them as one input, with a row "
            "of strings for each example."
        )

    def converted(examples: Examples) -> Examples:
        arrays = {name: read(name, x) for name, x in fields_of(examples.inputs).items()}
        is_dict = isinstance(examples.inputs, Mapping)
        return replace(examples, inputs=arrays if is_dict else arrays["inputs"])

    return {name: converted(examples) for name, examples in splits.items()}


def _as_arrays(examples: Examples, has_tokens: bool) -> Examples:
    """Converts lists and pandas objects to arrays, which an array of row numbers can index."""

    def array(values: Any) -> Any:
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
    if examples is train and not (
        arrays and all(x.shape and all(x.shape) for x in arrays.values())
    ):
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
