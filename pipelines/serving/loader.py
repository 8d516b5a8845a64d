"""The loader that MLflow calls for a Ropeway model, which maps new examples to predictions."""

import json
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from mlflow.exceptions import MlflowException
from safetensors.numpy import load_file

from ..data.fields.classes import DECISION
from ..data.fields.field import from_json
from .inputs import encode

_BATCH_SIZES = (1, 8, 64, 512)  # a batch is padded to one of these, as each size is compiled once
_BATCH_VALUES = 2**21  # the most input values in a batch of more than one example


class BadInput(MlflowException, ValueError):
    """The error for examples that do not fit. MLflow's server hides other errors' messages."""


class Model:
    """The exported forward pass with its weights, on the CPU."""

    def __init__(self, folder: Path) -> None:
        facts = json.loads((folder / "model.json").read_text(encoding="utf-8"))
        self._schema, self._columns = from_json(facts["schema"]), facts["answer_columns"]
        self._cpu = jax.local_devices(backend="cpu")[0]
        self._weights = read_weights(folder, program := read_program(folder))
        self._forward = jax.jit(program.call)
        self._empty = jax.tree.unflatten(
            program.out_tree, [np.empty((0, *x.shape[1:]), x.dtype) for x in program.out_avals]
        )

    def predict(
        self, model_input: object, params: object = None
    ) -> pd.DataFrame | dict[str, np.ndarray]:
        """Returns a table if the task names its columns, and otherwise a dict of arrays."""
        try:
            fields = encode(model_input, self._schema)
        except ValueError as error:
            raise BadInput.invalid_parameter_value(str(error)) from None
        arrays = jax.tree.map(lambda *x: np.concatenate(x), self._empty, *self._batches(fields))
        if not (columns := self._columns):
            return arrays
        tables = [pd.DataFrame(self._cells(k, arrays[k]), columns=x) for k, x in columns.items()]
        return pd.concat(tables, axis=1)

    def _cells(self, name: str, values: np.ndarray) -> np.ndarray:
        if name == DECISION and self._schema.class_names:
            return np.array(self._schema.class_names, object)[values]
        return values.astype(float if values.dtype.kind == "f" else int)

    def _batches(self, fields: dict[str, np.ndarray]) -> list[dict[str, np.ndarray]]:
        """Returns the predictions for each batch. A short batch is padded by repeating its rows."""
        count = len(next(iter(fields.values())))
        row_size = sum(x[:1].size for x in fields.values())
        sizes = [size for size in _BATCH_SIZES if size == 1 or size * row_size <= _BATCH_VALUES]
        batches = []
        for start in range(0, count, sizes[-1]):
            real = min(count - start, sizes[-1])
            padded = next(size for size in sizes if size >= real)
            rows = start + np.arange(padded) % real
            batch = {name: jax.device_put(x[rows], self._cpu) for name, x in fields.items()}
            is_dict = isinstance(self._schema.preprocessing, dict)
            answer = self._forward(self._weights, batch if is_dict else batch["inputs"])
            batches.append({name: np.asarray(x)[:real] for name, x in answer.items()})
        return batches


def read_program(folder: Path) -> jax.export.Exported:
    """Returns the model's compiled function."""
    return jax.export.deserialize(bytearray((folder / "forward.stablehlo").read_bytes()))


def read_weights(folder: Path, program: jax.export.Exported) -> dict[str, jax.Array]:
    """Returns the model's arrays on the CPU, in the types that the program takes."""
    (wanted, *_), _ = jax.tree.unflatten(program.in_tree, program.in_avals)
    arrays: dict[str, np.ndarray] = {}
    for file in folder.glob("*.safetensors"):  # the weights, and any base under adapters
        arrays |= {k: x.astype(wanted[k].dtype, copy=False) for k, x in load_file(file).items()}
    return jax.device_put(arrays, jax.local_devices(backend="cpu")[0])


def _load_pyfunc(path: str) -> Model:
    return Model(Path(path))
