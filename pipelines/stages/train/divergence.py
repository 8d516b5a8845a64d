"""`debug=nans`, which finds the operation and the layer where a diverging run's NaN began."""

import math
import operator
from collections.abc import Iterator
from dataclasses import replace

import jax
import numpy as np

from ropeway.devices.replicas import Replicas
from ropeway.devices.target import Tree
from ropeway.errors import Diverged
from ropeway.pipelines.data.splits import HostRows, Split
from ropeway.pipelines.training.batches import Batches
from ropeway.pipelines.training.events import Advanced, Event
from ropeway.pipelines.training.loop import require_finite
from ropeway.pipelines.training.losses import compute_losses, ratio_of
from ropeway.pipelines.training.nans import NanFinder, Origin
from ropeway.pipelines.training.programs import Trainer
from ropeway.pipelines.training.state import TrainState
from ropeway.pipelines.training.step import TrainStep, loss_gradient
from ropeway.pipelines.training.teachers import Lesson

_PARAMS_OUTPUT = 2  # the index of the parameters among the results of `loss_and_weights`
_NOT_REPRODUCED = (
    "Computed again by plain JAX on one device, all of it is finite. "
    "Check this device with pipeline=parity."
)


def with_nans_traced(
    events: Iterator[Event], trainer: Trainer, batches: Batches, validation: Split, lesson: Lesson
) -> Iterator[Event]:
    """Passes the loop's events on, and adds the origin of the NaN to a `Diverged` error.

    The loop must take one step per chunk, so that the state before the failing step is known.
    """
    step = replace(trainer.step, replicas=Replicas(1), rewrite=operator.call)
    state, last_finite_step = trainer.read(), -1
    try:
        for event in events:
            if isinstance(event, Advanced):
                if not (after := trainer.read()).weights.are_finite():
                    require_finite(math.nan, "A weight", event.step)
                state, last_finite_step = after, event.step
            yield event
    except Diverged as error:
        if error.step == last_finite_step:
            origin = _origin_in_validation(step, state, validation, batches.batch_size, lesson)
        else:
            origin = _origin_in_training(step, state, batches, error.step - 1)
        what = str(error).partition(". ")[0]
        where = _describe(origin, step) if origin else _NOT_REPRODUCED
        raise Diverged(f"{what}. {where}", error.step) from None


def _origin_in_training(
    step: TrainStep, state: TrainState, batches: Batches, taken: int
) -> Origin | None:
    """Repeats the step after `taken` steps, a microbatch at a time, to find its first NaN."""

    def loss_and_weights(arguments: Tree) -> Tree:
        state, step_inputs = arguments["state"], arguments["step_inputs"]
        gradients, forward = step.gradients(state, step_inputs, arguments["batch"])
        after = step.update(state, step_inputs, loss_gradient(gradients), forward.statistics)
        return forward.result["loss"], after.weights.statistics, after.weights.params

    step_inputs, batch = replace(batches, host_rows=HostRows()).chunk(range(taken, taken + 1))
    microbatches = [
        {"state": state}
        | jax.tree.map(operator.itemgetter(index), {"step_inputs": step_inputs, "batch": batch})
        for index in range(batches.microbatches)
    ]
    return next(filter(None, map(NanFinder(loss_and_weights, microbatches[0]), microbatches)), None)


def _origin_in_validation(
    step: TrainStep, state: TrainState, split: Split, size: int, lesson: Lesson
) -> Origin | None:
    """Repeats the validation, a batch at a time, to find its first NaN."""

    def loss(arguments: Tree) -> Tree:
        taught = replace(lesson, held=state.teachers)
        losses = compute_losses(
            step.network, step.task, arguments["weights"], arguments["batch"], lesson=taught
        ).result
        return (list(map(ratio_of, losses.means["loss"])),)

    weights = step.eval_weights(state)

    def arguments_at(start: int) -> Tree:
        return {"weights": weights, "batch": split.take((start + np.arange(size)) % len(split))}

    every_batch = map(arguments_at, range(0, len(split), size))
    return next(filter(None, map(NanFinder(loss, arguments_at(0)), every_batch)), None)


def _describe(origin: Origin, step: TrainStep) -> str:
    value = "NaN" if origin.is_nan else "infinity"
    if origin.is_argument:
        return f"The first {value} is in {origin.operation}, before anything is computed."
    others = {
        "model": "the model itself, outside its layers",
        "loss": "the loss",
        "optimizer": "the optimizer",
        "preprocessing": "the preprocessing",
    }
    places = others | {
        path: f"the layer {path} ({kind.__name__})"
        for path, kind in step.network.kinds.items()
        if path
    }
    place = places.get(scope := origin.innermost(places) or "", "the step")
    if origin.output == _PARAMS_OUTPUT and scope != "optimizer":
        place = f"the gradient of {place}"
    line = f", at {origin.line}" if origin.line else ""
    advice = "" if origin.is_nan else " If values only grew too large, lower optimizer.lr."
    return f"The first {value} comes from {origin.operation} in {place}{line}.{advice}"
