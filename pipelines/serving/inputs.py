"""Converts tables, image files or arrays to the inputs of a served or exported model."""

import base64
import binascii
import io
import math
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ropeway.pipelines.data.readers import pictures
from ropeway.pipelines.data.tables import frames


def prepare(examples: Any, facts: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Returns a model's inputs by name. `facts` is the entry `ropeway` of its ONNX metadata.

    For a model trained on a table, `examples` is a DataFrame or a list of records. For other models
    it holds arrays, or image files as paths, bytes or base64. A model with several inputs takes a
    dict with the examples of each input.
    """
    if facts["table"]:
        inputs, notes = frames.encode(examples, facts["table"])
        for note in notes:
            warnings.warn(note, stacklevel=2)
        return inputs
    if "stored_shape" in (fields := facts["preprocessing"]):
        return {"inputs": _batch(examples, fields)}
    if not isinstance(examples, Mapping) or not fields.keys() <= examples.keys():
        raise ValueError(f"The model reads a dict with {', '.join(fields)}.")
    inputs = {name: _batch(examples[name], like) for name, like in fields.items()}
    if len({len(x) for x in inputs.values()}) > 1:
        raise ValueError("Each of the inputs needs the same number of examples.")
    return inputs


def _batch(examples: Any, like: Mapping[str, Any]) -> np.ndarray:
    """Returns one input's examples as an array, in the shape and type that `like` describes."""
    shape, are_arrays = tuple(like["stored_shape"]), []
    values = np.empty((len(examples), *shape))
    # An example may also come flat, or with other axes of length 1.
    shapes = tuple(side for side in shape if side != 1), (math.prod(shape),)
    for row, example in enumerate(examples):
        is_file = isinstance(example, str | bytes | Path)
        array = _image(example, like) if is_file else np.asarray(example, float)
        if np.squeeze(array).shape not in shapes:
            raise ValueError(
                f"An example has the shape {array.shape}, and the model reads {shape}."
            )
        values[row] = array.reshape(shape)
        are_arrays.append(not is_file)
    if len(shape) == 3 and like["kind"] != "features":
        try:
            pictures.check_range(values[are_arrays], like["max_value"], np.mean(like["mean"]))
        except ValueError as error:
            raise ValueError(f"The images have {error}") from None
    converted = values.astype(like["dtype"])
    if converted.dtype.kind != "f" and (converted != values).any():
        raise ValueError(f"An example has values that are not {like['dtype']}.")
    return converted


def _image(content: str | bytes | Path, like: Mapping[str, Any]) -> np.ndarray:
    """Decodes an image file.

    A `str` is always base64 and never a path, so that a request cannot name a file on the server.
    """
    shape = tuple(like["stored_shape"])
    if len(shape) != 3 or shape[2] not in (1, 3):
        raise ValueError(f"The model reads arrays of the shape {shape}, not image files.")
    image_format = pictures.ImageFormat(shape[0], shape[1], shape[2], like["fit"], like["levels"])
    try:
        content = base64.b64decode(content) if isinstance(content, str) else content
        file = str(content) if isinstance(content, Path) else io.BytesIO(content)
        image = pictures.decode(file, image_format)
    except (binascii.Error, pictures.Unreadable) as error:
        raise ValueError(f"An image cannot be read: {error}. Send a file, in base64.") from error
    return image * np.float32(like["max_value"] / 255)
