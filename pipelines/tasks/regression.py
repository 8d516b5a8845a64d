"""The task that predicts one number for each example, or several."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ropeway.errors import UserError
from ropeway.pipelines.data.splits import Batch, Dataset, Split
from ropeway.pipelines.tasks import calibration
from ropeway.pipelines.tasks.built_in import (
    Entries,
    Inputs,
    Model,
    as_served,
    for_each_member,
    require_labels,
    require_output,
)
from ropeway.pipelines.tasks.task import (
    Artifacts,
    Evaluation,
    Facts,
    PerExample,
    Predictions,
    Task,
    Total,
)
from ropeway.ranges import Positive, Probability

# The least standard deviation, relative to the labels' mean. float32 has about 100 steps within it.
_FINEST_SPREAD = 1e-5


class Regression(Task):
    """Trains on standardised labels, and gives metrics and predictions in the labels' units."""

    directions = {"rmse": "min", "mae": "min", "r2": "max"}  # noqa: RUF012
    label_kind = "numbers"

    def __init__(
        self,
        mean: Sequence[float],
        std: Sequence[float],
        label_names: Sequence[str] = (),
        loss: Literal["squared", "absolute", "huber"] = "squared",
        huber_delta: Positive = 1.0,
        interval: Probability | None = None,
        error_bounds: Sequence[Sequence[Sequence[float]]] = (),
    ) -> None:
        # For each label: some predictions, and the least and greatest error at each.
        self.interval, self.error_bounds = interval, list(map(np.array, error_bounds))
        self.mean, self.std = np.array(mean, np.float32), np.array(std, np.float32)
        numbered = [f"prediction_{n}" for n in range(len(mean))]
        self.names = label_names or (numbered if len(mean) > 1 else ["prediction"])
        self.loss, self.huber_delta = loss, huber_delta
        # The first metric picks the weights, and only R² counts labels of any scale alike.
        if len(mean) > 1 and type(self) is Regression:
            self.directions = {"r2": "max", **self.directions}

    @staticmethod
    def measure(data: Dataset) -> Facts:
        require_labels(data, "regression", (0, 1), "a number or a row of them for each example")
        labels = _labels(data.train)
        mean, std, varies = labels.mean(axis=0), labels.std(axis=0), np.ptp(labels, axis=0) > 0
        for column in np.flatnonzero(varies & (std < _FINEST_SPREAD * np.abs(mean))):
            raise UserError(
                f"The labels of {data.source.origin} vary by {std[column]:.3g} around "
                f"{mean[column]:.9g}, which float32 cannot resolve. Subtract a constant from them."
            )
        return {"mean": mean.tolist(), "std": np.where(varies, std, 1).tolist()}

    @staticmethod
    def output_size(data: Dataset) -> int:
        return int(np.prod(data.source.train.labels.shape[1:]))

    def describe(self) -> str:
        labels = f"labels standardised from {self.mean[0]:g} ± {self.std[0]:g}"
        if len(self.names) > 1:
            labels = f"{len(self.names):,} standardised labels"
        if not self.mean.any() and (self.std == 1).all():
            labels = "labels as they are"
        intervals = f", with intervals of {100 * self.interval:g}%" if self.interval else ""
        return f"{self.loss} loss on {labels}{intervals}"

    @for_each_member
    def losses(self, model: Model, batch: Batch, training: bool) -> Entries:
        outputs = self._outputs(model, batch["inputs"])  # [batch, labels]
        labels = batch["labels"].reshape(outputs.shape)
        error = outputs - (labels - self.mean) / self.std
        loss = {
            "squared": optax.l2_loss(error),  # half the square, as the Huber loss is near 0
            "absolute": jnp.abs(error),
            "huber": optax.huber_loss(error, delta=self.huber_delta),
        }[self.loss]
        entries: Entries = {
            "loss": loss.mean(axis=1),
            "mae": (jnp.abs(error) * self.std).mean(axis=1),
        }
        if training:
            return entries
        predicted = outputs * self.std + self.mean
        if self.error_bounds:
            lower, upper = self._interval(predicted)
            entries["coverage"] = ((lower <= labels) & (labels <= upper)).astype(float).mean(axis=1)
            entries["interval_width"] = (upper - lower).mean(axis=1)
        if self.interval:
            entries["predicted"] = PerExample(predicted)
        return entries | {"squared_error": Total(error**2)}

    def scores(self, evaluation: Evaluation) -> dict[str, float]:
        """Returns RMSE and R², each averaged over the labels as in scikit-learn."""
        rmse, r2 = self._by_label(evaluation)
        return {"rmse": rmse.mean(), "r2": r2.mean()}

    def baseline(self, train: Split, split: Split) -> dict[str, float]:
        """Scores always predicting the training split's mean."""
        error = _labels(split) - np.average(_labels(train), axis=0, weights=train.weights)
        totals = {"squared_error": split.weights @ np.square(error / self.std)}
        mae = np.average(np.abs(error).mean(axis=1), weights=split.weights)
        return {"mae": mae} | self.scores(Evaluation(split, {}, totals, {}))

    def calibrate(self, validation: Evaluation) -> Facts:
        """Measures the errors from which the intervals follow, if `interval` is set."""
        if not self.interval:
            return {}
        split, predicted = validation.split, validation.per_example["predicted"]
        pairs = zip(predicted.T, _labels(split).T, strict=True)
        bounds = [calibration.error_bounds(*x, split.weights, self.interval) for x in pairs]
        return {"error_bounds": bounds}

    def report(
        self,
        run: Artifacts,
        name: str,
        evaluation: Evaluation,
        predict: Callable[[Split], Predictions],
    ) -> None:
        from ropeway.pipelines.tasks.reports import amounts

        rmse, r2 = self._by_label(evaluation)
        amounts.report(run, name, evaluation.split, predict, self.names, rmse, r2)

    def audit(self, run: Artifacts, data: Dataset) -> dict[str, float]:
        from ropeway.pipelines.tasks.reports import amounts

        amounts.draw_histograms(run, data, self.names)
        return {}

    def predict(self, model: Model, inputs: Inputs) -> dict[str, jax.Array]:
        outputs = {"predictions": self._outputs(model, inputs) * self.std + self.mean}
        if self.error_bounds:
            outputs["lower"], outputs["upper"] = self._interval(outputs["predictions"])
        return outputs

    def served_columns(self) -> dict[str, Sequence[str]]:
        ends = ("lower", "upper") if self.error_bounds else ()
        return {"predictions": self.names} | {x: [f"{y} {x}" for y in self.names] for x in ends}

    def tabulate(
        self, predictions: Predictions, names: Sequence[str], folder: Path
    ) -> Mapping[str, object]:
        return as_served(self, predictions)

    def metric_arguments(
        self, split: Split, predictions: Predictions
    ) -> tuple[np.ndarray, np.ndarray]:
        labels = split.labels  # both get this shape, so that their difference cannot broadcast
        return labels, predictions["predictions"].astype(np.float64).reshape(labels.shape)

    def soft_labels(self, labels: np.ndarray) -> np.ndarray:
        return labels

    def _outputs(self, model: Model, inputs: Inputs) -> jax.Array:
        """Returns the standardised outputs [batch, labels]. For one label, [batch] is accepted."""
        count = len(self.names)
        shapes: list[tuple[int, ...]] = [(1,), ()] if count == 1 else [(count,)]
        meaning = f"{count} number{'s' * (count != 1)} for each example"
        return require_output(model(inputs), inputs, shapes, meaning)

    def _interval(self, predicted: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the lower and upper ends [batch, labels], which always hold the predictions."""
        errors = []
        for index, (knots, *bounds) in enumerate(self.error_bounds):
            # A sum of ramps interpolates without a search, which not every back end has.
            widths = np.maximum(np.diff(knots), _FINEST_SPREAD * self.std[index])
            ramps = jnp.clip((predicted[:, index, None] - knots[:-1]) / widths, 0, 1)
            errors.append([x[0] + (ramps * np.diff(x)).sum(axis=1) for x in bounds])
        below, above = (jnp.stack(x, axis=1) for x in zip(*errors, strict=True))
        return predicted + jnp.minimum(below, 0), predicted + jnp.maximum(above, 0)

    def _by_label(self, evaluation: Evaluation) -> tuple[np.ndarray, np.ndarray]:
        """Returns each label's root mean squared error and R²."""
        labels, weights = _labels(evaluation.split), evaluation.split.weights
        mse = evaluation.totals["squared_error"] / weights.sum() * self.std.astype(np.float64) ** 2
        labels = labels - labels[0]  # so that a constant label's variance is exactly 0
        variance = np.average((labels - np.average(labels, 0, weights)) ** 2, 0, weights)
        # A constant label has no variance to explain. Its R² is 1 if predicted exactly, and else 0.
        r2 = np.where(variance > 0, 1 - mse / np.where(variance > 0, variance, 1), mse == 0)
        return np.sqrt(mse), r2


def _labels(split: Split) -> np.ndarray:
    """Returns the labels as float64 [examples, labels]."""
    return split.labels.reshape(len(split), -1).astype(np.float64)
