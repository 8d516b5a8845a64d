"""Metrics from counts and scores, in float64.

They are written here because scikit-learn's metrics take three seconds to import.
"""

import math
from typing import Literal, NamedTuple

import numpy as np

from ropeway.errors import UserError

ClassWeights = Literal["balanced"] | tuple[float, ...] | None


class Counts(NamedTuple):
    """How often each class or label is true, is predicted, and is both."""

    true: np.ndarray
    predicted: np.ndarray
    hits: np.ndarray

    @property
    def precision(self) -> np.ndarray:
        return _share(self.hits, self.predicted)

    @property
    def recall(self) -> np.ndarray:
        return _share(self.hits, self.true)

    @property
    def f1(self) -> np.ndarray:
        return _share(2 * self.hits, self.true + self.predicted)

    @property
    def iou(self) -> np.ndarray:
        return _share(self.hits, self.true + self.predicted - self.hits)

    @property
    def occurs(self) -> np.ndarray:
        """Whether each class is true or predicted at least once."""
        return self.true + self.predicted > 0


def _share(part: np.ndarray | float, whole: np.ndarray) -> np.ndarray:
    return part / np.where(whole > 0, whole, 1)


def ranked_counts(
    truth: np.ndarray, scores: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Returns the distinct scores, highest first, and the true and false positives at each.

    The positives at a score are the examples whose own score is at least as high.
    """
    order = np.argsort(-scores, kind="stable")
    ends = np.append(np.flatnonzero(np.diff(scores[order])), len(order) - 1)
    true, false = (np.cumsum((x * weights)[order], dtype=np.float64)[ends] for x in (truth, ~truth))
    return scores[order][ends], true, false


def roc_auc(truth: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> float:
    """Returns the area under the ROC curve, or NaN unless both outcomes occur."""
    _, true, false = ranked_counts(truth, scores, weights)
    if not (true[-1] and false[-1]):
        return math.nan
    return float(np.trapezoid(np.append(0, true) / true[-1], np.append(0, false) / false[-1]))


def average_precision(truth: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> float:
    """Returns the mean precision over all thresholds, weighted by the recall that each adds.

    It is 0 if there are no positives.
    """
    _, true, false = ranked_counts(truth, scores, weights)
    return float(_share(np.diff(true, prepend=0) @ _share(true, true + false), true[-1]))


def differing_choices(ours: np.ndarray, theirs: np.ndarray, tolerance: float) -> float:
    """Returns the fraction of rows of logits whose argmax differs, leaving out near ties.

    A row is a near tie if `theirs` scores both choices alike, within the tolerance.
    """
    at_our_choice = np.take_along_axis(theirs, ours.argmax(axis=-1)[..., None], axis=-1)[..., 0]
    margin = theirs.max(axis=-1) - at_our_choice
    return float(np.mean(margin > 2 * tolerance * np.abs(theirs).max()))


def weights_by_class(requested: ClassWeights, sizes: list[float], count: int) -> np.ndarray | None:
    """Returns each class's weight for the setting `train.class_weights`, or None if it is unset."""
    if requested == "balanced":  # every class has the same total weight, and the mean weight is 1
        return _share(sum(sizes) / np.count_nonzero(sizes), np.array(sizes)).astype(np.float32)
    if requested is not None and len(requested) != count:
        raise UserError(
            f"train.class_weights has {len(requested)} values for {count} classes. "
            "Give one for each."
        )
    return None if requested is None else np.array(requested, np.float32)
