"""What the built-in tasks share: their checks, their tables, and the training of ensembles."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import jax
import numpy as np

from ropeway.errors import UserError, shape_text
from ropeway.models.protocols import says
from ropeway.pipelines.data.splits import Batch, Dataset
from ropeway.pipelines.tasks.task import PerExample, Predictions, Task, Total, Weighted

Model = Callable[..., jax.Array]  # an NNX module, or a stand-in that gives its outputs
Inputs = jax.Array | dict[str, jax.Array]  # of a batch, preprocessed
Entries = dict[str, jax.Array | Weighted | Total | PerExample]  # what `losses` returns
Losses = TypeVar("Losses", bound=Callable[..., Entries])


def for_each_member(losses: Losses) -> Losses:
    """Makes a task's `losses` train each member of a model that says `is_ensemble`.

    The loss of their mean would let members make up for each other, and they would be one model.
    """

    @functools.wraps(losses)
    def averaged(
        task: Task, model: Model, batch: Batch, training: bool, *args: object, **kwargs: object
    ) -> Entries:
        if not (training and says(model, "is_ensemble")):
            return losses(task, model, batch, training, *args, **kwargs)

        def of_one(outputs: jax.Array) -> dict[str, Any]:
            return losses(task, lambda _: outputs, batch, training, *args, **kwargs)

        entries = jax.vmap(of_one, 1, 1)(model(batch["inputs"], by_member=True))
        return {name: x.astype(float).mean(axis=1) for name, x in entries.items()}

    return cast(Losses, averaged)


def as_served(task: Task, predictions: Predictions) -> dict[str, np.ndarray]:
    """Returns the predictions as the columns of the served model's table."""
    return {
        column: values
        for name, columns in task.served_columns().items()
        for column, values in zip(columns, predictions[name].T, strict=True)
    }


def require_output(
    output: object, inputs: Inputs, example_shapes: Sequence[tuple[int, ...]], meaning: str
) -> jax.Array:
    """Returns a model's output in the first of the shapes, and refuses any other shape."""
    rows = len(jax.tree.leaves(inputs)[0])
    shapes = [(rows, *shape) for shape in example_shapes]
    if not isinstance(output, jax.Array) or output.shape not in shapes:
        found = shape_text(output.shape) if hasattr(output, "shape") else type(output).__name__
        raise UserError(f"The model gives {found} for a batch of {rows}. It must give {meaning}.")
    return output.reshape(shapes[0])


def require_labels(data: Dataset, task: str, ranks: Sequence[int], meaning: str) -> None:
    """Refuses the data unless each example's label has one of `ranks` as its number of axes."""
    labels = data.source.train.labels
    if labels is None or len(labels.shape) - 1 not in ranks:
        found = "no labels" if labels is None else f"labels of {shape_text(labels.shape)}"
        raise UserError(
            f"task={task} needs {meaning}, and {data.source.origin} has {found}. "
            "Choose another task or other data."
        )
