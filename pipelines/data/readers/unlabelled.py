"""Reading new examples to predict, in the same way as the model's training data was read."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from ropeway.errors import UserError, shape_text
from ropeway.pipelines.data.preprocessing import Inputs, Preprocessing
from ropeway.pipelines.data.readers import files, idx, image_cache, npz, pictures
from ropeway.pipelines.data.readers.arrays import NamedArray, model_inputs
from ropeway.pipelines.data.readers.image_listing import is_image
from ropeway.pipelines.data.source import Examples, Indexable, blocks, fields_of
from ropeway.pipelines.data.splits import Split
from ropeway.pipelines.data.tables.encoding import Column, Encoding
from ropeway.pipelines.data.tables.formats import Dialect
from ropeway.pipelines.data.tables.frames import drift_warnings, encode, unique_names
from ropeway.pipelines.data.tables.inputs import id_columns, locate_columns, read_values


class Unlabelled(NamedTuple):
    """Examples to predict. Only examples from image files have names."""

    examples: Examples
    unreadable: Mapping[str, str] = {}  # the reason for each file that is left out
    ids: Mapping[str, list[str]] = {}  # a table's id columns, as they were typed
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()
    folder: Path = Path()  # the examples' names are paths relative to this

    def as_split(self, like: Inputs) -> Split:
        """Returns all the examples as one split, for a model with the preprocessing `like`."""
        as_floats = getattr(like, "kind", None) != "tokens"
        return Split(self.examples, np.arange(len(self.examples)), as_floats)


def read_unlabelled(
    path: Path, like: Inputs, table: Encoding | None, options: Mapping[str, Any]
) -> Unlabelled:
    """Reads a file or a folder of examples, in the stored shape that `like` expects.

    `like` is the model's preprocessing, `table` is its encoding if it was trained on a table, and
    `options` are the dataset's settings.
    """
    files.require(path, "input")
    is_images, is_idx = path.is_dir() or is_image(path.name), idx.is_idx(path.name)
    is_arrays = is_idx or path.suffix.lower() in npz.SUFFIXES
    if table and (is_images or (is_arrays and not table.takes_arrays)):
        raise UserError(
            f"input={path} is not a table, and the model reads one. Give a table's file."
        )
    if isinstance(like, dict) and not table:
        return _from_fields(_read_archive(path, like), like, f"input={path}")
    if not (is_images or is_arrays):
        return _from_table(path, like, table, options)
    assert isinstance(like, Preprocessing)
    if is_images:
        paths = list(filter(is_image, files.files_under(path))) if path.is_dir() else [str(path)]
        return _from_images(paths, path if path.is_dir() else path.parent, like, f"input={path}")
    array = NamedArray(str(path), idx.read(path)) if is_idx else _only_array(path)
    return _from_array(array, like, table, f"input={path}")


def from_memory(given: Any, like: Inputs, table: Encoding | None) -> Unlabelled:
    """Reads examples from a DataFrame, records, an array, a dict of arrays or a list of paths."""
    where, is_list = "The input", isinstance(given, list | tuple) and len(given) > 0
    is_named = hasattr(given, "columns") or isinstance(given[0] if is_list else given, Mapping)
    if isinstance(like, dict) and not table:
        if not isinstance(given, Mapping) or not like.keys() <= given.keys():
            raise UserError(f"The model reads a dict with the arrays {', '.join(like)}. Give one.")
        return _from_fields({name: np.asarray(given[name]) for name in like}, like, "the input")
    if is_named or (table and not table.takes_arrays):
        return _from_records(given, like, table)
    assert isinstance(like, Preprocessing)
    if is_list and all(isinstance(item, str | Path) for item in given):
        return _from_images([str(Path(x).expanduser()) for x in given], Path(), like, where)
    try:
        values = np.asarray(given)
    except ValueError:
        raise UserError("The examples differ in shape. Give them one, or give files.") from None
    sides = tuple(side for side in like.stored_shape if side > 1)
    if sides and values.shape in (like.stored_shape, sides) and len(values) > 1:
        raise UserError("The input is one example, and a batch is needed. Give [example].")
    return _from_array(NamedArray(where, values), like, table, where)


def _from_records(given: Any, like: Inputs, table: Encoding | None) -> Unlabelled:
    encoding = table or _numeric_encoding(fields_of(like)["inputs"])
    try:
        fields, warnings = encode(given, asdict(encoding))
    except ValueError as error:
        raise UserError(f"The input does not fit the training data. {error}") from None
    if not len(next(iter(fields.values()))):
        raise UserError("The input has no rows. Give at least one.")
    return Unlabelled(Examples(_checked_inputs(like, fields, "The input")), warnings=warnings)


def _checked_inputs(like: Inputs, fields: dict[str, Any], where: str) -> Any:
    if isinstance(like, dict):
        return fields
    return _checked_range(_conformed(fields["inputs"], like, where), like, where)


def _from_array(
    array: NamedArray, like: Preprocessing, table: Encoding | None, where: str
) -> Unlabelled:
    values = model_inputs(array)
    if table and not table.is_identity and values.shape[1:] == (len(table.columns),):
        values = table.features(values)
    return Unlabelled(Examples(_checked_inputs(like, {"inputs": values}, where)))


def _checked_range(inputs: np.ndarray, like: Preprocessing, where: str) -> np.ndarray:
    if inputs.ndim == 4 and like.kind != "features":
        try:
            pictures.check_range(inputs[blocks(inputs)[0]], like.max_value, fmean(like.mean))
        except ValueError as error:
            raise UserError(f"{where} has {error}") from None
    return inputs


def _conformed(values: np.ndarray, like: Preprocessing, where: str) -> np.ndarray:
    """Converts values to the shape, and for tokens the type, that the model was trained with."""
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
        raise UserError(f"{where} has values that are not {like.dtype}, which the model reads.")
    return converted


def _read_archive(path: Path, like: dict[str, Preprocessing]) -> dict[str, np.ndarray]:
    if path.suffix.lower() != ".npz" or not like.keys() <= {*npz.keys_of(path)}:
        raise UserError(f"input={path} must be a .npz file with the arrays {', '.join(like)}.")
    return {name: npz.read(path, name).values for name in like}


def _from_fields(
    arrays: dict[str, np.ndarray], like: dict[str, Preprocessing], where: str
) -> Unlabelled:
    fields = {}
    for name, values in arrays.items():
        if not values.shape or values.dtype.kind not in "buif" or not np.isfinite(values).all():
            raise UserError(f"{name} in {where} must hold finite numbers for each example.")
        fields[name] = _conformed(values, like[name], f"{name} in {where}")
    if len(counts := {len(x) for x in fields.values()}) > 1 or 0 in counts:
        raise UserError(f"The arrays in {where} need the same number of rows, at least one.")
    return Unlabelled(Examples(fields))


def _from_images(paths: list[str], root: Path, like: Preprocessing, where: str) -> Unlabelled:
    shape = like.stored_shape
    if len(shape) != 3 or shape[2] not in (1, 3):
        raise UserError(
            f"{where} is images, and the model reads {shape_text(shape)}. Give a table or an array."
        )
    if not paths:
        raise UserError(f"{where} holds no images. Check the path.")
    images = image_cache.decode_images(
        paths,
        pictures.ImageFormat(shape[0], shape[1], shape[2], like.fit, like.levels),
        where.removeprefix("input="),
    )
    names = [paths[position].removeprefix(f"{root}/") for position in images.readable]
    inputs: Indexable = images.inputs
    if like.max_value != 255:  # white is the largest value of the training data
        inputs = inputs[np.arange(len(names))] * np.float32(like.max_value / 255)
    return Unlabelled(Examples(inputs, names=names), images.unreadable, folder=root)


def _only_array(file: Path) -> NamedArray:
    keys = npz.keys_of(file)
    inputs = keys if len(keys) == 1 else [key for key in keys if files.role_of(key) == "inputs"]
    inputs = [key for key in inputs if files.split_of(key) == "test"] or inputs
    if len(inputs) != 1:
        raise UserError(
            f"input={file} has {', '.join(keys) or 'no arrays'}. Save the examples alone, "
            "or as x_test."
        )
    return npz.read(file, inputs[0])


def _from_table(
    file: Path, like: Inputs, trained: Encoding | None, options: Mapping[str, Any]
) -> Unlabelled:
    encoding = trained or _numeric_encoding(fields_of(like)["inputs"])
    if (day_first := options.get("day_first")) is not None:
        columns = tuple(replace(column, day_first=day_first) for column in encoding.columns)
        encoding = replace(encoding, columns=columns)
    dialect = Dialect.of(options, encoding.missing_values)
    table = dialect.open_like(file, encoding)
    values = read_values(table, locate_columns(table, encoding), encoding)
    fields = {name: encoder(values) for name, encoder in encoding.encoders.items()}
    inputs = _checked_inputs(like, fields, f"input={file}")
    ids = {
        table.name(column) or "index": table.texts(column)
        for column in id_columns(table, encoding, options.get("id_column"))
    }
    return Unlabelled(Examples(inputs), {}, ids, table.notes, drift_warnings(values, encoding))


def _numeric_encoding(like: Preprocessing) -> Encoding:
    """Returns an encoding for a model of arrays or pixels, with a number column for each value.

    Columns are matched by name if the model knows their names.
    """
    names = unique_names(like.columns) or map(str, range(math.prod(like.stored_shape)))
    columns = tuple(Column(name, position=index, fill=None) for index, name in enumerate(names))
    return Encoding(columns, bool(like.columns))
