"""The rules that act on validation scores: the best weights, early stopping, and plateaus."""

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


@dataclass(frozen=True)
class PlateauState:
    """How far the learning rate has been lowered, and the counters for the next reduction."""

    share: float = 1.0  # the factor on optimizer.lr
    best: float | None = None  # the best score, signed so that larger is better
    waited: int = 0  # validations without improvement
    cooling: int = 0  # validations that remain of the cooldown


@dataclass(frozen=True)
class PlateauRule:
    """Lowers the rate by `factor` after more than `patience` validations without improvement."""

    monitor: str
    direction: Direction
    factor: float
    patience: int
    threshold: float = 0.0  # the relative gain that counts as an improvement
    cooldown: int = 0  # validations after a reduction that do not count against the patience
    final: float = 0.0  # the lowest factor on optimizer.lr

    def updated(self, state: PlateauState, scores: dict[str, float]) -> PlateauState:
        """Returns the state after a validation with these scores."""
        score, best = SIGNS[self.direction] * scores[self.monitor], state.best
        if best is None or score > best + self.threshold * abs(best):
            state = replace(state, best=score, waited=0)
        else:
            state = replace(state, waited=state.waited + 1)
        if state.cooling:
            return replace(state, waited=0, cooling=state.cooling - 1)
        if state.waited <= self.patience:
            return state
        lowered = max(state.share * self.factor, self.final)
        return replace(state, share=lowered, waited=0, cooling=self.cooldown)
