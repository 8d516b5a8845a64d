"""How a table's columns become a model's inputs. The encoding is stored with the weights.

Cells are first parsed into *values*, one float for each cell: a number, 0 or 1 for a boolean, days
since 1970 for a date, or a category's code. A gap (a missing value) is NaN. The values are then
encoded as the model's inputs.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np

Kind = Literal["number", "boolean", "category", "date"]
KINDS = get_args(Kind)
RARE = 0  # the code of every category that is not listed
_YEAR, _WEEK = 365.2425, 7  # in days


@dataclass(frozen=True)
class Column:
    """One input column: how its cells are read, and what was measured on the training split."""

    name: str
    kind: Kind = "number"
    position: int = 0  # in the training file
    categories: tuple[str, ...] = ()  # their codes count from 1
    na_is_value: bool = False
    day_first: bool | None = None  # how 01/02/2024 is read, if the training file showed it
    fill: float | None = 0.0  # the value for a gap; None refuses gaps
    has_indicator: bool = False  # whether a feature marks its gaps
    is_embedded: bool = False
    span: tuple[float, float] = (0, 0)  # a date's first and last value
    bounds: tuple[float, float] | None = None  # to which the model clips a number

    def codes(self, categories: Sequence[str]) -> np.ndarray:
        """Returns each category's code, which is `RARE` for a category that is not listed."""
        known = {category: code for code, category in enumerate(self.categories, 1)}
        return np.array([known.get(category, RARE) for category in categories], np.float32)

    def text(self, value: float) -> str:
        """Returns a value as a cell would show it."""
        if np.isnan(value):
            return ""
        if self.kind == "category":
            return ("(rare)", *self.categories)[int(value)]
        if self.kind == "date":
            return str(np.datetime64(round(value * 86_400), "s")).removesuffix("T00:00:00")
        return str(bool(value)).lower() if self.kind == "boolean" else f"{value:.7g}"

    def filled(self, values: np.ndarray) -> np.ndarray:
        """Returns the values with each gap replaced by `fill`."""
        return np.where(np.isnan(values), self.fill or 0, values)

    def features(self, values: np.ndarray) -> np.ndarray:
        """Maps values [rows] to [rows, features].

        An embedded category has no features, apart from any indicator of its gaps.
        """
        filled = self.filled(values)
        if self.kind == "category":
            count = 0 if self.is_embedded else len(self.categories)
            blocks = [filled[:, None] == np.arange(1, count + 1)]
        elif self.kind == "date":
            angles = 2 * np.pi * np.c_[filled / _YEAR % 1, filled % 1]  # the season and the hour
            weekday = (filled // 1 % _WEEK)[:, None] == np.arange(_WEEK)
            # A network does not extrapolate a trend well, so dates are clipped to `span`.
            blocks = [
                filled.clip(*self.span) - self.span[0],
                np.sin(angles),
                np.cos(angles),
                weekday,
            ]
        else:
            blocks = [filled]
        return np.column_stack([*blocks, np.isnan(values)] if self.has_indicator else blocks)


@dataclass(frozen=True)
class Encoding:
    """The input columns of a table, in the order in which the model reads them."""

    columns: tuple[Column, ...]
    has_header: bool = True  # without one, a column's name is its position
    width: int = 0  # of the training file, with its labels and ids
    label_positions: tuple[int, ...] = ()
    id_columns: tuple[str, ...] = ()
    missing_values: tuple[str, ...] = ()  # spellings of a gap, beyond the usual ones
    one_hot_limit: int = 0  # a column with more categories is embedded
    has_decimal_commas: bool = False  # if so, the text 1.234 in a request may mean 1234

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Encoding":
        """Rebuilds an encoding from its stored fields."""
        return cls(**{**fields, "columns": tuple(Column(**x) for x in fields["columns"])})

    @property
    def header(self) -> tuple[str, ...]:
        """The columns' names, if the training file had any."""
        return tuple(column.name for column in self.columns) if self.has_header else ()

    @property
    def takes_arrays(self) -> bool:
        """Whether all columns are numbers or booleans, so that an array can stand for the table."""
        return all(column.kind in ("number", "boolean") for column in self.columns)

    @property
    def is_identity(self) -> bool:
        """Whether encoding changes nothing, as long as the values have no gaps."""
        return self.takes_arrays and not any(column.has_indicator for column in self.columns)

    @property
    def category_counts(self) -> tuple[int, ...]:
        """The number of codes of each embedded column."""
        return tuple(len(x.categories) + 1 for x in self.columns if x.is_embedded)

    @property
    def are_amounts(self) -> list[bool]:
        """For each feature, whether it is to be standardised. The others lie within ±1."""
        return [
            index == 0 and column.kind != "category"
            for column in self.columns
            for index in range(column.features(np.zeros(0)).shape[1])
        ]

    @property
    def bounds(self) -> list[tuple[float, float] | None]:
        """For each feature, the range that it is clipped to, if it has one."""
        return [
            None if index else column.bounds
            for column in self.columns
            for index in range(column.features(np.zeros(0)).shape[1])
        ]

    def cells(self, values: np.ndarray, row: int) -> dict[str, str]:
        """Returns a row of values [rows, columns] as text, by the columns' names."""
        return {x.name: x.text(float(v)) for x, v in zip(self.columns, values[row], strict=True)}

    @property
    def encoders(self) -> dict[str, Callable[[np.ndarray], np.ndarray]]:
        """The function that makes each model input from values. A lone array is named `inputs`."""
        if not self.category_counts:
            return {"inputs": self.features}
        return {"categories": self.codes} | (
            {"features": self.features} if self.are_amounts else {}
        )

    def features(self, values: np.ndarray) -> np.ndarray:
        """Maps values [rows, columns] to float32 [rows, features]."""
        blocks = [column.features(x) for column, x in zip(self.columns, values.T, strict=True)]
        return np.concatenate(blocks, axis=1, dtype=np.float32)

    def codes(self, values: np.ndarray) -> np.ndarray:
        """Maps values [rows, columns] to int32 [rows, embedded columns]."""
        pairs = zip(self.columns, values.T, strict=True)
        return np.column_stack([c.filled(x) for c, x in pairs if c.is_embedded]).astype(np.int32)
