"""A table's column of yes and no."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from .column import Column

if TYPE_CHECKING:
    from .table import Table


@dataclass(frozen=True, kw_only=True)
class Boolean(Column):
    """True or yes as 1, and false or no as 0. A gap becomes the commoner."""

    heading = "booleans"
    is_coarse = True

    def parse(self, table: "Table", index: int) -> np.ndarray:
        return table.columns[index].booleans()

    def decode(self, value: float) -> bool:
        return bool(value)
