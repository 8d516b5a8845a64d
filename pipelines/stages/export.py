"""A run's model as ONNX, checked against the model itself."""

import json
from dataclasses import asdict
from typing import ClassVar

import jax
import numpy as np

from ropeway.devices.agreement import TOLERANCES, relative_error
from ropeway.devices.onnx import model as onnx
from ropeway.devices.runtime import on_host
from ropeway.errors import RunFailed, shape_text
from ropeway.pipelines import terminal
from ropeway.pipelines.stages.loading import fetch_weights, required
from ropeway.pipelines.tracking.run import Run
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.training import weights_file
from ropeway.ranges import Positive

FORMAT = 1
_CHECKED_BATCHES = (1, 4)  # neither is one that the graph was traced with


class Export:
    outputs: ClassVar = {"onnx": "model.onnx"}

    def __init__(self, *, tolerance: Positive | None, from_run: str | None, store: Store) -> None:
        from_run = required(from_run)
        stored = fetch_weights(store, from_run)
        self.network = network = stored.network("fp32")
        self.weights, self.tolerance = stored.weights(network), tolerance or TOLERANCES["fp32"]
        facts = {
            "format": FORMAT,
            "class_names": network.class_names,
            "preprocessing": asdict(network.preprocessing),
            "weights_sha256": weights_file.sha256(self.weights),
        }
        self.content = onnx.serialized(
            lambda inputs: self._outputs(self.weights, inputs),
            network.preprocessing.stored_shape,
            {"ropeway": json.dumps(facts)},
        )
        shape = shape_text(network.preprocessing.stored_shape)
        self.plan = {
            "weights": str(store.find(from_run)),
            "format": f"ONNX, opset {onnx.OPSET}; inputs batch×{shape}",
        }

    def _outputs(self, weights: weights_file.Weights, inputs: jax.Array) -> dict[str, jax.Array]:
        logits = self.network.apply(weights, inputs).logits
        return {"logits": logits, "probabilities": jax.nn.softmax(logits)}

    def run(self, run: Run) -> dict[str, float]:
        inputs = self._examples(max(_CHECKED_BATCHES))
        with on_host():
            expected = jax.device_get(jax.jit(self._outputs)(self.weights, inputs))
        infer = onnx.runner(self.content)
        error = max(
            relative_error(found, expected[name][:size])
            for size in _CHECKED_BATCHES
            for name, found in infer(inputs[:size]).items()
        )
        run.metrics(results := {"export/error": error})
        if error > self.tolerance:
            raise RunFailed(
                f"ONNX Runtime's results differ from the model's by {error:.1e} "
                f"(pipeline.tolerance {self.tolerance:g}), so the file is not logged."
            )
        with run.artifact(self.outputs["onnx"]) as file:
            file.write_bytes(self.content)
        terminal.say(f"ONNX Runtime agrees with the model. The file is {file}")
        return results

    def _examples(self, count: int) -> np.ndarray:
        """Noise with the training data's mean and spread, so that the data need not be here."""
        like = self.network.preprocessing
        mean, std = (
            x if len(x) == like.stored_shape[-1] else np.mean(x) for x in (like.mean, like.std)
        )
        noise = np.random.RandomState(0).normal(mean, std, (count, *like.stored_shape))
        return (noise * like.max_value).astype(np.float32)
