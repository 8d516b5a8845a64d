"""A learning rate that falls when validation has stopped improving."""

from dataclasses import dataclass, replace

from ropeway.ranges import SIGNS, Direction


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
