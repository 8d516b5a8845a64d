"""The table of PyTorch's operators in JAX. Each takes the arguments of its schema in PyTorch.

PyTorch decomposes most other operators into these when a module is exported. Each file holds one
group of them, and ends with its part of the table. `table.py` says how an entry is made. Stored
graphs name the entries, so none may be removed.
"""

import math
import operator

from ropeway.models.pytorch.operators import (
    arithmetic,
    dense,
    indexing,
    reductions,
    sampling,
    windows,
)
from ropeway.models.pytorch.operators.table import Table

_OF_SIZES = "add sub mul truediv floordiv mod neg pow eq ne lt le gt ge and_ or_"
SIZE_OPERATORS: Table = {
    f"python.{name}": getattr(operator, name) for name in _OF_SIZES.split()
} | {
    "sym_size.int": lambda x, axis: x.shape[axis],
    "sym_numel.default": lambda x: math.prod(x.shape),
    "python.sym_max": max,
    "python.sym_min": min,
    "python.sym_float": float,
    "python.sym_sum": sum,
    "python.trunc": math.trunc,
    "python.ceil": math.ceil,
    "python.floor": math.floor,
}

# These keep a range of positions in NumPy, so that indexing with it can see what it does.
ON_RANGES = {"unsqueeze.default", "view.default", "slice.Tensor", "add.Tensor", "index.Tensor"}
OPERATORS = (
    arithmetic.TABLE
    | reductions.TABLE
    | indexing.TABLE
    | dense.TABLE
    | windows.TABLE
    | SIZE_OPERATORS
)
RANDOM_OPERATORS = sampling.TABLE
