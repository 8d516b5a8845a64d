"""Tasks that predict what is inside a model: the input of its head, or some layers' outputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from ropeway.errors import UserError
from ropeway.pipelines.tasks.task import Task
from ropeway.pipelines.training.interception import calls_during

EMBEDDING = "embedding"


@dataclass(eq=False)
class _OfLayers(Task):
    paths: Sequence[str]

    def losses(self) -> dict[str, Any]:
        raise TypeError(f"{type(self).__name__} only predicts")


class LayerOutputs(_OfLayers):
    """Predicts the output [batch, features] of each of these layers, by its path."""

    def predict(self, model: Any, inputs: Any) -> dict[str, jax.Array]:
        calls = calls_during(model, self.paths, inputs)
        return {call.path: call.output.astype(jnp.float32) for call in calls}


class Embedding(_OfLayers):
    """Predicts the vector [batch, features] that the first of a head's layers is given.

    If that is a map or a sequence, the vector is its mean over the positions.
    """

    def predict(self, model: Any, inputs: Any) -> dict[str, jax.Array]:
        given = [x for call in calls_during(model, self.paths, inputs) for x in call.arguments]
        if not (given and isinstance(x := given[0], jax.Array)):
            raise UserError(
                "The model has no head that is given one array. Make that a layer named `head`."
            )
        return {EMBEDDING: x.astype(jnp.float32).reshape(len(x), -1, x.shape[-1]).mean(axis=1)}
