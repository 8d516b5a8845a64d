"""A table's plain columns as one input, so that thousands of them cost the device one array."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from .column import Column
from .field import Field, Input, Selection
from .preprocessing import Preprocessing, Wish
from .values import Indexable, View, blocks, whole

FEATURES, CODES = "features", "categories"  # the names of a row's arrays
_SHOWN = 10  # places in a warning


@dataclass(frozen=True, kw_only=True)
class Row(Input):
    """Columns whose values [examples, columns] become features, and codes for those embedded."""

    name: str = FEATURES
    columns: tuple[Column, ...]
    preprocessing: Preprocessing | None = None  # of the features, once they are fitted

    def read(self, given: Selection | np.ndarray) -> np.ndarray:
        """Reads a table's cells or, if all columns are plain, an array of their values."""
        if not isinstance(given, Selection):
            shape = (len(self.columns),)
            return Preprocessing(shape, shape, kind="tokens", takes_nan=True).conformed(given)
        dtype = np.result_type(*{column.dtype for column in self.columns})
        values = np.empty((len(given.table), len(self.columns)), dtype, order="F")
        for place, (column, index) in enumerate(zip(self.columns, given.indices, strict=True)):
            values[:, place] = column.read(given.table, index, given.advice)
        return np.ascontiguousarray(values)

    def fit(self, values: Indexable, rows: np.ndarray, wish: Wish) -> Self:
        """Fits each column, unless given weights have, and then the features' preprocessing."""
        trained = wish.like.columns if isinstance(wish.like, Row) else ()
        are_features = wish.kind in (None, "features")
        is_bounded = are_features and (wish.mean is None or wish.like)
        by_column = _transposed(values, rows if is_bounded or not trained else rows[:0])
        if trained:
            columns = tuple(x.inherit(y) for x, y in zip(self.columns, trained, strict=True))
        else:
            columns = tuple(c.fit(x) for c, x in zip(self.columns, by_column, strict=True))
        if is_bounded:
            columns = tuple(c.bounded(x) for c, x in zip(columns, by_column, strict=True))
        fitted = replace(self, columns=columns)
        if not fitted._owners:
            return fitted
        features = fitted.encode(values, self)[FEATURES]
        return replace(fitted, preprocessing=fitted._preprocessing_for(features, rows, wish))

    def _preprocessing_for(
        self, features: Indexable, rows: np.ndarray, wish: Wish
    ) -> Preprocessing:
        owners, are_features = self._owners, wish.kind in (None, "features")
        shape = (len(owners),)
        found = Preprocessing(shape, shape, kind="features").fit(features, rows, wish)
        if are_features and not (wish.mean or wish.std):
            # Once standardised, the 1 of a rare category would be huge.
            are_amounts = [bool(x and x.is_amount) for x in owners]
            mean, std = np.where(are_amounts, [found.mean, found.std], [[0], [1]]).tolist()
            found = replace(found, mean=tuple(mean), std=tuple(std))
        if are_features and any(bounds := [x and x.bounds for x in owners]):
            most = float(np.finfo(np.float32).max)
            lows, highs = np.clip([x or (-most, most) for x in bounds], -most, most).T.tolist()
            found = replace(found, bounds=(tuple(lows), tuple(highs)))
        return found

    def encode(self, values: Indexable, read_by: Self) -> dict[str, Indexable]:
        if self.is_identity and not np.isnan(whole(values).min(initial=0)):
            return {FEATURES: values}
        recoders = [x.recoder(y) for x, y in zip(self.columns, read_by.columns, strict=True)]

        def recoded(block: np.ndarray) -> Iterator[tuple[Column, np.ndarray]]:
            return ((c, f(x)) for f, (c, x) in zip(recoders, self._pairs(block), strict=True))

        arrays: dict[str, Indexable] = {}
        if self._owners:
            arrays[FEATURES] = View(values, lambda block: _features(recoded(block)))
        if self.code_counts:
            arrays[CODES] = View(values, lambda block: _codes(recoded(block)))
        return arrays

    @property
    def code_counts(self) -> tuple[int, ...]:
        """The number of codes of each embedded column."""
        return tuple(column.code_count for column in self.columns if column.code_count)

    @property
    def arrays(self) -> dict[str, Preprocessing]:
        counts = self.code_counts
        codes = {CODES: Preprocessing.of_ids(counts, len(counts))} if counts else {}
        return codes | ({FEATURES: self.preprocessing} if self.preprocessing else {})

    @property
    def is_identity(self) -> bool:
        """Whether encoding changes nothing, as long as the values have no gaps."""
        return all(column.is_plain and not column.has_indicator for column in self.columns)

    @property
    def by_column(self) -> tuple[Field, ...]:
        return self.columns

    def column_rows(self) -> list[tuple[str, str, str]]:
        return [(column.heading, column.name, column.describe()) for column in self.columns]

    @property
    def model_arguments(self) -> dict[str, object]:
        amounts = (place for place, x in enumerate(self._owners) if x and x.is_amount)
        return {"amount_positions": tuple(amounts)}

    @property
    def extent(self) -> str:
        return f"{len(self.columns):,} column{'s' * (len(self.columns) != 1)}"

    @property
    def meaning(self) -> Mapping[str, object]:
        are_numbers = all(column.kind == "number" for column in self.columns)
        return {} if are_numbers else {"columns": [column.meaning for column in self.columns]}

    def comparable(self, values: Indexable) -> Indexable:
        def by_column(block: np.ndarray) -> np.ndarray:
            return np.column_stack([column.comparable(x) for column, x in self._pairs(block)])

        return values if self.is_identity else View(values, by_column)

    def evidence(self, position: int) -> float:
        """Categories tend to depend on each other, as a town and its state do, and count half."""
        return 0.5 if self.columns[position].is_coarse else 1

    def novelties(self, values: Indexable) -> list[str]:
        found = defaultdict[str, list[str]](list)
        for column, x in self._pairs(whole(values)):
            for what, places in column.novelties(x).items():
                found[what] += places
        return [
            f"{what}: {', '.join(places[:_SHOWN])}"
            + (f", and {len(places) - _SHOWN:,} more." if len(places) > _SHOWN else ".")
            for what, places in found.items()
            if places
        ]

    def decode(self, values: np.ndarray) -> dict[str, object]:
        return {c.name: None if np.isnan(x) else c.decode(float(x)) for c, x in self._pairs(values)}

    def describe(self) -> str:
        if self.is_identity:
            return super().describe()
        embedded = f", and {len(self.code_counts):,} embedded" if self.code_counts else ""
        return f"{len(self._owners):,} features{embedded}"

    @cached_property
    def _owners(self) -> list[Column | None]:
        """For each feature its column, if it is that column's first, and otherwise None."""
        widths = ((column, column.encode(np.zeros(0)).shape[1]) for column in self.columns)
        return [None if place else column for column, width in widths for place in range(width)]

    def _pairs(self, values: np.ndarray) -> Iterator[tuple[Column, np.ndarray]]:
        return zip(self.columns, values.T, strict=True)


def _features(columns: Iterator[tuple[Column, np.ndarray]]) -> np.ndarray:
    """Returns float32 [rows, features]."""
    return np.concatenate([column.encode(x) for column, x in columns], 1, dtype=np.float32)


def _codes(columns: Iterator[tuple[Column, np.ndarray]]) -> np.ndarray:
    """Returns int32 [rows, embedded columns]."""
    codes = [column.filled(x) for column, x in columns if column.code_count]
    return np.column_stack(codes).astype(np.int32)


def _transposed(values: Indexable, rows: np.ndarray) -> np.ndarray:
    """Returns some rows as [columns, rows]. Each block of them fits in the CPU's cache."""
    by_column, start = np.empty((values.shape[1], len(rows)), values.dtype), 0
    for block in blocks(values, rows):
        by_column[:, start : (start := start + len(block))] = values[block].T
    return by_column
