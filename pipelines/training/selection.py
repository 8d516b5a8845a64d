"""Which weights are the best so far, and when to stop waiting for better ones."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ropeway.conf.schema import Experiment
from ropeway.pipelines.training.state import Weights
from ropeway.ranges import SIGNS


@dataclass(frozen=True)
class Best:
    step: int
    scores: dict[str, float]
    weights: Weights
    mark: float  # the monitored score, larger being better, when the patience was last reset
    waited: int  # validations since then


class Selection:
    def __init__(self, experiment: Experiment) -> None:
        self._train = experiment.train
        self._sign = SIGNS[experiment.monitor_direction]

    def rank(self, scores: Mapping[str, float]) -> tuple[float, float]:
        """Larger is better. Ties, which are common for accuracy, go to the lower loss."""
        score = self._sign * scores[self._train.monitor]
        return -math.inf if math.isnan(score) else score, -scores["loss"]

    def updated(
        self, best: Best | None, step: int, scores: dict[str, float], weights: Weights
    ) -> Best:
        score = self.rank(scores)[0]
        if best is None or score > best.mark + self._train.min_delta:
            return Best(step, scores, weights, mark=score, waited=0)
        if self.rank(scores) > self.rank(best.scores):
            best = replace(best, step=step, scores=scores, weights=weights)
        return replace(best, waited=best.waited + 1)

    def out_of_patience(self, best: Best | None) -> bool:
        patience = self._train.patience
        return best is not None and patience is not None and best.waited >= patience
