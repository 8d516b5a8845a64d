"""`task=auto`, which picks the built-in task when the labels leave no doubt."""

import numpy as np

from ropeway.errors import UserError, shape_text, suggest
from ropeway.pipelines.data.fields.classes import FEW_VALUES
from ropeway.pipelines.data.fields.values import fields_of
from ropeway.pipelines.data.source import Source

BUILT_IN = {
    name: f"ropeway.pipelines.tasks.{name}.{name.title().replace('_', '')}"
    for name in (
        *("classification", "regression", "multilabel", "segmentation"),
        *("language_model", "preference"),
    )
}
_NEARLY_ALL = 0.95  # if a larger fraction of the labels is 0 or 1, the rest are likely mistakes


class Auto:
    """A placeholder for the task until the data has been read."""

    label_kind = "auto"

    def __init__(self) -> None:
        """Takes no settings. To change a task's settings, the user must name that task."""

    @staticmethod
    def choose(source: Source) -> tuple[str, str]:
        """Returns the name of the task that fits the source, and the reason for choosing it."""
        if source.task:
            if source.task not in BUILT_IN:
                raise UserError(
                    f"{source.origin} states the task {source.task}, which is not built in. "
                    f"{suggest(source.task, BUILT_IN)}"
                )
            return source.task, "the dataset says so"
        if (labels := source.train.labels) is None:
            raise UserError(
                f"{source.origin} has no labels, and the built-in tasks need them. "
                "Set task= to one of your own, as docs/own-task.md shows."
            )
        if source.has_one_class_each:
            return "classification", "each example has one class"
        if len(labels.shape) > 2:
            return _for_grids(source)
        values = np.unique(labels)
        if labels.ndim == 2 and np.isin(values, (0, 1)).all():
            return "multilabel", "each example has a row of 0s and 1s"
        are_whole = (values == values.round()).all()
        are_few = len(values) <= min(FEW_VALUES, labels.size / 2)
        if not (are_whole or are_few or source.class_names):
            return "regression", "the labels are fractional numbers"
        if labels.ndim == 2 and (are_binary := np.isin(labels, (0, 1))).mean() > _NEARLY_ALL:
            row, column = np.argwhere(~are_binary)[0]
            raise UserError(
                f"The labels of {source.origin} are 0s and 1s, but {source.train.name(row)} has "
                f"{labels[row, column]:g}. Correct it, or set task=regression."
            )
        other = "classes" if labels.ndim == 1 else "tags"
        fix = "task=classification" if labels.ndim == 1 else "a task of your own"
        raise UserError(
            f"The labels of {source.origin} are {len(values):,} distinct numbers from "
            f"{values[0]:g} to {values[-1]:g}, which could be amounts or {other}. "
            f"Set task=regression or {fix}."
        )


def _for_grids(source: Source) -> tuple[str, str]:
    """Chooses the task for labels that have two or more axes for each example."""
    labels, inputs = source.train.labels, fields_of(source.train.inputs).values()
    fits = len(labels.shape) == 3 and any(x.shape[1:3] == labels.shape[1:] for x in inputs)
    if fits and (labels.dtype.kind != "f" or source.class_names):
        return "segmentation", "each image has a mask"
    raise UserError(
        f"The labels of {source.origin} are {labels.dtype} of {shape_text(labels.shape[1:])} for "
        "each example. Set task=segmentation if they are masks, or else a task of your own."
    )
