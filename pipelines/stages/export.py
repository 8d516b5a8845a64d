"""`pipeline=export`, which writes a run's model for ONNX Runtime, transformers and PEFT."""

import json
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import ClassVar

import jax
import numpy as np
from safetensors.numpy import save_file

from ropeway.devices.agreement import TOLERANCES, relative_error
from ropeway.devices.target import Tree, on_host, size_in_bytes
from ropeway.errors import RunFailed, UserError
from ropeway.models.pytorch.layers import affine_output
from ropeway.pipelines.data.fields.field import to_json
from ropeway.pipelines.data.fields.sampling import CHUNK
from ropeway.pipelines.data.fields.values import map_fields, shapes_text
from ropeway.pipelines.data.readers.texts import tokenizer_files
from ropeway.pipelines.reports import terminal
from ropeway.pipelines.serving import runtime
from ropeway.pipelines.stages.loading import open_trained, require_from_run
from ropeway.pipelines.system.array_files import Staging
from ropeway.pipelines.system.cache import Cache
from ropeway.pipelines.tasks.regression import Regression
from ropeway.pipelines.tracking.run import Run
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.trained import peft, transformers_folder
from ropeway.pipelines.trained.blueprint import Blueprint
from ropeway.pipelines.trained.pretrained import PUBLISHED
from ropeway.pipelines.trained.probe import ROWS, noise
from ropeway.pipelines.trained.torch_layout import to_torch
from ropeway.pipelines.training.evaluation import predict
from ropeway.pipelines.training.network import Network
from ropeway.pipelines.training.state import Arrays, Weights
from ropeway.ranges import Positive

FORMAT = 4
_INPUTS_PACKAGE, _TRANSFORMERS = "model_inputs", "transformers"
_ADAPTER, _STATE_DICT = "adapter", "state_dict.safetensors"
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
        self._source, blueprint = store.find_weights(from_run), self.trained.blueprint
        self.tolerance, plain = tolerance or TOLERANCES["fp32"], replace(blueprint, lora=None)
        self.network, self.task = plain.make_network("fp32"), plain.make_task()
        self.for_transformers = transformers_folder.can_write(self.network)
        self._is_large = (size := size_in_bytes(self.network.shapes)) > _LARGEST_ONNX
        too_large = (
            f"weights take {size / 1e9:.1f} GB, and an ONNX file has room for "
            f"{_LARGEST_ONNX / 1e9:g}"
        )
        if self._is_large and not (self.for_transformers or blueprint.graph):
            raise UserError(f"The {too_large}.")
        self.onnx_bytes = b""
        try:
            formats = [self._translate(plain)] if onnx and not self._is_large else []
        except UserError as error:
            if not blueprint.graph:
                raise
            raise UserError(f"{error} pipeline.onnx=false writes only the state dict.") from error
        if self.for_transformers:
            formats += [
                "a folder for transformers",
                *["the adapter for PEFT"] * bool(blueprint.lora and not blueprint.schema.text),
            ]
        formats += ["a state dict for PyTorch"] * bool(blueprint.graph)
        if not formats:
            raise UserError(
                "pipeline.onnx=false leaves nothing to export for this model. Unset it."
            )
        formats += [f"no ONNX, as the {too_large}"] * (onnx and self._is_large)
        note = "; adapters merged in" * bool(blueprint.lora)
        self.plan = {"weights": f"{self.trained.origin}{note}", "format": "; ".join(formats)}

    @cached_property
    def weights(self) -> Weights:
        """The weights in float32, with any adapters merged in."""
        return self.trained.merged().weights(self.network)

    def _translate(self, blueprint: Blueprint) -> str:
        """Translates the model into `onnx_bytes`, and returns a description for the plan."""
        from ropeway.devices.onnx import model as onnx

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
        results = {} if self._is_large else self._check(run)
        if self.onnx_bytes:
            self._log_onnx(run)
        if self.for_transformers:
            self._log_folders(run)
        if self.trained.blueprint.graph:
            with run.artifact(_STATE_DICT) as file:
                arrays = to_torch(self._in_the_labels_units(), self.network).items()
                save_file({name: x.copy() for name, x in arrays}, file, {"format": "pt"})
            terminal.say(f"The state dict for PyTorch is {file}")
        return results

    def _in_the_labels_units(self) -> Arrays:
        """Returns an imported model's arrays, with a regression's scale in the last layer."""
        arrays, graph, task = self.weights.arrays, self.trained.blueprint.graph, self.task
        if not (graph and type(task) is Regression and (layer := affine_output(graph))):
            return arrays
        kernel, bias = f"{layer}.kernel", f"{layer}.bias"
        return arrays | {
            kernel: arrays[kernel] * task.std,
            bias: arrays[bias] * task.std + task.mean,
        }

    def _check(self, run: Run) -> dict[str, float]:
        """Compares what is going to be written with the model as it was trained."""
        blueprint = self.trained.blueprint
        inputs = noise(blueprint.schema)
        if blueprint.schema.language:  # a long window's logits take gigabytes
            inputs = inputs[:, : None if self.onnx_bytes else CHUNK]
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
        return results

    def _log_folders(self, run: Run) -> None:
        trained, tags = self.trained, self._source.tags
        blueprint, staging = trained.blueprint, Staging(run.journal.folder)
        with run.artifact(_TRANSFORMERS) as folder:
            arrays = trained.merged(blueprint.base_dtype, staging).arrays
            transformers_folder.write(folder, self.network, arrays, blueprint)
        terminal.say(f"The folder for transformers is {folder}")
        if not blueprint.lora or blueprint.schema.text:
            return
        with run.artifact(_ADAPTER) as folder:
            base, revision = tags.get("pretrained.origin", ""), tags.get("pretrained.revision")
            if tags.get("pretrained.format") != PUBLISHED:  # no name stands for those weights
                base, revision = str(folder / peft.BASE_FOLDER), None
                frozen = trained.base.weights.arrays
                transformers_folder.write(Path(base), self.network, frozen, blueprint)
            base = base.partition("@")[0] if revision else base
            peft.write(folder, self.network, trained.arrays, blueprint.lora, base, revision)
            if language := blueprint.schema.language:
                tokenizer_files.write_for_generating(folder, language.tokenizer)
        terminal.say(f"The adapter for PEFT is {folder}, and its base is {base}")

    def _predictions(self, network: Network, weights: Weights, inputs: Tree) -> Tree:
        with on_host():
            return jax.device_get(jax.jit(partial(predict, network, self.task))(weights, inputs))

    def _log_onnx(self, run: Run) -> None:
        with run.artifact(self.outputs["onnx"]) as file:
            file.write_bytes(self.onnx_bytes)
        terminal.say(f"ONNX Runtime agrees with the model. The file is {file}")
        with run.artifact(_INPUTS_PACKAGE) as folder:
            runtime.write(folder)
        if (text := self.trained.blueprint.schema.text) and text.tokenizer:
            run.text(tokenizer_files.DEFINITION, text.tokenizer.definition)
        terminal.say(f"Beside it, {folder.name}.prepare makes its inputs from your own data.")


def _first(inputs: Tree, count: int) -> Tree:
    return map_fields(lambda x: x[:count], inputs)


def _error(found: np.ndarray, expected: np.ndarray) -> float:
    """Returns the relative error of floats, or the fraction of integers that differ beyond ties."""
    if expected.dtype.kind == "f":
        return relative_error(found, expected)
    return max(0.0, float(np.mean(found != expected)) - _NEAR_TIES)
