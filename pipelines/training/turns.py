"""A step for a task with several losses, each of which trains its own layers in turn."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import optax

from ropeway.devices.target import Tree
from ropeway.pipelines.data.splits import Batch
from ropeway.pipelines.training.state import Arrays, StepInputs, TrainState
from ropeway.pipelines.training.step import Metrics, TrainStep
from ropeway.pipelines.training.trainable import Trainable


@dataclass(frozen=True, eq=False)
class Turn:
    """The layers that one loss trains, and its optimizer."""

    trainable: Trainable
    optimizer: optax.GradientTransformationExtraArgs


@dataclass(frozen=True, eq=False, kw_only=True)
class StepInTurns(TrainStep):
    """A plain step for each loss, on the same batch. Each begins with the weights of the last.

    Its own `optimizer` is `all_at_once(turns)`, which gives the state its shape.
    """

    turns: Mapping[str, Turn]  # by the name of the loss

    def __call__(
        self, state: TrainState, step_inputs: StepInputs, batch: Batch
    ) -> tuple[TrainState, Metrics]:
        common: dict[str, Any] = {x.name: getattr(self, x.name) for x in fields(TrainStep)}
        metrics: Metrics = {}
        statistics = state.weights.statistics
        for name, turn in self.turns.items():
            step = replace(TrainStep(**common | vars(turn)), loss=name, ema=None)
            weights = state.weights._replace(statistics=statistics)  # they change once in a step
            before = state._replace(weights=weights, optimizer=state.optimizer[name])
            after, found = step(before, step_inputs, batch)
            state = after._replace(optimizer=state.optimizer | {name: after.optimizer})
            if "grad_norm" in found:
                metrics[f"{name}_grad_norm"] = found.pop("grad_norm")
            metrics = found | metrics | {name: found[name]}
        return self.averaged(state, step_inputs), metrics


def all_at_once(turns: Mapping[str, Turn]) -> optax.GradientTransformationExtraArgs:
    """Returns the optimizer that has each turn's state, and adds up their updates."""

    def init(params: Arrays) -> Tree:
        return {name: x.optimizer.init(x.trainable.select(params)) for name, x in turns.items()}

    def update(gradients: Tree, state: Tree, params: Tree = None, **values: Tree) -> Tree:
        total, states = optax.tree.zeros_like(params), {}
        for name, turn in turns.items():
            own, old = map(turn.trainable.select, (gradients, params))
            updates, states[name] = turn.optimizer.update(own, state[name], old, **values)
            total |= {key: total[key] + x for key, x in updates.items()}
        return total, states

    return optax.GradientTransformationExtraArgs(init, update)
