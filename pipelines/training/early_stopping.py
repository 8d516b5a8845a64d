"""Early stopping, and the choice of the best weights."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ropeway.pipelines.training.state import Weights
from ropeway.ranges import SIGNS, Direction


@dataclass(frozen=True)
class Best:
    """The best validation so far."""

    step: int
    scores: dict[str, float]
    weights: Weights
    mark: float  # the signed score at the last improvement of more than `min_delta`
    waited: int  # validations since that improvement


@dataclass(frozen=True)
class EarlyStopping:
    """Ranks validations by one metric. Without a `patience`, it never stops a run."""

    monitor: str = "loss"
    direction: Direction = "min"
    patience: int | None = None
    min_delta: float = 0.0
    keeps_last: bool = False  # whether each validation's weights replace the best, however good

    def rank(self, scores: Mapping[str, float]) -> tuple[float, float]:
        """Returns a sort key for which larger is better.

        Ties, which are common for accuracy, go to the lower loss.
        """
        score = SIGNS[self.direction] * scores[self.monitor]
        return -math.inf if math.isnan(score) else score, -scores["loss"]

    def updated(
        self, best: Best | None, step: int, scores: dict[str, float], weights: Weights
    ) -> Best:
        """Returns the best validation, given one more.

        Any improvement replaces the best weights, but only one of more than `min_delta` resets the
        patience.
        """
        score = self.rank(scores)[0]
        if best is None or score > best.mark + self.min_delta:
            return Best(step, scores, weights, mark=score, waited=0)
        if self.keeps_last or self.rank(scores) > self.rank(best.scores):
            best = replace(best, step=step, scores=scores, weights=weights)
        return replace(best, waited=best.waited + 1)

    def out_of_patience(self, best: Best) -> bool:
        return self.patience is not None and best.waited >= self.patience
