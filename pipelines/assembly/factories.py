"""Functions that each make one object from its settings."""

from typing import Any

import optax
from flax import nnx

from ropeway.conf.build import bind, bind_fully, bind_function, build
from ropeway.conf.schema import Component, Experiment, ModelConfig, OptimizerConfig, ScheduleConfig
from ropeway.devices.target import Tree
from ropeway.errors import UserError
from ropeway.pipelines import refusals
from ropeway.pipelines.data.preprocessing import Preprocessing
from ropeway.pipelines.data.source import Source, map_fields
from ropeway.pipelines.data.splits import Dataset
from ropeway.pipelines.tasks.auto import BUILT_IN, Auto
from ropeway.pipelines.tasks.task import Facts, Task
from ropeway.pipelines.trained import adapters, architecture
from ropeway.pipelines.trained.pretrained import Pretrained
from ropeway.pipelines.trained.weights_file import Header, as_stored
from ropeway.pipelines.training import optimizers
from ropeway.pipelines.training.network import Network
from ropeway.pipelines.training.schedules import after_warmup
from ropeway.pipelines.training.state import Arrays
from ropeway.ranges import Precision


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
    return Component(_target_=BUILT_IN[Auto.choose(data.source)[0]]) if is_auto else task


def measured_facts(task: Component, data: Dataset) -> Facts:
    """Returns what the task measures on the data, as it would be after storing it as JSON."""
    return as_stored(task_class(task).measure(data))


def make_task(header: Header, experiment: Experiment | None = None) -> Task:
    """Makes the task that a header describes.

    The experiment gives the settings that change only the loss. Predicting needs none of them.
    """
    return _build_task(header.task, header.facts, header, experiment)


def make_task_for_data(task: Component, data: Dataset) -> Task:
    """Makes a task from the data alone, for a stage that has no model."""
    return _build_task(task, measured_facts(task, data), data.source, None)


def _build_task(
    task: Component, facts: Facts, labelled: Header | Source, experiment: Experiment | None
) -> Task:
    offered = facts | {
        "class_names": labelled.class_names,
        "label_names": labelled.label_names,
        "tokenizer": labelled.tokenizer,
    }
    if experiment:
        objective = bind_function(experiment.objective, "objective", "logits", "targets")
        offered |= {"objective": objective, "class_weights": experiment.train.class_weights}
    return build(task, "task", **offered)


def language_model_header(config: ModelConfig, pretrained: Pretrained) -> Header:
    """Returns the header for a pretrained language model that is used without any dataset."""
    if (tokenizer := pretrained.trained_with.tokenizer) is None:
        raise UserError(
            f"model.pretrained={pretrained.origin} has no tokenizer.json. "
            "Put it beside the weights."
        )
    model = architecture.resolve_settings(config, pretrained.config)
    if pretrained.config.get("_target_", model.target) != model.target:
        raise UserError(
            f"{pretrained.origin} is not a {model.target}. Use from_run, or add model=gpt."
        )
    shape = pretrained.input_shape or (1,)  # a config.json gives the model its own context
    return Header(
        model=model,
        preprocessing=Preprocessing(shape, shape, kind="tokens", dtype="int32"),
        output_size=tokenizer.size,
        class_names=(),
        task=Component(_target_=BUILT_IN["language_model"]),
        tokenizer=tokenizer,
    )


def make_network(header: Header, precision: Precision, *, sync_batch_norm: bool = True) -> Network:
    """Makes the network that a header describes, with its preprocessing and any adapters."""
    input_shape = map_fields(lambda x: x.input_shape, header.preprocessing)
    counts = header.table.category_counts if header.table else ()
    refusals.check_model_reads(header.model, input_shape, counts)
    sizes: dict[str, Any] = dict.fromkeys(("num_outputs", "num_classes"), header.output_size)
    sizes["category_counts"] = counts

    def model(rngs: nnx.Rngs) -> nnx.Module:
        module = build(header.model, "model", input_shape=input_shape, rngs=rngs, **sizes)
        if not isinstance(module, nnx.Module):
            raise UserError(f"model._target_={header.model.target} does not give an nnx.Module.")
        if (lora := header.lora) and lora.rank:
            adapters.add_adapters(module, lora.rank, lora.scale, lora.layers, rngs.params())
        return module

    return Network(model, header.preprocessing, precision, sync_batch_norm=sync_batch_norm)


def make_optimizer(config: OptimizerConfig, decayed: set[str]) -> optax.GradientTransformation:
    """Chains clipping, weight decay and the optimizer itself into one transformation.

    Only the parameters named in `decayed` decay. An optimizer with a `weight_decay` parameter
    applies the decay in its own way. For the others, the decay is added to the gradient.
    """

    def mask(params: Arrays) -> dict[str, bool]:
        return {name: name in decayed for name in params}

    factory = bind_fully(config, "optimizer", learning_rate=None, weight_decay=None, mask=mask)
    clipping = [] if config.clip_norm is None else [optax.clip_by_global_norm(config.clip_norm)]
    adds_decay = bool(config.weight_decay) and "weight_decay" not in factory.keywords

    def rule(learning_rate: Tree, weight_decay: Tree) -> optax.GradientTransformation:
        values = {"learning_rate": learning_rate, "weight_decay": weight_decay}
        decay = [optax.add_decayed_weights(weight_decay, mask)] if adds_decay else []
        # The factory has None in place of each of these values that it takes.
        taken = {k: x for k, x in values.items() if factory.keywords.get(k, 0) is None}
        return optax.chain(*clipping, *decay, factory(**taken))

    return optimizers.with_hyperparameters(rule)


def make_schedule(config: ScheduleConfig, total_steps: int) -> optax.Schedule:
    """Makes the function from a step to the factor by which `optimizer.lr` is multiplied."""
    steps = max(1, (config.horizon or total_steps) - config.warmup_steps)
    return after_warmup(build(config, "schedule", steps=steps), config.warmup_steps)
