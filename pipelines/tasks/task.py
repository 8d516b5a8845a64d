"""What a task is: one required method, and the values that it may return."""

import abc
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

import jax
import numpy as np

from ropeway.errors import UserError, shape_text
from ropeway.pipelines.data.source import fields_of
from ropeway.pipelines.data.splits import Dataset, Split
from ropeway.ranges import Direction, LabelKind

Predictions = dict[str, np.ndarray]  # what `Task.predict` gives, with a row for each example
Facts = dict[str, Any]  # plain JSON values, which are stored with the weights


class Weighted(NamedTuple):
    """Values [batch, ...] whose mean counts each by its weight, for tokens, pixels and masks."""

    values: jax.Array
    weights: jax.Array  # of the same shape


class Total(NamedTuple):
    """Values [batch, ...] that are added up over a split's examples, for `Task.scores`."""

    values: jax.Array


class PerExample(NamedTuple):
    """Values [batch, ...] that are kept for each example of a split, for `Task.scores`."""

    values: jax.Array


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The entries of `Task.losses`, gathered over a whole split."""

    split: Split
    means: dict[str, float]  # of the plain and the `Weighted` entries
    totals: dict[str, np.ndarray]  # of the `Total` entries, in float64
    per_example: dict[str, np.ndarray]  # of the `PerExample` entries


class Artifacts(Protocol):
    """Where reports are written to. A tracked run is one."""

    def artifact(self, name: str) -> AbstractContextManager[Path]: ...

    def figure(self, name: str, width: float, height: float) -> AbstractContextManager[Any]: ...

    def text(self, name: str, content: str) -> None: ...


class BoundModel(Protocol):
    """A model with its present weights, for a task that calls it outside a step."""

    @property
    def structure(self) -> Any:
        """The NNX module, with shapes in place of its arrays."""

    def __call__(self, function: Callable[..., Any], inputs: Any, state: Any = ()) -> Any:
        """Compiles `function(model, preprocessed inputs, state)` once, and calls it.

        The state's arrays are given up, so that the result may take their place.
        """


class Task(abc.ABC):
    """What is being learnt. A subclass needs only `losses`; everything else has a default.

    Its constructor is given its own settings, and those that it names of `class_names`,
    `label_names`, `tokenizer`, `objective`, `class_weights` and the facts from `measure`.
    """

    # Which way each metric is better. The first is what `train.monitor` defaults to.
    directions: Mapping[str, Direction] = {"loss": "min"}
    label_kind: ClassVar[LabelKind] = "unchanged"  # what readers make of labels that are numbers
    release_bar: ClassVar[tuple[str, float] | None] = None  # a release's default metric and score
    fixed_facts: ClassVar[tuple[str, ...]] = ()  # in which other data must agree, to be scored
    outside_label: ClassVar[int] = 0  # of a mask's pixels that augmentation brings into view
    units: Mapping[str, int] = {}  # in each example, such as tokens, for perf/NAME_per_second

    @abc.abstractmethod
    def losses(self, *args: Any, **kwargs: Any) -> Mapping[str, Any]:
        """The loss and other figures of a batch, by name, in pure JAX. `loss` is minimised.

        It is given those that it names of:
            model: the NNX module, in training or evaluation mode.
            batch: "inputs", already preprocessed, and "labels" if the data has any.
            keys: a random key for each example, the same for any number of devices.
            training: whether this is a training step.
            label_smoothing: the setting's value in training, and else 0.

        Each entry has one number for each example, or is `Weighted`, `Total` or `PerExample`.
        """

    @staticmethod
    def measure(data: Dataset) -> Facts:
        """Checks the data, and returns what the constructor needs to know of it."""
        return {}

    @staticmethod
    def output_size(data: Dataset) -> int:
        """What a model is given as `num_outputs`, and as `num_classes`."""
        labels = data.source.train.labels
        if data.source.tokenizer:
            return data.source.tokenizer.size
        if data.source.class_names:
            return len(data.source.class_names)
        if labels is None:  # as for an autoencoder
            return next(iter(fields_of(data.source.train.inputs).values())).shape[-1]
        return labels.shape[-1] if labels.shape[1:] and labels.dtype.kind == "f" else 1

    def describe(self) -> str:
        """What the user should know before the run starts."""
        return ""

    def scores(self, evaluation: Evaluation) -> dict[str, float]:
        """Metrics of a whole split that are no means over its examples. It runs in NumPy."""
        return {}

    def baseline(self, train: Split, split: Split) -> dict[str, float]:
        """The metrics on a split of a guess that ignores the inputs, such as the mean label."""
        return {}

    def calibrate(self, validation: Evaluation) -> Facts:
        """Facts that are chosen with the final weights. The task is built again with them."""
        return {}

    def report(
        self,
        run: Artifacts,
        name: str,
        evaluation: Evaluation,
        predict: Callable[[Split], Predictions],
    ) -> None:
        """Logs tables and pictures of how the model did on the split with this name."""
        return

    def preview(self, run: Artifacts, step: int, split: Split, model: BoundModel) -> None:
        """Logs something that the model makes, such as a text, after each validation."""
        return

    def audit(self, run: Artifacts, data: Dataset) -> dict[str, float]:
        """Logs tables and pictures of the labels, and returns figures about them."""
        return {}

    def predict(self, model: Any, inputs: Any) -> dict[str, jax.Array]:
        """What is predicted, served and exported for preprocessed inputs, in pure JAX."""
        outputs = model(inputs)
        if isinstance(outputs, jax.Array):
            return {"outputs": outputs}
        prefix = "" if isinstance(outputs, Mapping) else "outputs_"
        return {
            prefix + jax.tree_util.keystr(path, simple=True, separator="_"): x
            for path, x in jax.tree.leaves_with_path(outputs)
        }

    def served_columns(self) -> dict[str, Sequence[str]]:
        """For a served model that answers with a table: the columns of each prediction in it."""
        return {}

    def tabulate(
        self, predictions: Predictions, names: Sequence[str], folder: Path
    ) -> Mapping[str, Any]:
        """The columns of predictions.csv for some examples. It may also write files to `folder`.

        `names` are the paths of the examples' image files, or else `row_1` and so on.
        """
        return predictions

    def decoded(self, predictions: Predictions, names: Sequence[str]) -> Any:
        """What a loaded model's `predict` returns, for a task without `served_columns`."""
        return predictions["outputs"] if predictions.keys() == {"outputs"} else predictions

    def metric_arguments(self, split: Split, predictions: Predictions) -> tuple[Any, Any]:
        """What a function under `metrics` is called with: the labels and the predictions."""
        labels = None if split.examples.labels is None else split.labels
        return labels, next(iter(predictions.values())) if len(predictions) == 1 else predictions

    def soft_labels(self, labels: np.ndarray) -> np.ndarray:
        """A batch's labels in a form that mixup can blend."""
        raise UserError(f"augment.mixup does not apply to {type(self).__name__}. Unset it.")

    def disagreement(self, ours: np.ndarray, theirs: np.ndarray, tolerance: float) -> float | None:
        """The share of decisions on which two devices' logits differ, near ties aside."""
        return None


def require_output(output: Any, shapes: Sequence[tuple[int, ...]], meaning: str) -> jax.Array:
    """A model's output in the first of these shapes. Any other than them is the user's mistake."""
    if not isinstance(output, jax.Array) or output.shape not in shapes:
        found = shape_text(output.shape) if hasattr(output, "shape") else type(output).__name__
        raise UserError(
            f"The model gives {found} for a batch of {shapes[0][0]}. It must give {meaning}."
        )
    return output.reshape(shapes[0])


def require_labels(data: Dataset, task: str, ranks: Sequence[int], meaning: str) -> None:
    """Refuses data whose labels do not have one of these numbers of axes for each example."""
    labels = data.source.train.labels
    if labels is None or len(labels.shape) - 1 not in ranks:
        found = "no labels" if labels is None else f"labels of {shape_text(labels.shape)}"
        raise UserError(
            f"task={task} needs {meaning}, and {data.source.origin} has {found}. "
            "Choose another task or other data."
        )
