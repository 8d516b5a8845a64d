"""The task that gives each example one class."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ropeway.conf.schema import TrainConfig
from ropeway.errors import UserError
from ropeway.pipelines.data.fields.classes import DECISION, Classes
from ropeway.pipelines.data.fields.field import Label
from ropeway.pipelines.data.splits import Batch, Dataset, Split
from ropeway.pipelines.tasks import calibration, metrics
from ropeway.pipelines.tasks.built_in import (
    Entries,
    Inputs,
    Model,
    for_each_member,
    require_labels,
    require_output,
)
from ropeway.pipelines.tasks.metrics import ClassWeights, Counts
from ropeway.pipelines.tasks.task import Artifacts, Evaluation, Facts, PerExample, Predictions, Task
from ropeway.ranges import Probability

Objective = Callable[[jax.Array, jax.Array], jax.Array]  # logits, targets -> losses [batch]
_MOST_COLUMNS = 256  # with more classes, probabilities go to an array file, not predictions.csv


class Classification(Task):
    """Trains a softmax over the classes, on labels that are class indices or one-hot rows.

    Class weights and balanced sampling shift the logits, and with them the decisions, as they are
    meant to. The probabilities undo that: they are the softmax of `scale * logits + offsets`.
    """

    label_kind = "classes"
    facts_go_with_the_head = False
    release_bar = "accuracy", 0.5

    def __init__(
        self,
        class_names: Sequence[str],
        objective: Objective = optax.softmax_cross_entropy,
        class_weights: ClassWeights = None,
        class_sizes: Sequence[float] = (),
        threshold: Probability | None = None,
        label_field: Label | None = None,
        expected_offsets: Sequence[float] = (),
        offsets: Sequence[float] = (),
        scale: float = 1.0,
    ) -> None:
        self.scale, self.offsets = scale, np.array(offsets or expected_offsets, np.float32)
        self.label = label_field or Classes(class_names=tuple(class_names))
        self.class_names, self.objective = class_names, objective
        self.weights = metrics.weights_by_class(class_weights, [*class_sizes], len(class_names))
        self.is_binary, self.threshold = len(class_names) == 2, threshold
        if threshold is not None and not self.is_binary:
            raise UserError(
                f"A threshold needs two classes, and there are {len(class_names):,}. Unset it."
            )
        names = ["accuracy", "macro_f1", "balanced_accuracy"]
        if self.is_binary:
            names += ["roc_auc", "average_precision"]
        self.directions = {name: "min" if name == "brier" else "max" for name in [*names, "brier"]}

    @staticmethod
    def measure(data: Dataset, train: TrainConfig | None = None) -> Facts:
        require_labels(data, "classification", (0, 1), "one class for each example")
        source = data.source
        if not source.has_one_class_each:
            labels = source.train.labels
            fractional = labels[labels != labels.round()] if labels.ndim == 1 else np.zeros(0)
            found = (
                f"the label {fractional[0]:g}"
                if len(fractional)
                else "rows of labels that do not add up to 1"
            )
            raise UserError(
                f"{source.origin} has {found}, and task=classification needs one class for each "
                "example. Use task=regression for amounts, or task=multilabel for several labels."
            )
        split, count = data.train, len(source.class_names)
        sizes = _sums(split.classes, split.weights, count).tolist()
        emphasis = metrics.weights_by_class(train.class_weights if train else None, sizes, count)
        if train and train.sampling == "balanced":
            drawn = 1 / np.maximum(np.bincount(split.classes, minlength=count), 1)
            emphasis = drawn if emphasis is None else emphasis * drawn
        if emphasis is None or not emphasis.any():
            return {"class_sizes": sizes}
        # A class that training never met has no emphasis to undo.
        are_met = emphasis * sizes > 0
        offsets = -np.log(np.where(are_met, emphasis, emphasis[are_met].max(initial=0) or 1))
        return {"class_sizes": sizes, "expected_offsets": offsets - offsets.max()}

    def describe(self) -> str:
        given = f", with a threshold of {self.threshold:g}" if self.threshold else ""
        phrases = [f"the positive class is {self.class_names[1]}{given}"] if self.is_binary else []
        phrases += ["the probabilities undo the classes' weighting"] * self._is_weighted
        return "; ".join(phrases)

    @for_each_member
    def losses(
        self, model: Model, batch: Batch, training: bool, label_smoothing: jax.Array
    ) -> Entries:
        logits, labels = self._logits(model, batch["inputs"]), batch["labels"]
        count = len(self.class_names)
        targets = labels.astype(jnp.float32) if labels.ndim == 2 else jax.nn.one_hot(labels, count)
        smoothed = optax.smooth_labels(targets, label_smoothing) if training else targets
        loss = self.objective(logits, smoothed)
        if loss.shape != logits.shape[:1]:
            raise UserError("The objective must give one loss for each example, not their mean.")
        if training and self.weights is not None:
            loss *= (targets * self.weights).sum(axis=1)
        predicted = self.predicted_classes(logits)
        entries: Entries = {"loss": loss, "accuracy": predicted == targets.argmax(axis=1)}
        if training:
            return entries
        probabilities = jax.nn.softmax(calibrated := self._calibrated(logits))
        entries["brier"] = self._brier(jnp.square(probabilities - targets).sum(axis=1))
        # Metrics and reports need only these few numbers per example, and not all the logits.
        confidence = (probabilities * jax.nn.one_hot(predicted, count)).sum(axis=1)
        per_example = {"predicted": predicted, "losses": loss, "confidence": confidence}
        if self.is_binary:
            per_example["log_odds"] = calibrated[:, 1] - calibrated[:, 0]
        if self._is_weighted:
            per_example["logits"] = logits
        return entries | {name: PerExample(x) for name, x in per_example.items()}

    def scores(self, evaluation: Evaluation) -> dict[str, float]:
        counts, split = self._counts(evaluation), evaluation.split
        scores = {
            "macro_f1": counts.f1[counts.occurs].mean(),
            "balanced_accuracy": counts.recall[counts.true > 0].mean(),
        }
        if self.is_binary:
            ranking = split.classes == 1, evaluation.per_example["log_odds"], split.weights
            scores["roc_auc"] = metrics.roc_auc(*ranking)
            scores["average_precision"] = metrics.average_precision(*ranking)
        return scores

    def baseline(self, train: Split, split: Split) -> dict[str, float]:
        """Scores always predicting the training split's commonest class, and its frequencies."""
        known, found = (
            _sums(x.classes, x.weights, len(self.class_names)) / x.weights.sum()
            for x in (train, split)
        )
        predicted = np.full(len(split), known.argmax())
        guesses = {"predicted": predicted, "log_odds": np.zeros(len(split))}
        means = {
            "accuracy": found[known.argmax()],
            "brier": self._brier(1 - 2 * known @ found + known @ known),
        }
        return means | self.scores(Evaluation(split, {}, {}, guesses))

    def calibrate(self, validation: Evaluation) -> Facts:
        """Fits the probabilities of a run with class weights or balanced sampling."""
        if not self._is_weighted:
            return {}
        split, logits = validation.split, validation.per_example["logits"]
        scale, offsets = calibration.scale_and_offsets(
            logits, split.classes, split.weights, self.offsets
        )
        return {"scale": scale, "offsets": offsets.tolist()}

    def report(self, run: Artifacts, name: str, evaluation: Evaluation, predict: object) -> None:
        from ropeway.pipelines.tasks.reports import classes

        classes.report(run, name, evaluation, self._counts(evaluation), self.class_names)

    def audit(self, run: Artifacts, data: Dataset) -> dict[str, float]:
        from ropeway.pipelines.tasks.reports import balance, classes

        sizes = {
            name: np.bincount(split.classes, minlength=len(self.class_names))
            for name, split in data.splits.items()
        }
        if any(field.can_be_drawn for field in data.source.schema.inputs):
            classes.draw_contact_sheet(run, data.train, self.class_names)
        return balance.report(run, "class", self.class_names, sizes, "examples")

    def predict(self, model: Model, inputs: Inputs) -> dict[str, jax.Array]:
        logits = self._logits(model, inputs)
        outputs = {"logits": logits, "probabilities": jax.nn.softmax(self._calibrated(logits))}
        if self._is_weighted:  # the likeliest class is then not always the predicted one
            outputs[DECISION] = self.predicted_classes(logits)[:, None].astype(jnp.int32)
        return outputs

    def served_columns(self) -> dict[str, Sequence[str]]:
        decision = {DECISION: ["predicted class"]} if self._is_weighted else {}
        return {"probabilities": self.class_names, **decision}

    def tabulate(
        self, predictions: Predictions, names: Sequence[str], folder: Path
    ) -> Mapping[str, object]:
        chosen = self.predicted_classes(predictions["logits"])
        probabilities = self.probabilities(predictions).round(6)
        columns = {
            "class": self.label.decode(chosen),
            "probability": probabilities[np.arange(len(chosen)), chosen],
        }
        if len(self.class_names) > _MOST_COLUMNS:
            return columns | {"probabilities": probabilities.astype(np.float32)}
        pairs = zip(self.class_names, probabilities.T, strict=True)
        return columns | {f"{name} probability": column for name, column in pairs}

    def metric_arguments(
        self, split: Split, predictions: Predictions
    ) -> tuple[np.ndarray, np.ndarray]:
        return split.classes, self.probabilities(predictions)

    def soft_labels(self, labels: np.ndarray) -> np.ndarray:
        return labels if labels.ndim == 2 else labels[:, None] == np.arange(len(self.class_names))

    def disagreement(self, ours: np.ndarray, theirs: np.ndarray, tolerance: float) -> float:
        return metrics.differing_choices(ours, theirs, tolerance)

    def _logits(self, model: Model, inputs: Inputs) -> jax.Array:
        """Returns the model's logits [batch, classes], and refuses any other shape."""
        count = len(self.class_names)
        meaning = f"one logit for each of the {count} classes"
        return require_output(model(inputs), inputs, [(count,)], meaning)

    @property
    def _is_weighted(self) -> bool:
        return bool(len(self.offsets))

    def _calibrated(self, logits: Any) -> Any:
        return self.scale * logits + self.offsets if self._is_weighted else logits

    def probabilities(self, predictions: Predictions) -> np.ndarray:
        """Returns the probabilities [examples, classes] in float64, so that they add up to 1."""
        return calibration.softmax(self._calibrated(predictions["logits"]))

    def predicted_classes(self, logits: Any) -> Any:
        """Returns the predicted class indices [batch], for NumPy or JAX logits."""
        if self.threshold is None:
            return logits.argmax(axis=1)
        logits, log_odds = self._calibrated(logits), math.log(self.threshold / (1 - self.threshold))
        return (logits[:, 1] - logits[:, 0] >= log_odds).astype(np.int32)

    def _brier(self, squared_errors: jax.Array) -> jax.Array:
        """With two classes, only one of their equal errors counts, as in scikit-learn."""
        return squared_errors / 2 if self.is_binary else squared_errors

    def _counts(self, evaluation: Evaluation) -> Counts:
        true, predicted = evaluation.split.classes, evaluation.per_example["predicted"]
        weights = evaluation.split.weights
        groups = (true, weights), (predicted, weights), (true, weights * (true == predicted))
        return Counts(*(_sums(x, own, len(self.class_names)) for x, own in groups))


def _sums(classes: np.ndarray, weights: np.ndarray, count: int) -> np.ndarray:
    """Returns the total weight of each class, in the type of the weights."""
    return np.bincount(classes, weights, count).astype(weights.dtype)
