"""Makes the training step that an experiment's settings and its task describe."""

from dataclasses import replace
from typing import Any

import optax
from pydantic import ValidationError

from ropeway.conf.mistakes import invalid_value
from ropeway.conf.schema import Experiment, OptimizerConfig
from ropeway.devices.replicas import Replicas
from ropeway.devices.target import Rewrite
from ropeway.errors import UserError, suggest
from ropeway.pipelines.assembly.experiment import Assembly
from ropeway.pipelines.assembly.factories import make_optimizer
from ropeway.pipelines.training import optimizers
from ropeway.pipelines.training.step import TrainStep
from ropeway.pipelines.training.trainable import decayed_names, matching_names
from ropeway.pipelines.training.turns import StepInTurns, Turn, all_at_once


def make_step(
    assembly: Assembly, schedule: optax.Schedule, replicas: Replicas, rewrite: Rewrite
) -> TrainStep:
    """Returns the step for one loss, or the step in turns for several."""
    experiment, network, task = assembly.experiment, assembly.network, assembly.task
    settings: dict[str, Any] = {
        "schedule": schedule,
        "replicas": replicas,
        "rewrite": rewrite,
        "trainable": assembly.start.trainable,
        "ema": experiment.train.ema,
        "logs_grad_norm": experiment.train.log_grad_norm,
        "teachers": assembly.teachers,
    }
    for name in experiment.optimizers.keys() - task.turns.keys():
        fix = suggest(name, task.turns) if task.turns else "It has one loss, so use optimizer."
        raise UserError(f"optimizers.{name} is not among the task's turns. {fix}")
    if task.turns:
        if replicas.microbatches > 1:
            raise UserError(
                "train.accumulate does not apply to a task with several turns, as each must see "
                "the update of the one before. Set it to 1."
            )
        turns = _turns(assembly)
        step: TrainStep = StepInTurns(network, task, all_at_once(turns), **settings, turns=turns)
    else:
        optimizer = make_optimizer(experiment.optimizer, decayed_names(network))
        step = TrainStep(network, task, optimizer, **settings)
    setting = "a task's turns" if task.turns else experiment.model.lr_scale and "model.lr_scale"
    if setting and optimizers.eval_param_states(step.state_shapes().optimizer):
        raise UserError(
            f"{setting} does not apply to {experiment.optimizer.target}, which keeps weights of "
            "its own for evaluation. Unset it, or choose another optimizer."
        )
    return step


def _turns(assembly: Assembly) -> dict[str, Turn]:
    trainable, network = assembly.start.trainable, assembly.network
    trained, owner = {*trainable.select(network.shapes.params)}, type(assembly.task).__name__
    turns, reached = {}, set[str]()
    for name, layers in assembly.task.turns.items():
        patterns, known = [layers] if isinstance(layers, str) else layers, [*network.shapes.params]
        own = {x for each in patterns for x in matching_names(each, known, f"{owner}.turns")}
        if not own & trained:
            raise UserError(f"Every layer of the turn {name} is frozen. Freeze less.")
        optimizer = _optimizer(assembly.experiment, name, decayed_names(network))
        turns[name] = Turn(replace(trainable, idle=frozenset(trained - own)), optimizer)
        reached |= own
    if left_out := sorted(trained - reached):
        raise UserError(
            f"No turn of {owner} trains {left_out[0]}. Add it to one, or to model.freeze."
        )
    return turns


def _optimizer(
    experiment: Experiment, name: str, decayed: set[str]
) -> optax.GradientTransformationExtraArgs:
    """Returns one turn's optimizer, which is `optimizer` with the changes in `optimizers.NAME`."""
    usual, own, key = (
        experiment.optimizer,
        experiment.optimizers.get(name, {}),
        f"optimizers.{name}",
    )
    is_another = own.get("_target_", usual.target) != usual.target
    inherited = usual.model_dump(exclude={*usual.options} if is_another else None)
    try:
        config = OptimizerConfig.model_validate(inherited | own)
    except ValidationError as error:
        raise invalid_value(error, key) from error
    if config.lr and not usual.lr:
        raise UserError(f"{key}.lr follows the schedule of optimizer.lr, which is 0. Raise that.")
    optimizer = make_optimizer(config, decayed, key)

    def update(*arguments: Any, learning_rate: Any, weight_decay: Any) -> Any:
        return optimizer.update(
            *arguments,
            learning_rate=learning_rate * (config.lr / usual.lr if "lr" in own and usual.lr else 1),
            weight_decay=config.weight_decay if "weight_decay" in own else weight_decay,
        )

    return optax.GradientTransformationExtraArgs(optimizer.init, update)
