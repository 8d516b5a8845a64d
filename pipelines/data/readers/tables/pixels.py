"""Tables whose rows are images, as Kaggle ships them, or arrays of a shape that the user gives."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ropeway.errors import UserError
from ropeway.pipelines.data.fields.layout import loose_name
from ropeway.pipelines.data.fields.values import Indexable, evenly_spaced
from ropeway.pipelines.data.source import Source

_PIXEL_NAME = re.compile(r"(pixel|pix|px|p)?\d+(x?\d+)?")
_SMALLEST_SIDE = 8
_SAMPLED_ROWS = 64
_SMOOTHER = 0.8  # a reading whose neighbouring pixels differ by this share of another's is right


def reshaped(source: Source, shape: tuple[int, ...] | None, *, is_simple: bool) -> Source:
    """Reshapes the rows to `shape`, or to square images if they look like pixels.

    A source whose rows stay flat is returned unchanged.
    """
    schema = source.schema
    values, columns = [x.inputs for x in source.parts.values()], schema.columns
    if len(columns) < len(schema.as_columns[1]):
        if shape:
            raise UserError(
                "dataset.shape does not apply to a table with text or images. Unset it."
            )
        return source
    if shape and math.prod(shape) != len(columns):
        raise UserError(
            f"dataset.shape={list(shape)} does not hold the table's {len(columns)} inputs. "
            "Correct it."
        )
    possible_shape = shape or _example_shape(schema.headings, len(columns), is_8_bit=True)
    if len(possible_shape) == 1 or not (shape or all(x.is_plain for x in columns)):
        return source
    are_bytes = (np.isnan(x) | ((x == x.round()) & (x >= 0) & (x <= 255)) for x in values)
    is_8_bit = all(x.all() for x in are_bytes)
    checks_colours = not (shape or is_simple)
    shape = shape or _example_shape(schema.headings, len(columns), is_8_bit)
    if len(shape) == 1:
        return source
    for examples in source.parts.values():
        are_wrong = np.isnan(examples.inputs) | [not x.is_plain for x in columns]
        for row, index in np.argwhere(are_wrong)[:1].tolist():
            raise UserError(
                f"In {examples.name(row)}, column {columns[index].name} has no number, which an "
                f"example of the shape {list(shape)} needs. Correct it, or set "
                f"dataset.shape=[{len(columns)}]."
            )
    if checks_colours and shape[2] == 3 and _are_planes(values[0], shape[0]):
        raise UserError(
            f"The pixels of {source.origin} seem to have all red values first, and a table is read "
            "pixel by pixel (RGBRGB). Save them for dataset=npz, or if they are in that order, set "
            f"'dataset.shape={list(shape)}'."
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
    schema = replace(schema, inputs=(), layout=None)
    return replace(
        source.with_parts(splits), max_value=max_value, notes=tuple(notes), schema=schema
    )


def _are_planes(rows: Indexable, side: int) -> bool:
    """Returns whether rows make smoother images with one colour after the other."""
    sample = rows[evenly_spaced(np.arange(rows.shape[0]), _SAMPLED_ROWS)]
    planes = sample.reshape(-1, 3, side, side).transpose(0, 2, 3, 1)
    of_planes, of_pixels = (
        sum(np.abs(np.diff(images, axis=axis)).mean() for axis in (1, 2))
        for images in (planes, sample.reshape(planes.shape))
    )
    return bool(of_planes < _SMOOTHER * of_pixels)


def _example_shape(names: Sequence[str], count: int, is_8_bit: bool) -> tuple[int, ...]:
    """Guesses whether a row of `count` numbers is a square image or flat, and returns the shape."""
    named_as_pixels = all(_PIXEL_NAME.fullmatch(loose_name(name)) for name in names)
    if named_as_pixels and (is_8_bit or "pix" in "".join(names).lower()):
        for channels in 1, 3:
            side = math.isqrt(count // channels)
            if side >= _SMALLEST_SIDE and side * side * channels == count:
                return side, side, channels
    return (count,)
