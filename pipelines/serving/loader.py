"""MLflow's way into a Ropeway model: arrays or image files in, every class's probability out."""

import base64
import binascii
import io
import json
import math
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
from safetensors.numpy import load_file

from ropeway.pipelines.data.readers import pictures


class Model:
    def __init__(self, folder: Path) -> None:
        self._facts = json.loads((folder / "model.json").read_text(encoding="utf-8"))
        self._shape = tuple(self._facts["stored_shape"])
        self._cpu = jax.local_devices(backend="cpu")[0]
        self._weights = jax.device_put(load_file(folder / "weights.safetensors"), self._cpu)
        program = jax.export.deserialize(bytearray((folder / "forward.stablehlo").read_bytes()))
        self._forward = jax.jit(program.call)

    def predict(self, model_input: np.ndarray, params: Any = None) -> pd.DataFrame:
        """Each example is an array of stored values, or an image file as bytes or in base64."""
        examples = (jax.device_put(self._example(x)[None], self._cpu) for x in model_input)
        rows = [self._forward(self._weights, example) for example in examples]
        names = self._facts["class_names"]
        return pd.DataFrame(np.array(rows, np.float64).reshape(-1, len(names)), columns=names)

    def _example(self, given: Any) -> np.ndarray:
        if isinstance(given, str | bytes):
            return self._image(given)
        values = np.asarray(given, np.float32)
        if np.squeeze(values).shape not in (
            np.squeeze(np.empty(self._shape)).shape,
            (math.prod(self._shape),),
        ):
            raise ValueError(
                f"An example has the shape {values.shape}, and the model reads {self._shape}."
            )
        return values.reshape(self._shape)

    def _image(self, content: str | bytes) -> np.ndarray:
        if len(self._shape) != 3 or self._shape[2] not in (1, 3):
            raise ValueError(f"The model reads arrays of the shape {self._shape}, not image files.")
        try:
            file = io.BytesIO(base64.b64decode(content) if isinstance(content, str) else content)
            image = pictures.decode(file, pictures.Layout(*self._shape, self._facts["fit"]))
        except (binascii.Error, pictures.Unreadable) as error:
            raise ValueError(
                f"An image cannot be read: {error}. Send a file, in base64."
            ) from error
        return image * np.float32(self._facts["max_value"] / 255)


def _load_pyfunc(path: str) -> Model:
    return Model(Path(path))
