"""Which points a sweep tries."""

from collections.abc import Sequence
from typing import Protocol

from ropeway.conf.overrides import grid, is_sweep
from ropeway.pipelines.stages.stage import Pruner
from ropeway.pipelines.sweeps.trial import Trial

Point = tuple[str, ...]  # an override for each swept key


class Search(Protocol):
    """A strategy that chooses the points of a sweep.

    It is built from `sweep._target_`, with `overrides`. To its pruner, higher scores are better.
    """

    total: int
    adapts: bool  # whether its points are chosen as it goes, by validation scores
    known: list[Point]  # to check before any trial starts: every point, or the edges of the space

    def ask(self, number: int, point: Point | None) -> tuple[Point, Pruner | None]:
        """`point` is given if an earlier start of the sweep has chosen it already."""

    def tell(self, trial: Trial) -> None:
        """The trial has ended."""


class Grid:
    """A `Search` that tries every combination of the swept values once."""

    adapts = False

    def __init__(self, overrides: Sequence[str]) -> None:
        points = grid(list(filter(is_sweep, overrides)))
        self.known = list(dict.fromkeys(map(tuple, points)))
        self.total = len(self.known)

    def ask(self, number: int, point: Point | None) -> tuple[Point, None]:
        return self.known[number], None

    def tell(self, trial: Trial) -> None:
        pass
