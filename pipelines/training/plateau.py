"""A learning rate that falls when validation has stopped improving."""

from dataclasses import dataclass, replace

from ropeway.ranges import SIGNS, Direction


@dataclass(frozen=True)
class PlateauState:
    """How far the rate has been lowered, and how near the next change is."""

    share: float = 1.0  # of optimizer.lr
    best: float | None = None  # larger being better
    waited: int = 0  # validations without improvement
    cooling: int = 0  # validations that are still to pass before any counts


@dataclass(frozen=True)
class PlateauRule:
    """Lowers the rate by `factor` after more than `patience` validations without improvement."""

    monitor: str
    direction: Direction
    factor: float
    patience: int
    threshold: float = 0.0
    cooldown: int = 0
    final: float = 0.0

    def updated(self, state: PlateauState, scores: dict[str, float]) -> PlateauState:
        score, best = SIGNS[self.direction] * scores[self.monitor], state.best
        if best is None or score > best + self.threshold * abs(best):
            state = replace(state, best=score, waited=0)
        else:
            state = replace(state, waited=state.waited + 1)
        if state.cooling:
            return replace(state, waited=0, cooling=state.cooling - 1)
        if state.waited <= self.patience:
            return state
        share = max(state.share * self.factor, self.final)
        return replace(state, share=share, waited=0, cooling=self.cooldown)
