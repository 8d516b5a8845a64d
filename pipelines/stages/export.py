"""`pipeline=export`, which writes a run's model as ONNX and as a folder for transformers."""

import json
from functools import partial
from typing import ClassVar

import jax
import numpy as np

from ropeway.devices.agreement import TOLERANCES, relative_error
from ropeway.devices.target import Tree, on_host, size_in_bytes
from ropeway.errors import RunFailed, UserError
from ropeway.pipelines import terminal
from ropeway.pipelines.cache import Cache
from ropeway.pipelines.data.fields.field import to_json
from ropeway.pipelines.data.fields.values import map_fields, shapes_text
from ropeway.pipelines.serving import runtime
from ropeway.pipelines.stages.loading import open_trained, require_from_run
from ropeway.pipelines.tracking.run import Run
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.trained import transformers_folder
from ropeway.pipelines.trained.blueprint import Blueprint
from ropeway.pipelines.trained.probe import ROWS, noise
from ropeway.pipelines.training.evaluation import predict
from ropeway.pipelines.training.network import Network
from ropeway.pipelines.training.state import Weights
from ropeway.ranges import Positive

FORMAT = 4
_INPUTS_PACKAGE, _TRANSFORMERS = "model_inputs", "transformers"
_LARGEST_ONNX = 2e9  # bytes of weights, as the format's limit is 2 GiB
_CHECKED_BATCHES = (1, ROWS)  # batch sizes that the graph was not traced with
_NEAR_TIES = 1e-3  # the fraction of integer predictions that rounding may change


class Export:
    """The stage that exports a model with any adapters merged in, and checks the result."""

    outputs: ClassVar = {"onnx": "model.onnx"}

    def __init__(
        self,
        *,
        tolerance: Positive | None,
        from_run: str | None,
        store: Store,
        cache: Cache,
        onnx: bool = True,
    ) -> None:
        from_run = require_from_run(from_run)
        self.trained = open_trained(store, cache, from_run)
        merged, self.tolerance = self.trained.merged(), tolerance or TOLERANCES["fp32"]
        self.network, self.weights = merged.built("fp32")
        self.task, self.onnx_bytes = merged.blueprint.make_task(), b""
        self.for_transformers = transformers_folder.can_write(self.network)
        formats = [self._translate(merged.blueprint)] if onnx else []
        if self.for_transformers:
            formats.append("a folder for transformers")
        if not formats:
            raise UserError(
                "pipeline.onnx=false leaves nothing to export for this model. Unset it."
            )
        note = "" if merged is self.trained else "; adapters merged in"
        self.plan = {"weights": f"{merged.origin}{note}", "format": "; ".join(formats)}

    def _translate(self, blueprint: Blueprint) -> str:
        """Translates the model into `onnx_bytes`, and returns a description for the plan."""
        from ropeway.devices.onnx import model as onnx

        if (size := size_in_bytes(self.weights)) > _LARGEST_ONNX:
            raise UserError(
                f"The weights take {size / 1e9:.1f} GB, and an ONNX file has room for "
                f"{_LARGEST_ONNX / 1e9:g}." + " Add pipeline.onnx=false." * self.for_transformers
            )
        schema, like = blueprint.schema, blueprint.schema.preprocessing
        facts = {
            "format": FORMAT,
            "task": blueprint.task.target,
            "class_names": schema.class_names,
            "label_names": schema.label_names,
            "schema": to_json(schema),
            "weights_sha256": self.trained.sha256,
        }
        self.onnx_bytes = onnx.serialized(
            lambda arrays, x: predict(self.network, self.task, self.weights.with_values(arrays), x),
            self.weights.arrays,
            self.network.stored_inputs(1),
            {"ropeway": json.dumps(facts)},
        )
        shapes = shapes_text(map_fields(lambda x: ("batch", *x.stored_shape), like))
        return f"ONNX, opset {onnx.OPSET}; inputs {shapes}"

    def run(self, run: Run) -> dict[str, float]:
        blueprint = self.trained.blueprint
        inputs = noise(blueprint.schema)
        unmerged = self.trained.built("fp32") if blueprint.lora else (self.network, self.weights)
        expected = self._predictions(*unmerged, inputs)
        if self.onnx_bytes:
            from ropeway.devices.onnx.model import runner

            infer, subject = runner(self.onnx_bytes), "ONNX Runtime's"
            answers = {size: infer(_first(inputs, size)) for size in _CHECKED_BATCHES}
        else:
            subject = "The merged weights'"
            answers = {max(_CHECKED_BATCHES): self._predictions(self.network, self.weights, inputs)}
        error = max(
            _error(found, expected[name][:size])
            for size, answer in answers.items()
            for name, found in answer.items()
        )
        run.metrics(results := {"export/error": error})
        if error > self.tolerance:
            raise RunFailed(
                f"{subject} results differ from the model's by {error:.1e} "
                f"(pipeline.tolerance {self.tolerance:g}), so the file is not logged."
            )
        if self.onnx_bytes:
            self._log_onnx(run)
        if self.for_transformers:
            with run.artifact(_TRANSFORMERS) as folder:
                tokenizer = blueprint.schema.task_arguments["tokenizer"]
                transformers_folder.write(folder, self.network, self.weights, tokenizer)
            terminal.say(f"The folder for transformers is {folder}")
        return results

    def _predictions(self, network: Network, weights: Weights, inputs: Tree) -> Tree:
        with on_host():
            return jax.device_get(jax.jit(partial(predict, network, self.task))(weights, inputs))

    def _log_onnx(self, run: Run) -> None:
        with run.artifact(self.outputs["onnx"]) as file:
            file.write_bytes(self.onnx_bytes)
        terminal.say(f"ONNX Runtime agrees with the model. The file is {file}")
        with run.artifact(_INPUTS_PACKAGE) as folder:
            runtime.write(folder)
        terminal.say(f"Beside it, {folder.name}.prepare makes its inputs from your own data.")


def _first(inputs: Tree, count: int) -> Tree:
    return map_fields(lambda x: x[:count], inputs)


def _error(found: np.ndarray, expected: np.ndarray) -> float:
    """Returns the relative error of floats, or the fraction of integers that differ beyond ties."""
    if expected.dtype.kind == "f":
        return relative_error(found, expected)
    return max(0.0, float(np.mean(found != expected)) - _NEAR_TIES)
