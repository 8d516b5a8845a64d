"""Metrics from counts and scores, in float64. scikit-learn's take three seconds to import."""

import math
from typing import Literal, NamedTuple

import numpy as np

from ropeway.errors import UserError

ClassWeights = Literal["balanced"] | tuple[float, ...] | None


class Counts(NamedTuple):
    """For each class or label: how often it is true, predicted, and both."""

    true: np.ndarray
    predicted: np.ndarray
    hits: np.ndarray

    @property
    def precision(self) -> np.ndarray:
        return self.hits / np.maximum(self.predicted, 1)

    @property
    def recall(self) -> np.ndarray:
        return self.hits / np.maximum(self.true, 1)

    @property
    def f1(self) -> np.ndarray:
        return 2 * self.hits / np.maximum(self.true + self.predicted, 1)

    @property
    def iou(self) -> np.ndarray:
        return self.hits / np.maximum(self.true + self.predicted - self.hits, 1)

    @property
    def occurs(self) -> np.ndarray:
        """Whether each is true or predicted at all."""
        return self.true + self.predicted > 0


def ranked_counts(truth: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each distinct score, falling, with the true and false positives that reach it."""
    order = np.argsort(-scores, kind="stable")
    ends = np.append(np.flatnonzero(np.diff(scores[order])), len(order) - 1)
    true_positives = np.cumsum(truth[order], dtype=np.float64)[ends]
    return scores[order][ends], true_positives, ends + 1 - true_positives


def roc_auc(truth: np.ndarray, scores: np.ndarray) -> float:
    """The area under the ROC curve. It is NaN unless both outcomes occur."""
    _, true, false = ranked_counts(truth, scores)
    if not (true[-1] and false[-1]):
        return math.nan
    return float(np.trapezoid(np.append(0, true) / true[-1], np.append(0, false) / false[-1]))


def average_precision(truth: np.ndarray, scores: np.ndarray) -> float:
    """The precision at each threshold, weighted by the recall that it adds. 0 without positives."""
    _, true, false = ranked_counts(truth, scores)
    return float(np.diff(true, prepend=0) @ (true / (true + false)) / max(true[-1], 1))


def differing_choices(ours: np.ndarray, theirs: np.ndarray, tolerance: float) -> float:
    """The share of rows of logits with another maximum, where theirs was not a near tie."""
    at_our_choice = np.take_along_axis(theirs, ours.argmax(axis=-1)[..., None], axis=-1)[..., 0]
    return float(
        np.mean(theirs.max(axis=-1) - at_our_choice > 2 * tolerance * np.abs(theirs).max())
    )


def weights_by_class(asked: ClassWeights, sizes: list[int], count: int) -> np.ndarray | None:
    """What `train.class_weights` means for classes of these sizes."""
    if asked == "balanced":  # every class weighs the same in all, and an example 1 on average
        return (sum(sizes) / np.count_nonzero(sizes) / np.maximum(sizes, 1)).astype(np.float32)
    if asked is not None and len(asked) != count:
        raise UserError(
            f"train.class_weights has {len(asked)} values for {count} classes. Give one for each."
        )
    return None if asked is None else np.array(asked, np.float32)
