"""Checks that refuse settings which do not fit each other, the data or the task."""

from collections.abc import Collection, Mapping
from typing import Any, get_origin

import numpy as np

from ropeway.conf.build import parameters
from ropeway.conf.schema import Component, Experiment, TrainConfig
from ropeway.errors import UserError, suggest
from ropeway.pipelines.data.fields.row import CODES, FEATURES
from ropeway.pipelines.data.source import Source
from ropeway.pipelines.data.splits import Split
from ropeway.pipelines.tasks.calibration import fewest_examples
from ropeway.pipelines.tasks.regression import Regression
from ropeway.pipelines.tasks.task import Task
from ropeway.ranges import Direction

_USUAL_OBJECTIVE = Component(_target_="optax.softmax_cross_entropy")


def check_batch_size(train: TrainConfig, replicas: int, examples: int) -> None:
    """Refuses a batch size that the training split cannot fill, or that does not divide evenly.

    It must divide among the replicas times the microbatches.
    """
    size = train.batch_size
    if size % (pieces := replicas * train.accumulate):
        below = size - size % pieces
        nearest = " or ".join(str(n) for n in (below, below + pieces) if n)
        factors = {"parallel.devices": replicas, "train.accumulate": train.accumulate}
        among = [f"{key}={count}" for key, count in factors.items() if count > 1]
        raise UserError(
            f"train.batch_size={size} does not divide among {' times '.join(among)}. Use {nearest}."
        )
    if size > examples:
        raise UserError(
            f"train.batch_size={size} exceeds the {examples:,} training examples. "
            "Lower it, or train on more data."
        )


def check_task_settings(
    experiment: Experiment, task: str, takes: Collection[str], source: Source
) -> None:
    """Refuses settings of the loss or of sampling that do not apply to the task.

    `takes` holds the parameter names of the task's constructor and of its `losses`.
    """
    train = experiment.train
    asked = {
        "objective": experiment.objective != _USUAL_OBJECTIVE,
        "train.class_weights": train.class_weights is not None,
        "teachers": bool(experiment.teachers),
        "train.label_smoothing": train.label_smoothing > 0,
    }
    for key, is_set in asked.items():
        if is_set and key.rpartition(".")[2] not in takes:
            raise UserError(f"{key} does not apply to the task {task}. Unset it.")
    if train.sampling == "balanced" and not source.has_one_class_each:
        raise UserError(
            f"train.sampling=balanced needs one class for each example, and the task is {task}. "
            "Unset it."
        )
    if train.sampling == "balanced" and source.train.has_unread_labels:
        raise UserError(
            "train.sampling=balanced needs every label, and a dataset with a fingerprint is never "
            "read whole. Give the labels as an array, in ropeway.Examples(inputs, labels)."
        )


def check_interval(task: Task, validation: Split) -> None:
    """Refuses `task.interval` if the validation split is too small to measure it on."""
    if not (isinstance(task, Regression) and task.interval):
        return
    if (count := np.count_nonzero(validation.weights)) < (fewest := fewest_examples(task.interval)):
        raise UserError(
            f"task.interval={task.interval:g} needs {fewest:,} validation examples, and there are "
            f"{count:,}. Lower it, or raise dataset.val_fraction."
        )


def check_metric(key: str, name: str, directions: Mapping[str, Direction | None]) -> Direction:
    """Returns which way a setting's metric is better, and refuses it if the task cannot say."""
    if name not in directions:
        raise UserError(f"{key}={name} is not a metric of this task. {suggest(name, directions)}")
    if (direction := directions[name]) is None:
        raise UserError(
            f"{key}={name}: the task does not say which way that is better. "
            f'Give its class `directions = {{"{name}": "min"}}`, or "max".'
        )
    return direction


def check_model_reads(model: Component, given: Mapping[str, Any]) -> None:
    """Refuses inputs that the model cannot read. `given` are its schema's `model_arguments`.

    A model whose `input_shape` is annotated as a tuple reads only one array.
    """
    input_shape, category_counts = given["input_shape"], given["category_counts"]
    taken, is_shipped = parameters(model, "model"), model.target.startswith("ropeway.")
    if is_shipped and "vocabulary_size" in given.keys() - taken.keys():
        raise UserError(f"{model.target} cannot read text. Use model=bert, mixed or mlp.")
    if not isinstance(input_shape, dict):
        return
    if category_counts and "category_counts" not in taken:
        raise UserError(
            f"{model.target} takes no `category_counts`, and the table has columns with so many "
            "categories that they are embedded. Use model=tabular, or raise dataset.one_hot_limit."
        )
    is_for_arrays = "input_shape" in taken and get_origin(taken["input_shape"].annotation) is tuple
    if is_for_arrays and not (category_counts and input_shape.keys() <= {FEATURES, CODES}):
        raise UserError(
            f"{model.target} reads one array, and the inputs are a dict of "
            f"{', '.join(input_shape)}. Use model=mixed or a model of your own, or give one array; "
            "for a table, dataset.ignore_columns leaves columns out."
        )
