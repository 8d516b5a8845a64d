"""MLflow's way into a Ropeway model: arrays or image files in, the task's predictions out."""

import base64
import binascii
import io
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
from safetensors.numpy import load_file

from ropeway.pipelines.data.readers import pictures


class Model:
    """The exported forward pass with its weights, on the CPU."""

    def __init__(self, folder: Path) -> None:
        self._facts = json.loads((folder / "model.json").read_text(encoding="utf-8"))
        self._cpu = jax.local_devices(backend="cpu")[0]
        self._weights = jax.device_put(load_file(folder / "weights.safetensors"), self._cpu)
        program = jax.export.deserialize(bytearray((folder / "forward.stablehlo").read_bytes()))
        self._forward = jax.jit(program.call)
        self._empty = jax.tree.unflatten(
            program.out_tree, [np.empty((0, *x.shape[1:]), x.dtype) for x in program.out_avals]
        )

    def predict(self, model_input: Any, params: Any = None) -> Any:
        """A table where the task names columns, and else a dict of arrays.

        Each example is an array of stored values, or an image file as bytes or in base64.
        A model with several inputs takes a dict with the examples of each.
        """
        examples = (jax.device_put(x, self._cpu) for x in self._examples(model_input))
        rows = [self._forward(self._weights, example) for example in examples]
        arrays = jax.tree.map(lambda *x: np.concatenate(x), self._empty, *rows)
        if not (columns := self._facts["answer_columns"]):
            return arrays
        tables = [
            pd.DataFrame(x.astype(float if x.dtype.kind == "f" else int), columns=names)
            for x, names in zip(map(arrays.get, columns), columns.values(), strict=True)
        ]
        return pd.concat(tables, axis=1)

    def _examples(self, given: Any) -> list[Any]:
        """Each as a batch of one."""
        if (fields := self._facts.get("fields")) is None:
            return [_example(x, self._facts) for x in given]
        if not isinstance(given, Mapping) or not fields.keys() <= given.keys():
            raise ValueError(f"The model reads a dict with {', '.join(fields)}.")
        columns = [[_example(x, like) for x in given[name]] for name, like in fields.items()]
        return [dict(zip(fields, row, strict=True)) for row in zip(*columns, strict=True)]


def _example(given: Any, like: dict[str, Any]) -> np.ndarray:
    shape = tuple(like["stored_shape"])
    values = np.asarray(_image(given, like) if isinstance(given, str | bytes) else given, float)
    if np.squeeze(values).shape not in (np.squeeze(np.empty(shape)).shape, (math.prod(shape),)):
        raise ValueError(f"An example has the shape {values.shape}, and the model reads {shape}.")
    converted = values.astype(like["dtype"])
    if converted.dtype.kind != "f" and (converted != values).any():
        raise ValueError(f"An example has values that are no {like['dtype']}.")
    return converted.reshape(1, *shape)


def _image(content: str | bytes, like: dict[str, Any]) -> np.ndarray:
    shape = tuple(like["stored_shape"])
    if len(shape) != 3 or shape[2] not in (1, 3):
        raise ValueError(f"The model reads arrays of the shape {shape}, not image files.")
    try:
        file = io.BytesIO(base64.b64decode(content) if isinstance(content, str) else content)
        image = pictures.decode(
            file, pictures.ImageFormat(shape[0], shape[1], shape[2], like["fit"])
        )
    except (binascii.Error, pictures.Unreadable) as error:
        raise ValueError(f"An image cannot be read: {error}. Send a file, in base64.") from error
    return image * np.float32(like["max_value"] / 255)


def _load_pyfunc(path: str) -> Model:
    return Model(Path(path))
