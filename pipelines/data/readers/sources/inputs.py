"""Proposing a field for each input of a `Source`, by what it states or by the arrays' shapes."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import get_args

import numpy as np

from ropeway.errors import UserError, suggest
from ropeway.pipelines.data.fields.array import Array
from ropeway.pipelines.data.fields.field import Input
from ropeway.pipelines.data.fields.image import Image
from ropeway.pipelines.data.fields.preprocessing import Preprocessing
from ropeway.pipelines.data.fields.text import TEXT, Text
from ropeway.pipelines.data.fields.values import Indexable, fields_of, whole
from ropeway.pipelines.data.source import Examples, Source
from ropeway.ranges import InputKind

_SAMPLED_EXAMPLES = 256
_SMALLEST_SIDE = 8  # of an image that is not square
# Neighbouring columns are unlike if their means are this many standard deviations apart, or if
# their standard deviations differ by this factor.
_JUMP = 5


def with_input_fields(source: Source) -> Source:
    """Returns the source with a field for each input, unless its reader has proposed them."""
    if source.schema.inputs:
        return source
    is_dict = isinstance(source.train.inputs, dict)
    schema = replace(source.schema, inputs=_proposed(source), is_dict=is_dict)
    source = replace(source, schema=schema)
    if not schema.text:
        return source
    with_cells = {
        name: replace(examples, original=partial(schema.cells, examples.inputs))
        for name, examples in source.parts.items()
    }
    return source.with_parts(with_cells)


def with_texts(splits: dict[str, Examples]) -> dict[str, Examples]:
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
    kinds = {} if source.input_kind is None else fields_of(source.input_kind)
    white = source.max_value
    whites = white if isinstance(white, Mapping) else dict.fromkeys(arrays, white)
    for key, stated in ("input_kind", kinds), ("max_value", whites):
        if not stated.keys() <= arrays.keys():
            raise UserError(
                f"The {key} of {source.origin} must be a dict whose keys are among its "
                f"inputs: {', '.join(arrays)}."
            )

    def kind_of(name: str, values: Indexable) -> InputKind:
        if (kind := kinds.get(name)) is not None:
            if kind not in (known := get_args(InputKind)):
                guess = suggest(kind, known)
                raise UserError(f"{source.origin} gives the input_kind {kind}. {guess}")
            return kind
        if is_dict:
            return "features" if values.dtype.kind == "f" else "tokens"
        if source.vocabulary:
            return "tokens"
        if len(values.shape) == 3:
            return guess_input_kind(values)
        return "features" if len(values.shape) == 2 else "image"

    def field(name: str, values: Indexable) -> Input:
        if values.dtype == object:
            return _text_field(name, values)
        shape, kind = values.shape[1:], kind_of(name, values)
        like = Preprocessing(shape, shape, float(whites.get(name, 1)), kind=kind)
        is_image = len(shape) == 3 and shape[2] in (1, 3) and kind != "features"
        return (Image if is_image else Array)(name=name, preprocessing=like)

    return tuple(map(field, arrays, arrays.values()))


def _text_field(name: str, values: Indexable) -> Text:
    count = values.shape[1] if values.shape[1:] else 1
    return Text(name=name, columns=(TEXT, *(f"{TEXT}_{n}" for n in range(2, count + 1))))
