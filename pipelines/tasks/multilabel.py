"""The task that gives each example any number of labels."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ropeway.errors import UserError
from ropeway.pipelines.data.splits import Batch, Dataset, Split
from ropeway.pipelines.tasks import metrics
from ropeway.pipelines.tasks.built_in import (
    Entries,
    Inputs,
    Model,
    as_served,
    for_each_member,
    require_labels,
    require_output,
)
from ropeway.pipelines.tasks.metrics import Counts
from ropeway.pipelines.tasks.task import Artifacts, Evaluation, Facts, PerExample, Predictions, Task
from ropeway.ranges import Probability

# With this many positives in the validation split, a label's threshold moves halfway from 0.5 to
# the threshold with the best F1.
_HALF_TRUST = 20


class Multilabel(Task):
    """Trains a sigmoid for each label, on multi-hot rows.

    A label is predicted when its probability reaches that label's threshold.
    """

    directions = {"micro_f1": "max", "macro_f1": "max", "average_precision": "max", "brier": "min"}  # noqa: RUF012
    label_kind = "numbers"
    fixed_facts = ("names",)

    def __init__(
        self,
        names: Sequence[str],
        threshold: Probability | None = None,
        thresholds: Sequence[float] = (),
    ) -> None:
        self.names, self.threshold = names, threshold
        chosen = thresholds if thresholds and threshold is None else [threshold or 0.5] * len(names)
        self.thresholds = np.array(chosen, np.float32)

    @staticmethod
    def measure(data: Dataset) -> Facts:
        require_labels(data, "multilabel", (1,), "a row of 0s and 1s for each example")
        source = data.source
        for examples in source.parts.values():
            for row, column in np.argwhere(~np.isin(examples.labels, (0, 1)))[:1]:
                raise UserError(
                    f"{source.origin} has the label {examples.labels[row, column]:g} in "
                    f"{examples.name(row)}, and task=multilabel needs 0 or 1. Correct it, or use "
                    "task=regression."
                )
        count = source.train.labels.shape[1]
        names = source.label_names or source.class_names or tuple(map(str, range(count)))
        if len(names) != count:
            raise UserError(
                f"{source.origin} names {len(names)} labels and has {count}. Name each one."
            )
        return {"names": names}

    @staticmethod
    def output_size(data: Dataset) -> int:
        return data.source.train.labels.shape[1]

    def describe(self) -> str:
        low, high = self.thresholds.min(), self.thresholds.max()
        span = f"{low:.2f}" if low == high else f"{low:.2f} to {high:.2f}"
        return f"{len(self.names):,} labels, with a threshold of {span}"

    @for_each_member
    def losses(
        self, model: Model, batch: Batch, training: bool, label_smoothing: jax.Array
    ) -> Entries:
        logits, targets = self._logits(model, batch["inputs"]), batch["labels"].astype(jnp.float32)
        smoothed = targets + label_smoothing * (0.5 - targets)
        entries: Entries = {
            "loss": optax.sigmoid_binary_cross_entropy(logits, smoothed).mean(axis=1)
        }
        if training:
            return entries
        probabilities = jax.nn.sigmoid(logits)
        brier = jnp.square(probabilities - targets).mean(axis=1)
        return entries | {"brier": brier, "probabilities": PerExample(probabilities)}

    def scores(self, evaluation: Evaluation) -> dict[str, float]:
        counts = self._counts(evaluation)
        return {
            "micro_f1": float(Counts(*(x.sum() for x in counts)).f1),
            "macro_f1": counts.f1.mean(),
            "average_precision": self._average_precisions(evaluation).mean(),
        }

    def baseline(self, train: Split, split: Split) -> dict[str, float]:
        """Scores always predicting every label, which has the best F1 that needs no inputs.

        The Brier score is that of the labels' frequencies in the training split.
        """
        always = np.ones(split.labels.shape, np.float32)
        errors = split.labels - np.average(train.labels, axis=0, weights=train.weights)
        brier = np.average(np.square(errors).mean(axis=1), weights=split.weights)
        return self.scores(Evaluation(split, {}, {}, {"probabilities": always})) | {"brier": brier}

    def calibrate(self, validation: Evaluation) -> Facts:
        """Chooses each label's threshold on the validation split, unless the user has set one."""
        if self.threshold is not None:
            return {}
        return {"thresholds": [_best_threshold(*x) for x in _rankings(validation)]}

    def report(self, run: Artifacts, name: str, evaluation: Evaluation, predict: object) -> None:
        from ropeway.pipelines.tasks.reports import labels

        counts, precisions = self._counts(evaluation), self._average_precisions(evaluation)
        labels.report(run, name, evaluation, self.names, counts, precisions, self.thresholds)

    def audit(self, run: Artifacts, data: Dataset) -> dict[str, float]:
        from ropeway.pipelines.tasks.reports import balance

        sizes = {name: (split.labels > 0).sum(axis=0) for name, split in data.splits.items()}
        return balance.report(run, "label", self.names, sizes, "examples")

    def predict(self, model: Model, inputs: Inputs) -> dict[str, jax.Array]:
        logits = self._logits(model, inputs)
        probabilities = jax.nn.sigmoid(logits)
        labels = (probabilities >= self.thresholds).astype(jnp.int32)
        return {"logits": logits, "probabilities": probabilities, "labels": labels}

    def served_columns(self) -> dict[str, Sequence[str]]:
        return {"labels": self.names, "probabilities": [f"{x} probability" for x in self.names]}

    def tabulate(
        self, predictions: Predictions, names: Sequence[str], folder: Path
    ) -> Mapping[str, object]:
        return as_served(self, predictions)

    def metric_arguments(
        self, split: Split, predictions: Predictions
    ) -> tuple[np.ndarray, np.ndarray]:
        return split.labels, predictions["probabilities"].astype(np.float64)

    def soft_labels(self, labels: np.ndarray) -> np.ndarray:
        return labels

    def disagreement(self, ours: np.ndarray, theirs: np.ndarray, tolerance: float) -> float:
        cut = np.log(self.thresholds / (1 - self.thresholds))  # the thresholds as logits
        is_clear = np.abs(theirs - cut) > 2 * tolerance * np.abs(theirs).max()
        return float(np.mean(is_clear & ((ours >= cut) != (theirs >= cut))))

    def _logits(self, model: Model, inputs: Inputs) -> jax.Array:
        """Returns the model's logits [batch, labels], and refuses any other shape."""
        count = len(self.names)
        meaning = f"one logit for each of the {count} labels"
        return require_output(model(inputs), inputs, [(count,)], meaning)

    def _counts(self, evaluation: Evaluation) -> Counts:
        true = evaluation.split.labels > 0
        predicted = evaluation.per_example["probabilities"] >= self.thresholds
        return Counts(*(evaluation.split.weights @ x for x in (true, predicted, true & predicted)))

    def _average_precisions(self, evaluation: Evaluation) -> np.ndarray:
        return np.array([metrics.average_precision(*x) for x in _rankings(evaluation)])


def _rankings(evaluation: Evaluation) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Returns for each label the truth, the probability and the weight of every example."""
    split, weights = evaluation.split, evaluation.split.weights
    columns = zip(split.labels.T > 0, evaluation.per_example["probabilities"].T, strict=True)
    return [(truth, probabilities, weights) for truth, probabilities in columns]


def _best_threshold(truth: np.ndarray, probabilities: np.ndarray, weights: np.ndarray) -> float:
    """Returns the threshold with the best F1, shrunk towards 0.5 if positives are few."""
    scores, true, false = metrics.ranked_counts(truth, probabilities, weights)
    best = np.argmax(Counts(true[-1], true + false, true).f1)
    # The threshold lies midway to the next score, so that rounding cannot move an example across.
    midway = (scores[best] + np.append(scores, 0)[best + 1]) / 2
    positives = np.count_nonzero(truth * weights)
    trust = positives / (positives + _HALF_TRUST)
    return float(0.5 + trust * (midway - 0.5))
