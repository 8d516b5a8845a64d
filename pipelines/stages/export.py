"""A run's model as ONNX, checked against the model itself."""

import json
from dataclasses import asdict
from typing import ClassVar

import jax
import numpy as np

from ropeway.devices.agreement import TOLERANCES, relative_error
from ropeway.devices.onnx import model as onnx
from ropeway.devices.target import Tree, on_host
from ropeway.errors import RunFailed
from ropeway.pipelines import terminal
from ropeway.pipelines.assembly import make_network, make_task
from ropeway.pipelines.cache import Cache
from ropeway.pipelines.data.preprocessing import Preprocessing, stored_inputs
from ropeway.pipelines.data.source import map_fields
from ropeway.pipelines.data.splits import shapes_text
from ropeway.pipelines.serving import portable
from ropeway.pipelines.stages.loading import fetch_weights, required
from ropeway.pipelines.tracking.run import Run
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.training.evaluation import predict
from ropeway.pipelines.weights import weights_file
from ropeway.ranges import Positive

FORMAT = 3  # format 1 had no task, no label names and one array of inputs; format 2 had no table
_INPUTS_PACKAGE = "model_inputs"
_CHECKED_BATCHES = (1, 4)  # neither is one that the graph was traced with
_NEAR_TIES = 1e-3  # the share of whole-numbered predictions that rounding may change


class Export:
    """The stage that writes a task's predictions as an ONNX file."""

    outputs: ClassVar = {"onnx": "model.onnx"}

    def __init__(
        self, *, tolerance: Positive | None, from_run: str | None, store: Store, cache: Cache
    ) -> None:
        from_run = required(from_run)
        stored = fetch_weights(store, cache, from_run)
        header, like = stored.header, stored.header.preprocessing
        self.network, self.task = make_network(header, "fp32"), make_task(header)
        self.weights, self.tolerance = stored.weights(self.network), tolerance or TOLERANCES["fp32"]
        facts = {
            "format": FORMAT,
            "task": header.task.target,
            "class_names": header.class_names,
            "label_names": header.label_names,
            "preprocessing": map_fields(asdict, like),
            "table": header.table and asdict(header.table),
            "weights_sha256": weights_file.sha256(self.weights),
        }
        self.content = onnx.serialized(
            lambda inputs: predict(self.network, self.task, self.weights, inputs),
            stored_inputs(like, 1),
            {"ropeway": json.dumps(facts)},
        )
        shapes = shapes_text(map_fields(lambda x: ("batch", *x.stored_shape), like))
        self.plan = {
            "weights": str(store.find(from_run)),
            "format": f"ONNX, opset {onnx.OPSET}; inputs {shapes}",
        }

    def run(self, run: Run) -> dict[str, float]:
        inputs = map_fields(_examples, self.network.preprocessing)
        with on_host():
            forward = jax.jit(lambda *arguments: predict(self.network, self.task, *arguments))
            expected = jax.device_get(forward(self.weights, inputs))
        infer = onnx.runner(self.content)
        error = max(
            _error(found, expected[name][:size])
            for size in _CHECKED_BATCHES
            for name, found in infer(_first(inputs, size)).items()
        )
        run.metrics(results := {"export/error": error})
        if error > self.tolerance:
            raise RunFailed(
                f"ONNX Runtime's results differ from the model's by {error:.1e} "
                f"(pipeline.tolerance {self.tolerance:g}), so the file is not logged."
            )
        with run.artifact(self.outputs["onnx"]) as file:
            file.write_bytes(self.content)
        with run.artifact(_INPUTS_PACKAGE) as folder:
            portable.write_package(folder, portable.FOR_INPUTS)
        terminal.say(f"ONNX Runtime agrees with the model. The file is {file}")
        terminal.say(f"Beside it, {folder.name}.prepare makes its inputs from tables or images.")
        return results


def _examples(like: Preprocessing) -> np.ndarray:
    """Noise with the training data's mean and spread, so that the data need not be here."""
    shape, random = (max(_CHECKED_BATCHES), *like.stored_shape), np.random.RandomState(0)
    if np.dtype(like.dtype).kind != "f":  # 0 and 1 are valid as tokens and as masks
        return (random.uniform(size=shape) < 0.8).astype(like.dtype)
    has_same_axes = like.stored_shape[-1:] == like.input_shape[-1:]
    mean, std = (
        like.along_features(x) if has_same_axes else np.mean(x) for x in (like.mean, like.std)
    )
    return (random.normal(mean, std, shape) * like.max_value).astype(np.float32)


def _first(inputs: Tree, count: int) -> Tree:
    return map_fields(lambda x: x[:count], inputs)


def _error(found: np.ndarray, expected: np.ndarray) -> float:
    if expected.dtype.kind == "f":
        return relative_error(found, expected)
    return max(0.0, float(np.mean(found != expected)) - _NEAR_TIES)
