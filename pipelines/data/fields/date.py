"""A table's column of dates, with or without a time."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np

from .column import Column

if TYPE_CHECKING:
    from .table import Table

_YEAR, _WEEK = 365.2425, 7  # in days


@dataclass(frozen=True, kw_only=True)
class Date(Column):
    """A moment, as its trend, its season, its hour and its weekday."""

    day_first: bool | None = None  # how 01/02/2024 is read, if the training file showed it
    span: tuple[float, float] = (0, 0)  # the first and the last value in training

    heading = "dates"
    dtype = np.float64
    is_plain = False

    @classmethod
    def propose(cls, table: "Table", index: int, **_: object) -> Self:
        return cls(name=table.name(index), day_first=table.columns[index].day_first())

    def covering(self, columns: list[tuple["Table", int]]) -> Self:
        stated = columns[0][0].day_first
        return self if stated is None else replace(self, day_first=stated)

    def inherit(self, trained: Self) -> Self:
        return replace(trained, day_first=self.day_first)

    def parse(self, table: "Table", index: int) -> np.ndarray:
        return table.dates(index, self.day_first)

    def fit(self, values: np.ndarray) -> Self:
        first, last = np.nan_to_num([np.fmin.reduce(values), np.fmax.reduce(values)]).tolist()
        return replace(super().fit(values), span=(first, last))

    def features(self, filled: np.ndarray) -> list[np.ndarray]:
        angles = 2 * np.pi * np.c_[filled / _YEAR % 1, filled % 1]
        weekday = (filled // 1 % _WEEK)[:, None] == np.arange(_WEEK)
        trend = filled.clip(*self.span) - self.span[0]  # which a network would not continue well
        return [trend, np.sin(angles), np.cos(angles), weekday]

    def decode(self, value: float) -> str:
        return str(np.datetime64(round(value * 86_400), "s")).removesuffix("T00:00:00")

    @property
    def _treatment(self) -> str:
        return {True: "day first", False: "month first", None: ""}[self.day_first]
