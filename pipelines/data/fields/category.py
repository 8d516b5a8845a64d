"""A table's column of categories."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np

from .column import Column

if TYPE_CHECKING:
    from .table import Table

RARE = 0  # the code of every category that is not listed
# A category needs this many rows for its own embedding. Rarer ones train the rare code's embedding.
_FEWEST_ROWS = 3
_MOST_CATEGORIES = 100_000


@dataclass(frozen=True, kw_only=True)
class Category(Column):
    """One of some words or codes: one-hot if they are few, and otherwise embedded by the model."""

    categories: tuple[str, ...] = ()  # their codes count from 1
    na_is_value: bool = False
    one_hot_limit: int = 0

    heading = "categories"
    is_plain = is_amount = False
    is_coarse = True

    @classmethod
    def propose(cls, table: "Table", index: int, *, na_is_value: bool, one_hot_limit: int) -> Self:
        return cls(name=table.name(index), na_is_value=na_is_value, one_hot_limit=one_hot_limit)

    def covering(self, columns: list[tuple["Table", int]]) -> Self:
        found: set[str | None] = set()
        for table, index in columns:
            table.require_single_lines(index)
            found.update(table.columns[index].categories(na_is_value=self.na_is_value))
        return replace(self, categories=tuple(sorted(filter(None, found))))

    def parse(self, table: "Table", index: int) -> np.ndarray:
        cells = table.columns[index]
        return self._codes(cells.categories(na_is_value=self.na_is_value))[cells.distinct.rows]

    def fit(self, values: np.ndarray) -> Self:
        are_gaps = np.isnan(values)
        codes = values[~are_gaps].astype(np.int64)
        counts = np.bincount(codes, minlength=len(self.categories) + 1)[1:]
        fewest = _FEWEST_ROWS if np.count_nonzero(counts) > self.one_hot_limit else 1
        order = np.argsort(-counts, kind="stable")[:_MOST_CATEGORIES]  # the commonest gets code 1
        are_common = counts[order] >= min(fewest, max(1, counts.max(initial=0)))
        kept = tuple(self.categories[index] for index in order[are_common])
        return replace(self, categories=kept, fill=1.0, has_indicator=bool(are_gaps.any()))

    def recoder(self, read_by: Self) -> Callable[[np.ndarray], np.ndarray]:
        codes = self._codes([None, *read_by.categories])
        return np.asarray if read_by is self else lambda x: codes[np.nan_to_num(x).astype(int)]

    def comparable(self, values: np.ndarray) -> np.ndarray:
        return self._checksums[np.nan_to_num(values).astype(np.int64)]

    def features(self, filled: np.ndarray) -> list[np.ndarray]:
        return [filled[:, None] == np.arange(1, 1 if self.code_count else len(self.categories) + 1)]

    def decode(self, value: float) -> str:
        return self.categories[int(value) - 1] if RARE < value <= len(self.categories) else "(rare)"

    @property
    def code_count(self) -> int:
        return len(self.categories) + 1 if len(self.categories) > self.one_hot_limit else 0

    @property
    def meaning(self) -> tuple[str, tuple[str, ...]]:
        return self.kind, self.categories

    def novelties(self, values: np.ndarray) -> dict[str, list[str]]:
        what = "Categories that training saw never or too rarely get the rare code"
        return {what: self._counted((values == RARE).sum())} | super().novelties(values)

    @property
    def _treatment(self) -> str:
        return f"{len(self.categories):,} {'embedded' if self.code_count else 'one-hot'}"

    def _codes(self, categories: Sequence[str | None]) -> np.ndarray:
        return np.array([self._known.get(x, RARE) for x in categories], np.float32)

    @cached_property
    def _known(self) -> dict[str | None, float]:
        return {None: np.nan, **{name: code for code, name in enumerate(self.categories, 1)}}

    @cached_property
    def _checksums(self) -> np.ndarray:
        return np.r_[np.nan, [zlib.crc32(x.encode(errors="replace")) for x in self.categories]]
