"""What a search is, and the simplest one."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from ropeway.conf.overrides import grid, is_sweep
from ropeway.pipelines.scheduling.graph import Point, Trial
from ropeway.pipelines.stages.stage import Pruner


class Search(Protocol):
    """A strategy that chooses the points of a sweep, each of them once.

    It is built from `sweep._target_`, with `overrides`. To its pruner, higher scores are better.
    """

    total: int
    adapts: bool  # whether its points are chosen as it goes, by validation scores
    is_exhausted: bool  # whether the space has fewer points than were asked for
    known: list[Point]  # to check before any trial starts: every point, or the edges of the space

    def remember(self, points: Mapping[int, Point]) -> None:
        """An earlier start of the sweep has chosen these points, by their trials' numbers."""

    def ask(self, number: int) -> tuple[Point, Pruner | None] | None:
        """The next trial's point, or None if there is no new one."""

    def tell(self, trial: Trial) -> None:
        """The trial has ended."""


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
