"""New examples to predict, read as a model's training data was."""

import math
from pathlib import Path

import numpy as np

from ropeway.errors import UserError, shape_text
from ropeway.pipelines.data.preprocessing import Inputs, Preprocessing
from ropeway.pipelines.data.readers import files, idx, image_cache, npz, pictures
from ropeway.pipelines.data.readers.arrays import Named, model_inputs, white_level
from ropeway.pipelines.data.readers.image_listing import is_image
from ropeway.pipelines.data.readers.numbers import read_numbers
from ropeway.pipelines.data.readers.tabular import Dialect, columns_by_name
from ropeway.pipelines.data.source import Examples, Indexable


def read_unlabelled(path: Path, like: Inputs, dialect: Dialect) -> tuple[Examples, dict[str, str]]:
    """Reads examples to predict, in the stored shape that `like` expects.

    It also returns the reason for each unreadable file. Only examples from images have names.
    """
    files.require(path, "input")
    if isinstance(like, dict):
        return Examples(_fields(path, like)), {}
    if path.is_dir() or is_image(path.name):
        return _images(path, like)
    if path.suffix.lower() in npz.SUFFIXES:
        inputs = model_inputs(_only_array(path))
    elif idx.is_idx(path.name):
        inputs = model_inputs(Named(str(path), idx.read(path)))
    else:
        inputs = _table(path, like, dialect)
    inputs = _fitted(inputs, like, f"input={path}")
    is_image_batch = inputs.ndim == 4 and like.kind != "features" and like.max_value in (1, 255)
    if is_image_batch and (is_8_bit := white_level(inputs) == 255) != (like.max_value == 255):
        found, fix = ("255", "Divide") if is_8_bit else ("about 1", "Multiply")
        raise UserError(
            f"input={path} has values up to {found}, "
            f"and the model reads values up to {like.max_value:g}. {fix} them by 255."
        )
    return Examples(inputs), {}


def _fitted(values: np.ndarray, like: Preprocessing, where: str) -> np.ndarray:
    """In the shape and the kind of type that the model was trained with."""
    shape, wanted = values.shape[1:], like.stored_shape
    if shape not in (wanted, (*wanted, 1), (math.prod(wanted),)):
        raise UserError(
            f"{where} has examples of {shape_text(shape)}, "
            f"and the model reads {shape_text(wanted)}."
        )
    values = values.reshape(-1, *wanted)
    if like.kind != "tokens":
        return values
    converted = values.astype(like.dtype)
    if converted.dtype.kind != "f" and (converted != values).any():
        raise UserError(f"{where} has values that are no {like.dtype}, which the model reads.")
    return converted


def _fields(path: Path, like: dict[str, Preprocessing]) -> dict[str, np.ndarray]:
    if path.suffix.lower() != ".npz" or not like.keys() <= {*npz.keys_of(path)}:
        raise UserError(f"input={path} must be a .npz file with the arrays {', '.join(like)}.")
    fields = {}
    for name, one in like.items():
        values = npz.read(path, name).values
        if not values.shape or values.dtype.kind not in "buif" or not np.isfinite(values).all():
            raise UserError(f"{name} in input={path} must hold finite numbers for each example.")
        fields[name] = _fitted(values, one, f"{name} in input={path}")
    if len(counts := {len(x) for x in fields.values()}) > 1 or 0 in counts:
        raise UserError(f"The arrays in input={path} need the same number of rows, at least one.")
    return fields


def _images(path: Path, like: Preprocessing) -> tuple[Examples, dict[str, str]]:
    shape = like.stored_shape
    if len(shape) != 3 or shape[2] not in (1, 3):
        raise UserError(
            f"input={path} is images, and the model reads {shape_text(shape)}. "
            "Give a table or an array."
        )
    paths = list(filter(is_image, files.files_under(path))) if path.is_dir() else [str(path)]
    if not paths:
        raise UserError(f"input={path} holds no images. Check the path.")
    images = image_cache.decoded(
        paths, pictures.ImageFormat(shape[0], shape[1], shape[2], like.fit), str(path)
    )
    root = path if path.is_dir() else path.parent
    names = [paths[position].removeprefix(f"{root}/") for position in images.kept]
    inputs: Indexable = images.inputs
    if like.max_value != 255:  # white is the largest value of the training data
        inputs = inputs[np.arange(len(names))] * np.float32(like.max_value / 255)
    return Examples(inputs, names=names), images.unreadable


def _only_array(file: Path) -> Named:
    keys = npz.keys_of(file)
    inputs = keys if len(keys) == 1 else [key for key in keys if files.role_of(key) == "inputs"]
    inputs = [key for key in inputs if files.split_of(key) == "test"] or inputs
    if len(inputs) != 1:
        raise UserError(
            f"input={file} has {', '.join(keys) or 'no arrays'}. Save the examples alone, "
            "or as x_test."
        )
    return npz.read(file, inputs[0])


def _table(file: Path, like: Preprocessing, dialect: Dialect) -> np.ndarray:
    table, count = dialect.open(file), math.prod(like.stored_shape)
    if like.columns and table.names:
        return read_numbers(table, columns_by_name(table, like.columns), dialect.decimal)
    if table.width != count:
        raise UserError(
            f"input={file} has {table.width} columns, and the model reads {count}. "
            "Remove any labels and ids."
        )
    return read_numbers(table, range(count), dialect.decimal)
