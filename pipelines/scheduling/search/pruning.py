"""Pruning, which stops a trial that falls behind the trials that have finished."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

Curve = tuple[Sequence[int], Sequence[float]]  # the examples seen and the score at each validation


@dataclass(frozen=True)
class MedianPruner:
    """A `Pruner` that compares a trial's best score with the median of finished trials' scores.

    The finished trials' scores are taken after the same number of examples, so that different batch
    sizes compare fairly.
    """

    finished: Sequence[Curve]
    warmup_validations: int

    def __call__(self, scores: Sequence[float], examples: Sequence[int] | None = None) -> bool:
        if len(scores) <= self.warmup_validations:
            return False
        if examples is None:
            index = len(scores) - 1
            others = [theirs[index] for _, theirs in self.finished if index < len(theirs)]
        else:
            others = [_score_after(curve, examples[-1]) for curve in self.finished]
        others = [score for score in others if not math.isnan(score)]
        best = max((score for score in scores if not math.isnan(score)), default=-math.inf)
        return bool(others) and best < statistics.median(others)


def _score_after(curve: Curve, examples: int) -> float:
    """Interpolates the score after this many examples. It is NaN before the first validation."""
    import numpy as np

    return float(np.interp(examples, *curve, left=math.nan)) if curve[0] else math.nan
