"""A run's served program, used in place of the model's code once that code has changed."""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ropeway.devices.agreement import TOLERANCES
from ropeway.devices.target import on_host
from ropeway.pipelines.data.fields.preprocessing import Preprocessing
from ropeway.pipelines.data.fields.values import fields_of, map_fields
from ropeway.pipelines.migrations.weights import served_answer
from ropeway.pipelines.serving import package, text
from ropeway.pipelines.tasks.auto import BUILT_IN
from ropeway.pipelines.tasks.built_in import Inputs
from ropeway.pipelines.tasks.regression import Regression
from ropeway.pipelines.tasks.task import Task
from ropeway.pipelines.trained import probe
from ropeway.pipelines.trained.model import Trained
from ropeway.pipelines.training.network import Network
from ropeway.pipelines.training.state import Arrays, Weights
from ropeway.ranges import Precision

_CHECKED_TOKENS = 8


class Unsuited(Exception):
    """The error for a program whose predictions do not tell what the model's outputs were."""


def still_computed(program: jax.export.Exported, trained: Trained, precision: Precision) -> bool:
    """Returns whether today's code predicts for noise what a run's served program does."""
    network, task = trained.built(precision)[0], trained.blueprint.make_task()
    inputs = probe.noise(trained.blueprint.schema)
    inputs = inputs[:, :_CHECKED_TOKENS] if text.serves_text(task) else inputs
    with on_host():
        then, now = (
            probe.sketches_of(jax.jit(_predictor(each, task))(trained.arrays, inputs))
            for each in (program, package.exported(network, task, trained.blueprint))
        )
    return probe.agree(then, now, TOLERANCES[precision])


def as_network(
    program: jax.export.Exported, trained: Trained, task: Task
) -> tuple[Network, Weights]:
    """Returns a network that gives a task the model's outputs through the program, on a CPU."""
    preprocessing, names = trained.blueprint.schema.preprocessing, sorted(trained.arrays)
    if any(x.stored_shape != x.input_shape for x in fields_of(preprocessing).values()):
        # Resizing cannot be undone, so the task gets the inputs as they are stored. That is right
        # only for a task that passes them straight to the model.
        if trained.blueprint.task.target not in BUILT_IN.values():
            raise Unsuited("its task is given resized images")
        preprocessing = map_fields(_unchanged, preprocessing)
    predict = _predictor(program, task)

    class Replayed(nnx.Module):
        def __init__(self, _rngs: nnx.Rngs) -> None:
            arrays = (trained.arrays[name] for name in names)
            self.arrays = nnx.List([nnx.Variable(jnp.zeros(x.shape, x.dtype)) for x in arrays])

        def __call__(self, inputs: Inputs) -> jax.Array:
            arrays = {name: x[...] for name, x in zip(names, self.arrays, strict=True)}
            stored = jax.tree.map(Preprocessing.undone, preprocessing, inputs)
            return _outputs(predict(arrays, stored), task)

    by_index = {f"arrays.{index}": trained.arrays[name] for index, name in enumerate(names)}
    return (network := Network(Replayed, preprocessing)), network.shapes.with_values(by_index)


def _predictor(program: jax.export.Exported, task: Task) -> Callable[[Arrays, Inputs], Arrays]:
    """Returns a function from weights and stored inputs [rows, ...] to the program's answers."""

    def for_one(arrays: Arrays, example: Inputs) -> Arrays:
        answer = served_answer(program.call(arrays, jax.tree.map(lambda x: x[None], example)))
        return jax.tree.map(lambda x: x[0], answer)

    def token_by_token(arrays: Arrays, tokens: jax.Array) -> Arrays:
        def read(cache: text.Cache, token: jax.Array) -> tuple[text.Cache, jax.Array]:
            logits, cache = program.call(arrays, token[None, None], cache)
            return cache, logits[0]

        (wanted, _, shapes), _ = jax.tree.unflatten(program.in_tree, program.in_avals)
        arrays = {name: x.astype(wanted[name].dtype) for name, x in arrays.items()}
        empty = [jnp.zeros(x.shape, x.dtype) for x in shapes]
        return {"logits": jax.lax.scan(read, empty, tokens)[1]}

    each = token_by_token if text.serves_text(task) else for_one
    return lambda arrays, inputs: jax.lax.map(lambda example: each(arrays, example), inputs)


def _outputs(predictions: Arrays, task: Task) -> jax.Array:
    """Undoes a task's `predict`, and returns what the model gave it."""
    origin = type(task).predict
    if origin is Task.predict and predictions.keys() == {"outputs"}:
        return predictions["outputs"]
    if isinstance(task, Regression) and origin is Regression.predict:
        return (predictions["predictions"] - task.mean) / task.std
    if origin is Task.predict or not origin.__module__.startswith("ropeway."):
        raise Unsuited("it holds its task's predictions, and not the model's outputs")
    if "logits" in predictions:
        return predictions["logits"]
    return jnp.log(jnp.maximum(predictions["probabilities"], np.finfo(np.float32).tiny))


def _unchanged(like: Preprocessing) -> Preprocessing:
    return replace(like, input_shape=like.stored_shape, max_value=1.0, mean=(0.0,), std=(1.0,))
