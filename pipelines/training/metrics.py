"""Scores of a whole split, computed on the host in float64."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ropeway.conf.build import bind_function
from ropeway.conf.schema import MetricConfig


@dataclass(frozen=True, eq=False)
class Predictions:
    labels: np.ndarray  # [examples]
    logits: np.ndarray  # [examples, classes]
    losses: np.ndarray  # [examples]

    @cached_property
    def predicted(self) -> np.ndarray:
        return self.logits.argmax(axis=1)

    @cached_property
    def probabilities(self) -> np.ndarray:
        odds = np.exp(self.logits.astype(np.float64) - self.logits.max(axis=1, keepdims=True))
        return odds / odds.sum(axis=1, keepdims=True)

    @cached_property
    def per_class(self) -> dict[str, np.ndarray]:
        def count(classes: np.ndarray) -> np.ndarray:
            return np.bincount(classes, minlength=self.logits.shape[1])

        support, chosen = count(self.labels), count(self.predicted)
        hits = count(self.labels[self.labels == self.predicted])
        return {
            "precision": hits / np.maximum(chosen, 1),
            "recall": hits / np.maximum(support, 1),
            "f1": 2 * hits / np.maximum(support + chosen, 1),
            "examples": support,
            "predicted": chosen,
        }


class Scorer:
    """The built-in metrics, and the user's own."""

    def __init__(self, own: Mapping[str, MetricConfig]) -> None:
        self._own: dict[str, Callable[[np.ndarray, np.ndarray], float]] = {
            name: bind_function(metric, f"metrics.{name}", "labels", "probabilities")
            for name, metric in own.items()
        }

    def __call__(self, predictions: Predictions) -> dict[str, float]:
        by_class = predictions.per_class
        present = by_class["examples"] > 0
        scores = {
            "loss": predictions.losses.mean(dtype=np.float64),
            "accuracy": np.mean(predictions.predicted == predictions.labels),
            "macro_f1": by_class["f1"][present | (by_class["predicted"] > 0)].mean(),
            "balanced_accuracy": by_class["recall"][present].mean(),
        }
        for name, metric in self._own.items():
            scores[name] = metric(predictions.labels, predictions.probabilities)
        return {name: float(score) for name, score in scores.items()}
