"""A plain array of numbers for each example."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from .field import Input
from .preprocessing import Preprocessing, Wish
from .values import Indexable


@dataclass(frozen=True, kw_only=True)
class Array(Input):
    """An array of any shape, which is standardised or passed on unchanged."""

    preprocessing: Preprocessing

    @property
    def arrays(self) -> dict[str, Preprocessing]:
        return {self.name: self.preprocessing}

    def read(self, given: object) -> Indexable:
        return self.preprocessing.conformed(given)

    def fit(self, values: Indexable, rows: np.ndarray, wish: Wish) -> Self:
        return replace(self, preprocessing=self.preprocessing.fit(values, rows, wish))
