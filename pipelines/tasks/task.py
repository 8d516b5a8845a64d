"""What a task is: one required method, and the values that it may return."""

import abc
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Protocol

import jax
import numpy as np

from ropeway.errors import UserError
from ropeway.pipelines.data.fields.values import fields_of
from ropeway.pipelines.data.splits import Dataset, Split
from ropeway.ranges import Direction, LabelKind

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Predictions = dict[str, np.ndarray]  # what `Task.predict` gives, with a row for each example
Facts = dict[str, Any]  # plain JSON values, which are stored with the weights


class Weighted(NamedTuple):
    """An entry of `Task.losses` whose mean is weighted, as for tokens, pixels and masks.

    The weighted values and the weights are both summed over the whole batch, and then divided.

    Attributes:
        values: An array [batch, ...].
        weights: An array of the same shape. A weight of 0 leaves its value out.

    Example:
        >>> errors, is_real = jnp.array([[1.0, 3.0, 9.0]]), jnp.array([[1, 1, 0]])
        >>> loss = ropeway.Weighted(errors, is_real)  # the 9 is padding
        >>> float((loss.values * loss.weights).sum() / loss.weights.sum())
        2.0
    """

    values: jax.Array
    weights: jax.Array


class Total(NamedTuple):
    """An entry of `Task.losses` that is summed over a split's examples, for `Task.scores`.

    Attributes:
        values: An array [batch, ...]. Its sum over the first axis is in `Evaluation.totals`.

    Example:
        >>> counts = ropeway.Total(jax.nn.one_hot(jnp.array([0, 2, 2]), 3))
        >>> counts.values.sum(axis=0).tolist()
        [1.0, 0.0, 2.0]
    """

    values: jax.Array


class PerExample(NamedTuple):
    """An entry of `Task.losses` that is kept for every example of a split, for `Task.scores`.

    Attributes:
        values: An array [batch, ...]. The rows of all batches are in `Evaluation.per_example`.

    Example:
        >>> ropeway.PerExample(jnp.array([0.5, 0.25])).values.shape
        (2,)
    """

    values: jax.Array


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The entries of `Task.losses`, gathered over a whole split. `Task.scores` is given one.

    Attributes:
        split: The split that was evaluated.
        means: The mean of each plain entry and each `Weighted` entry.
        totals: The sum of each `Total` entry, in float64.
        per_example: The values of each `PerExample` entry, with a row for each example.

    Example:
        >>> def scores(evaluation):
        ...     return {"median_error": float(np.median(evaluation.per_example["error"]))}
        >>> errors = {"error": np.array([0.1, 0.2, 5.0])}
        >>> scores(ropeway.Evaluation(data.val, means={}, totals={}, per_example=errors))
        {'median_error': 0.2}
    """

    split: Split
    means: dict[str, float]
    totals: dict[str, np.ndarray]
    per_example: dict[str, np.ndarray]


class Artifacts(Protocol):
    """A place that a task writes its reports to, such as a tracked run."""

    def artifact(self, name: str) -> AbstractContextManager[Path]: ...

    def figure(
        self, name: str, width: float, height: float
    ) -> AbstractContextManager["Figure"]: ...

    def text(self, name: str, content: str) -> None: ...


class BoundModel(Protocol):
    """A model with its present weights, for a task that calls it outside a step."""

    @property
    def structure(self) -> Any:
        """The NNX module, with shapes in place of its arrays."""

    def __call__(self, function: Callable[..., Any], inputs: Any, state: Any = ()) -> Any:
        """Compiles `function(model, preprocessed inputs, state)` once, and calls it.

        The state's arrays are donated, so that the result can reuse their memory.
        """


class Task(abc.ABC):
    """A task defines what is being learnt. A subclass needs only the method `losses`.

    The constructor gets the task's own settings. If it has parameters of these names, it also gets
    `class_names`, `label_names`, `tokenizer` and the values that `measure` returned. It gets
    `objective` and `class_weights` only where a loss is computed, so give those two defaults.

    Attributes:
        directions: Whether each metric is better at its "min" or its "max". The first metric is
            the default of `train.monitor`.
        label_kind: How readers treat labels that are numbers: as "classes", as "numbers", or
            "unchanged".
        release_bar: The metric and the score that `pipeline=release` demands by default.
        fixed_facts: The values from `measure` that must be equal in any other dataset on which the
            weights are scored.
        facts_go_with_the_head: Whether a run that starts from another run's head keeps that run's
            values from `measure`, as it must for the scale of its labels.
        outside_label: The label for a mask's pixels that augmentation moves in from outside.
        turns: For a task with several losses: the name of each one's entry, and the pattern or
            patterns of the layers that it trains. In each step they take their turns in this order.
        keep: Which weights a run keeps unless `train.keep` is set: the "best" or the "last".
        units: How many of each unit, such as tokens, an example has. The run logs
            `perf/NAME_per_second` for each.

    Example:
        >>> class MeanAbsoluteError(ropeway.Task):
        ...     def losses(self, model, batch):
        ...         return {"loss": abs(model(batch["inputs"])[:, 0] - batch["labels"])}
        >>> batch = {"inputs": jnp.array([[1.0], [2.0]]), "labels": jnp.array([2.0, 7.0])}
        >>> MeanAbsoluteError().losses(lambda x: 2 * x, batch)["loss"].tolist()
        [0.0, 3.0]
    """

    directions: Mapping[str, Direction] = {"loss": "min"}
    label_kind: ClassVar[LabelKind] = "unchanged"
    release_bar: ClassVar[tuple[str, float] | None] = None
    fixed_facts: ClassVar[tuple[str, ...]] = ()
    facts_go_with_the_head: ClassVar[bool] = True
    outside_label: ClassVar[int] = 0
    units: Mapping[str, int] = {}
    turns: Mapping[str, str | Sequence[str]] = {}
    keep: Literal["best", "last"] = "best"

    @abc.abstractmethod
    def losses(self, *args: Any, **kwargs: Any) -> Mapping[str, Any]:
        """Computes a batch's loss and metrics, in pure JAX.

        The method declares only those of the following arguments that it needs.

        Args:
            model: The NNX module, in training or evaluation mode.
            batch: A dict with the preprocessed "inputs", and with "labels" if the data has any.
            keys: A random key for each example, which does not depend on the number of devices.
            training: Whether this is a training step.
            label_smoothing: `train.label_smoothing` in training, and 0 otherwise.
            step: The number of steps taken before this one. In evaluation, it is `total_steps`.
            total_steps: The number of steps that the run takes.
            teachers: The frozen models that the settings `teachers.NAME` give, by name.

        Returns:
            A dict, of which the entry "loss" is minimised, or else those in `turns`. Each entry has
            one number for each example, or is a `Weighted`, a `Total` or a `PerExample`.
        """

    @staticmethod
    def measure(data: Dataset) -> Facts:
        """Checks the data, and returns JSON values about it that the constructor needs.

        If it has a parameter `train`, that gets the settings of the same name.
        """
        return {}

    @staticmethod
    def output_size(data: Dataset) -> int:
        """Returns the size that a model gets as `num_outputs`, and as `num_classes`."""
        labels = data.source.train.labels
        if (label := data.source.schema.label) and label.choices:
            return label.choices
        if labels is None:  # as for an autoencoder
            return next(iter(fields_of(data.source.train.inputs).values())).shape[-1]
        return labels.shape[-1] if labels.shape[1:] and labels.dtype.kind == "f" else 1

    def describe(self) -> str:
        """Returns a line about the task, which the run prints before it starts."""
        return ""

    def scores(self, evaluation: Evaluation) -> dict[str, float]:
        """Computes, in NumPy, the metrics of a whole split that are not means over examples."""
        return {}

    def refined(
        self, evaluation: Evaluation, predictions: Callable[[], Iterable[Predictions]]
    ) -> Evaluation:
        """Corrects an evaluation on the host. `predictions()` yields the split's, in chunks."""
        return evaluation

    def baseline(self, train: Split, split: Split) -> dict[str, float]:
        """Returns the metrics on `split` of a guess that ignores the inputs, such as the mean."""
        return {}

    def calibrate(self, validation: Evaluation) -> Facts:
        """Returns constructor values that depend on the final weights, such as thresholds.

        The task is then built again with these values.
        """
        return {}

    def report(
        self,
        run: Artifacts,
        name: str,
        evaluation: Evaluation,
        predict: Callable[[Split], Predictions],
    ) -> None:
        """Logs tables and pictures of how the model did on the split called `name`."""
        return

    def preview(self, run: Artifacts, step: int, split: Split, model: BoundModel) -> None:
        """Logs something that the model makes, such as a text, after each validation."""
        return

    def audit(self, run: Artifacts, data: Dataset) -> dict[str, float]:
        """Logs tables and pictures of the labels, and returns figures about them."""
        return {}

    def predict(self, model: Any, inputs: Any) -> dict[str, jax.Array]:
        """Computes the predictions for preprocessed inputs, in pure JAX.

        The served model and the exported model compute this function too.
        """
        outputs = model(inputs)
        if isinstance(outputs, jax.Array):
            return {"outputs": outputs}
        prefix = "" if isinstance(outputs, Mapping) else "outputs_"
        return {
            prefix + jax.tree_util.keystr(path, simple=True, separator="_"): x
            for path, x in jax.tree.leaves_with_path(outputs)
        }

    def served_columns(self) -> dict[str, Sequence[str]]:
        """Returns the column names of each prediction, if the served model gives a table."""
        return {}

    def tabulate(
        self, predictions: Predictions, names: Sequence[str], folder: Path
    ) -> Mapping[str, Any]:
        """Returns the columns of `predictions.csv` for some examples.

        Args:
            predictions: What `predict` gave for the examples, as NumPy arrays.
            names: The paths of the examples' image files, or else `row_1` and so on.
            folder: A folder for further files, such as predicted masks.
        """
        return predictions

    def decoded(self, predictions: Predictions, names: Sequence[str]) -> Any:
        """Returns the result of a loaded model's `predict`, if there are no `served_columns`."""
        return predictions["outputs"] if predictions.keys() == {"outputs"} else predictions

    def metric_arguments(self, split: Split, predictions: Predictions) -> tuple[Any, Any]:
        """Returns the labels and the predictions that a function under `metrics` is given."""
        labels = None if split.examples.labels is None else split.labels
        return labels, next(iter(predictions.values())) if len(predictions) == 1 else predictions

    def soft_labels(self, labels: np.ndarray) -> np.ndarray:
        """Returns a batch's labels in a form that mixup can blend."""
        raise UserError(f"augment.mixup does not apply to {type(self).__name__}. Unset it.")

    def disagreement(self, ours: np.ndarray, theirs: np.ndarray, tolerance: float) -> float | None:
        """Returns the fraction of decisions on which two devices' logits differ.

        Decisions that are tied within `tolerance` do not count. None means that the task makes no
        decisions.
        """
        return None
