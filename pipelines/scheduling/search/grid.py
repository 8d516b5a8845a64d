"""The `Search` protocol, and grid search."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from ropeway.conf.overrides import grid, is_sweep
from ropeway.pipelines.scheduling.graph import Point, Trial
from ropeway.pipelines.stages.stage import Pruner


class Search(Protocol):
    """A strategy that chooses the points of a sweep, each of them once.

    It is built from `sweep._target_`, and is given `overrides`. Its pruners get scores that are
    signed so that higher is better.
    """

    total: int  # the number of trials
    adapts: bool  # whether the points are drawn during the sweep, and judged by validation scores
    is_exhausted: bool  # whether the space has fewer points than were asked for
    known: list[Point]  # the points to check before any trial starts: all, or the space's edges

    def remember(self, points: Mapping[int, Point]) -> None:
        """Takes note of the points that an earlier start of the sweep chose, by trial number."""

    def ask(self, number: int) -> tuple[Point, Pruner | None] | None:
        """Returns the next trial's point and pruner, or None if no new point is left."""

    def tell(self, trial: Trial) -> None:
        """Takes note of the result of a trial that has ended."""


class Grid:
    """A `Search` that tries every combination of the swept values once."""

    adapts = is_exhausted = False

    def __init__(self, overrides: Sequence[str]) -> None:
        points = grid(list(filter(is_sweep, overrides)))
        self.known = list(dict.fromkeys(map(tuple, points)))
        self.total = len(self.known)

    def remember(self, points: Mapping[int, Point]) -> None:
        pass

    def ask(self, number: int) -> tuple[Point, None]:
        return self.known[number], None

    def tell(self, trial: Trial) -> None:
        pass
