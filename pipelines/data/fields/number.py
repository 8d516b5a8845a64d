"""A table's column of numbers."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from .column import Column

if TYPE_CHECKING:
    from .table import Table


@dataclass(frozen=True, kw_only=True)
class Number(Column):
    """A number in any usual spelling. A gap becomes the median."""

    heading = "numbers"

    def parse(self, table: "Table", index: int) -> np.ndarray:
        with np.errstate(over="ignore"):
            return table.numbers(index).astype(np.float32)

    def decode(self, value: float) -> float | int:
        rounded = float(f"{value:.7g}")
        return int(rounded) if rounded.is_integer() and abs(rounded) < 1e15 else rounded

    def describe(self) -> str:
        return f"gaps as {self.fill:g}" if self.has_indicator else ""
