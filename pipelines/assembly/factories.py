"""Functions that each make one object from its settings."""

from collections.abc import Callable
from typing import Any

import optax

from ropeway import arguments
from ropeway.conf.build import bind, bind_fully, bind_function, build, locate
from ropeway.conf.schema import (
    AugmentConfig,
    Component,
    Experiment,
    LoraConfig,
    OptimizerConfig,
    ScheduleConfig,
    TrainConfig,
)
from ropeway.devices.target import Tree
from ropeway.errors import UserError
from ropeway.pipelines.data.augmentation import Augmentation
from ropeway.pipelines.data.fields.schema import Schema
from ropeway.pipelines.data.fields.tokens import Tokens
from ropeway.pipelines.data.source import Source
from ropeway.pipelines.data.splits import Dataset
from ropeway.pipelines.tasks.auto import BUILT_IN, Auto
from ropeway.pipelines.tasks.task import Facts, Task
from ropeway.pipelines.tracking.goal import Goal, check_metric
from ropeway.pipelines.trained.blueprint import as_stored, build_task
from ropeway.pipelines.trained.pretrained import Pretrained
from ropeway.pipelines.training import optimizers
from ropeway.pipelines.training.rules import EarlyStopping, PlateauRule
from ropeway.pipelines.training.schedules import Plateau, after_warmup
from ropeway.pipelines.training.state import Arrays

_USUAL_OBJECTIVE = Component(_target_="optax.softmax_cross_entropy")


def task_class(task: Component) -> Any:
    """Returns the class that `task._target_` names, after checking its settings."""
    kind: Any = bind(task, "task").func
    if kind is not Auto and not (isinstance(kind, type) and issubclass(kind, Task)):
        raise UserError(
            f"task._target_={task.target} is not a subclass of ropeway.Task. Make it one."
        )
    if getattr(kind, "__abstractmethods__", None):
        raise UserError(f"task._target_={task.target} has no method `losses`. Add it.")
    return kind


def resolve_task(task: Component, data: Dataset) -> Component:
    """Returns the task's settings, with `task=auto` replaced by its choice for this data."""
    is_auto = task_class(task) is Auto
    return Component(_target_=BUILT_IN[Auto.choose(data.sample.source)[0]]) if is_auto else task


def resolve_lora(lora: LoraConfig, schema: Schema, start: Pretrained | None) -> LoraConfig | None:
    """Returns the adapters' settings with what the data and the weights decide, or None without."""
    if not lora.rank:
        return None
    if not (schema.language and isinstance(schema.label, Tokens)):
        if lora.tokens or lora.base_dtype not in (None, "float32"):
            raise UserError("model.lora.tokens and base_dtype are for language models. Unset them.")
        return lora
    tokens, markers = lora.tokens, schema.label.markers
    if tokens is None and start and start.schema.language:
        # A base model may never have met a chat's special tokens. No adapter on a linear layer can
        # then tell them apart, and the model would not learn to stop.
        known = start.schema.language.tokenizer.end_ids
        tokens = markers if schema.language.tokenizer.end_ids.intersection(markers) - known else ()
    dtype = lora.base_dtype or (start.dtype if start else "float32")
    return lora.model_copy(update={"tokens": tuple(sorted({*(tokens or ())})), "base_dtype": dtype})


def measured_facts(task: Component, data: Dataset, train: TrainConfig | None = None) -> Facts:
    """Returns what the task measures on the data, as it would be after storing it as JSON."""
    return as_stored(arguments.call(task_class(task).measure, data.sample, train=train))


def make_task_for_data(task: Component, data: Dataset) -> Task:
    """Makes a task from the data alone, for a stage that has no model."""
    return build_task(task, data.source.schema, measured_facts(task, data))


def make_optimizer(
    config: OptimizerConfig, decayed: set[str], key: str = "optimizer"
) -> optax.GradientTransformationExtraArgs:
    """Chains clipping, weight decay and the optimizer itself into one transformation.

    Only the parameters named in `decayed` decay. An optimizer with a `weight_decay` parameter
    applies the decay in its own way. For the others, the decay is added to the gradient.
    """

    def mask(params: Arrays) -> dict[str, bool]:
        return {name: name in decayed for name in params}

    factory = bind_fully(config, key, learning_rate=None, weight_decay=None, mask=mask)
    clipping = [] if config.clip_norm is None else [optax.clip_by_global_norm(config.clip_norm)]
    adds_decay = bool(config.weight_decay) and "weight_decay" not in factory.keywords

    def rule(learning_rate: Tree, weight_decay: Tree) -> optax.GradientTransformation:
        values = {"learning_rate": learning_rate, "weight_decay": weight_decay}
        decay = [optax.add_decayed_weights(weight_decay, mask)] if adds_decay else []
        # The factory has None in place of each of these values that it takes.
        taken = {k: x for k, x in values.items() if factory.keywords.get(k, 0) is None}
        return optax.chain(*clipping, *decay, factory(**taken))

    return optimizers.with_hyperparameters(rule)


def make_augmentation(config: AugmentConfig, task: Task, source: Source) -> Augmentation:
    """Makes the built-in augmentations and the user's own, if they suit the data."""
    own = {}
    for name, change in config.own.items():
        key = f"augment.own.{name}"
        labels = arguments.taken(locate(change, key), {"labels": None})
        own[name] = bind_function(change, key, "inputs", "random", **labels)
    built_in = config.model_dump(exclude={"own"})
    augmentation = Augmentation(
        **built_in, own=own, soft_labels=task.soft_labels, outside=task.outside_label
    )
    augmentation.check(source)
    return augmentation


def make_metrics(experiment: Experiment, source: Source) -> dict[str, Callable[..., float]]:
    """Makes the user's own metrics, which are functions of the labels and the predictions."""
    are_weighted = any(x.weights is not None for x in source.parts.values())
    named = {"sample_weight": None} if are_weighted else {}
    return {
        name: bind_function(metric, f"metrics.{name}", "labels", "predictions", **named)
        for name, metric in experiment.metrics.items()
    }


def make_early_stopping(train: TrainConfig, task: Task, goal: Goal) -> EarlyStopping:
    """Makes the rule that chooses the weights to keep, and stops a run that no longer improves."""
    is_a_sum = task.turns and goal.monitor == "loss"  # of losses that compete, so it cannot choose
    keep = train.keep or ("last" if is_a_sum else task.keep)
    return EarlyStopping(
        goal.monitor, goal.direction, train.patience, train.min_delta, keeps_last=keep == "last"
    )


def make_plateau(config: ScheduleConfig, goal: Goal) -> PlateauRule | None:
    """Makes the rule of `schedule=plateau`, which only the loop can follow."""
    if locate(config, "schedule") is not Plateau:
        return None
    schedule = build(config, "schedule")
    direction = check_metric("schedule.monitor", schedule.monitor, goal.directions)
    return PlateauRule(direction=direction, **vars(schedule))


def make_schedule(config: ScheduleConfig, total_steps: int) -> optax.Schedule:
    """Makes the function from a step to the factor by which `optimizer.lr` is multiplied."""
    steps = max(1, (config.horizon or total_steps) - config.warmup_steps)
    return after_warmup(build(config, "schedule", steps=steps), config.warmup_steps)


def check_task_settings(experiment: Experiment, task: Task, name: str, source: Source) -> None:
    """Refuses settings of the loss or of sampling that do not apply to the task."""
    train = experiment.train
    asked = {
        "objective": experiment.objective != _USUAL_OBJECTIVE,
        "train.class_weights": train.class_weights is not None,
        "teachers": bool(experiment.teachers),
        "train.label_smoothing": train.label_smoothing > 0,
    }
    for key, is_set in asked.items():
        argument = key.rpartition(".")[2]
        is_taken = argument in arguments.parameters_of(type(task)) or (
            argument in ("teachers", "label_smoothing")
            and arguments.asks_for(task.losses, argument)
        )
        if is_set and not is_taken:
            raise UserError(f"{key} does not apply to the task {name}. Unset it.")
    if train.sampling == "balanced" and not source.has_one_class_each:
        raise UserError(
            f"train.sampling=balanced needs one class for each example, and the task is {name}. "
            "Unset it."
        )
    if train.sampling == "balanced" and source.train.has_unread_labels:
        raise UserError(
            "train.sampling=balanced needs every label, and a dataset with a fingerprint is never "
            "read whole. Give the labels as an array, in ropeway.Examples(inputs, labels)."
        )
