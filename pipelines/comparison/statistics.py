"""Means with confidence intervals, and paired tests corrected for multiple comparisons."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special  # loads in a quarter of the time of scipy.stats


class Scores(NamedTuple):
    """A row's scores, by seed or by the fold of a cross-validation."""

    by_unit: Mapping[str, float]
    folds: int | None = None

    def standard_error(self, std: float, count: int) -> float:
        """Returns the standard error of a mean of `count` scores.

        Folds overlap in their training examples, so they get Nadeau and Bengio's (2003) correction.
        """
        held_out_per_trained = 1 / (self.folds - 1) if self.folds else 0
        return std * (1 / count + held_out_per_trained) ** 0.5

    def minus(self, other: "Scores") -> np.ndarray:
        """Returns the differences in score, for each seed or fold that both rows have."""
        return np.array(
            [x - other.by_unit[k] for k, x in self.by_unit.items() if k in other.by_unit]
        )


@dataclass(frozen=True)
class Summary:
    """A mean, standard deviation and confidence interval, each None with too few scores."""

    mean: float | None
    std: float | None = None
    low: float | None = None
    high: float | None = None


def summarise(scores: Scores, alpha: float) -> Summary:
    """Returns the scores' mean, standard deviation and t interval at confidence 1 - alpha."""
    values = np.array(list(scores.by_unit.values()))
    if len(values) < 2:
        return Summary(float(values[0]) if len(values) else None)
    mean, std = float(values.mean()), float(values.std(ddof=1))
    critical_t = -float(special.stdtrit(len(values) - 1, alpha / 2))
    margin = critical_t * scores.standard_error(std, len(values))
    return Summary(mean, std, mean - margin, mean + margin)


def paired_p(these: Scores, those: Scores) -> float | None:
    """Returns the p-value of a two-sided paired t-test over what both rows have.

    With fewer than two such seeds or folds, it returns None.
    """
    differences = these.minus(those)
    if (count := len(differences)) < 2:
        return None
    mean, std = differences.mean(), differences.std(ddof=1)
    if std <= 1e-9 * abs(mean):
        # Accuracy moves in steps, so equal differences happen by chance, and t would be infinite.
        # Use the sign test instead, which needs no standard deviation.
        return 2.0 ** (1 - count) if mean else 1.0
    return float(2 * special.stdtr(count - 1, -abs(mean) / these.standard_error(std, count)))


def holm(p_values: Sequence[float]) -> list[float]:
    """Returns the p-values with Holm's correction, in their given order.

    The chance of any false finding among them then stays within the level.
    """
    order = np.argsort(p_values)
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(
        np.array(p_values)[order] * np.arange(len(order), 0, -1)
    )
    return np.minimum(adjusted, 1).tolist()


def against(rows: Sequence[Scores], anchor: int, *, chosen_beforehand: bool) -> dict[int, float]:
    """Returns the adjusted p-value of each row that can be tested against the anchor.

    Unless the anchor was chosen beforehand, it was picked by looking at all rows, so every pair of
    rows counts towards the correction.
    """
    testable = [index for index, row in enumerate(rows) if len(row.by_unit) > 1]
    pairs = [
        pair
        for pair in itertools.combinations(testable, 2)
        if anchor in pair or not chosen_beforehand
    ]
    tested = {(a, b): p for a, b in pairs if (p := paired_p(rows[a], rows[b])) is not None}
    adjusted = zip(tested, holm(list(tested.values())), strict=True) if tested else ()
    return {b if a == anchor else a: p for (a, b), p in adjusted if anchor in (a, b)}
