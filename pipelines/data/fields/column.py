"""What the kinds of a table's cells have in common.

A cell is read as a *value*, which is one float: a number, 0 or 1 for a boolean, days since 1970 for
a date, or a category's code. A gap is NaN. Values are then encoded as the model's features.
"""

import abc
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np

from .field import Field
from .values import evenly_spaced

if TYPE_CHECKING:
    from .table import Table

_MEASURED_ROWS = 100_000  # for a median


@dataclass(frozen=True, kw_only=True)
class Column(Field):
    """A field of one cell. Unless its kind says otherwise, the value is its one feature."""

    fill: float | None = 0.0  # the value for a gap; None refuses gaps
    has_indicator: bool = False  # whether a last feature marks the gaps
    bounds: tuple[float, float] | None = None  # to which the model clips the first feature

    heading: ClassVar[str]  # under which a run lists such columns
    dtype: ClassVar[type] = np.float32  # which holds its values exactly enough
    is_plain: ClassVar[bool] = True  # whether the user's number is the value and the feature
    is_amount: ClassVar[bool] = True  # whether the first feature is to be standardised
    is_coarse: ClassVar[bool] = False  # whether it has few values, which depend on other columns

    @classmethod
    def propose(cls, table: "Table", index: int, *, na_is_value: bool, one_hot_limit: int) -> Self:
        """Returns the field for a column of the training file."""
        return cls(name=table.name(index))

    def covering(self, columns: list[tuple["Table", int]]) -> Self:
        """Returns the field that reads every cell of these columns without loss."""
        return self

    @abc.abstractmethod
    def parse(self, table: "Table", index: int) -> np.ndarray:
        """Returns each row's value, with NaN for a gap and infinity for a stray."""

    def read(self, table: "Table", index: int, advice: str = "") -> np.ndarray:
        """Returns each row's value, and refuses a stray."""
        values = self.parse(table, index)
        if (are_strays := np.isinf(values)).any():
            why = f", which is not a {self.kind}. Correct it{advice}."
            raise table.cell_error(int(are_strays.argmax()), index, why)
        if self.fill is None and (are_gaps := np.isnan(values)).any():
            why = ", and this model takes no gaps. Correct it."
            raise table.cell_error(int(are_gaps.argmax()), index, why)
        return values

    def fit(self, values: np.ndarray) -> Self:
        """Returns the field with what it has measured on the training split's values."""
        sample = evenly_spaced(values, _MEASURED_ROWS) if self.is_plain else values
        present = sample[~np.isnan(sample)]
        fill = float(np.quantile(present, 0.5, method="lower")) if len(present) else 0.0
        return replace(self, fill=fill, has_indicator=bool(np.isnan(values).any()))

    def inherit(self, trained: Self) -> Self:
        """Returns the field that some weights were trained with, spelt as this one reads cells."""
        return trained

    def bounded(self, values: np.ndarray) -> Self:
        """Bounds a number at one width of its range beyond that range, so a constant stays one.

        A network's output grows without limit outside its data, so a typo would give any answer.
        """
        if not self.is_plain:
            return self
        low, high = float(np.fmin.reduce(values)), float(np.fmax.reduce(values))
        low, high = (self.fill or 0.0,) * 2 if np.isnan(low) else (low, high)
        return replace(self, bounds=(2 * low - high, 2 * high - low))

    def recoder(self, read_by: Self) -> Callable[[np.ndarray], np.ndarray]:
        """Returns a function from the values that another field has read to this field's."""
        return np.asarray

    def comparable(self, values: np.ndarray) -> np.ndarray:
        """Returns values that are the same for a cell whichever others were read with it."""
        return values

    def filled(self, values: np.ndarray) -> np.ndarray:
        """Returns the values with each gap replaced by `fill`."""
        return np.where(np.isnan(values), self.fill or 0, values)

    def features(self, filled: np.ndarray) -> list[np.ndarray]:
        """Maps values [rows] without gaps to blocks of features, each [rows] or [rows, n]."""
        return [filled]

    def encode(self, values: np.ndarray) -> np.ndarray:
        """Maps values [rows] to features [rows, n]."""
        indicator = [np.isnan(values)] if self.has_indicator else []
        return np.column_stack(self.features(self.filled(values)) + indicator)

    @abc.abstractmethod
    def decode(self, value: float) -> object:
        """Returns a value that is no gap as the cell that a user would send for it."""

    @property
    def code_count(self) -> int:
        """The number of codes, if the model embeds the value in place of reading features."""
        return 0

    @property
    def meaning(self) -> tuple[str, tuple[str, ...]]:
        """Its kind, and what its values stand for."""
        return self.kind, ()

    def novelties(self, values: np.ndarray) -> dict[str, list[str]]:
        """Returns where new values differ from the training split's, by what is done about it."""
        gaps = 0 if self.has_indicator else np.isnan(values).sum()
        low, high = self.bounds or (-np.inf, np.inf)
        far = np.flatnonzero((values < low) | (values > high)).tolist()
        return {
            "Gaps in columns that had none in training are filled": self._counted(gaps),
            "Numbers far outside the training data are bounded": [
                f"{self.name} in row {row + 1}" for row in far
            ],
        }

    def _counted(self, count: int) -> list[str]:
        return [f"{count:,} in {self.name}"] if count else []

    def describe(self) -> str:
        return "; ".join(filter(None, [self._treatment, "gaps filled" * self.has_indicator]))

    @property
    def _treatment(self) -> str:
        return ""
