"""What a table does not say of itself: its header, its label column and its examples' shape.

Where the evidence is weak, the user is asked instead.
"""

import itertools
import math
import re
from collections.abc import Sequence

from ropeway.errors import UserError
from ropeway.pipelines.data.readers.labels import clean, is_missing
from ropeway.pipelines.data.readers.table import Table, fold, is_number

LABEL_NAMES = ("label", "labels", "class", "target", "category")
_ROW_NUMBER_NAME = re.compile(r"(?i:|id|.*[ _-]id|index|unnamed: 0)|.*[a-z]I[dD]")
_PIXEL_NAME = re.compile(r"(pixel|pix|px|p)?\d+(x?\d+)?")
_SMALLEST_SIDE = 8
_FEW_CLASSES = 100


def has_header(table: Table) -> bool:
    """Guesses whether a table's first row is a header, or raises `UserError` if in doubt."""
    first, second = table.head[0][1], table.head[min(1, len(table.head) - 1)][1]
    numbers = [cell.strip() for cell in first if is_number(cell)]
    if not numbers or (len(numbers) > 3 and numbers == list(map(str, range(len(numbers))))):
        return True
    words = {
        i: cell
        for i, cell in enumerate(first[: len(second)])
        if not is_number(cell) and not is_missing(cell)
    }
    if any(is_number(second[column]) for column in words):
        return True
    # Columns may be named by numbers, such as years. Then the labels' heading is no label.
    for column, word in words.items():
        below = [fold(cells[column]) for _, cells in itertools.islice(table.rows(), 1, None)]
        if fold(word) not in below and fold(word) in LABEL_NAMES:
            return True
        if fold(word) not in below and 3 * len(set(below)) <= len(below):
            raise UserError(
                f"Only the first row of {table.file} has {word.strip()}, so it may be a header. "
                "Set dataset.header to true or false."
            )
    return False


def row_number_columns(table: Table) -> set[int]:
    """Returns the columns whose heading is empty or suggests an id or a row number."""
    return {index for index, name in enumerate(table.names) if _ROW_NUMBER_NAME.fullmatch(name)}


def label_column(table: Table, ignored: set[int]) -> int:
    """Guesses which column holds the labels, or raises `UserError` if in doubt."""
    wanted = [x for x in LABEL_NAMES if table.named([x]) not in ignored]
    if (named := table.named(wanted)) is not None:
        return named
    free = sorted(set(range(table.width)) - ignored - row_number_columns(table))
    sample = [cells for _, cells in itertools.islice(table.rows(), len(table.head))]
    candidates = [i for i in free if not any(is_number(cells[i]) for cells in sample)]
    if not candidates and free:
        ends = {free[0], free[-1], table.named(["y"]) or free[0]} - ignored
        seen = {i: {clean(cells[i]) for _, cells in table.rows()} for i in ends}
        candidates = [i for i in ends if _look_like_classes(seen[i])]
    if len(candidates) != 1:
        raise UserError(
            f"It is not clear which column of {table.file} has the labels. "
            "Set dataset.label_column to its name or index."
        )
    return candidates[0]


def _look_like_classes(values: set[str]) -> bool:
    return 1 < len(values) <= _FEW_CLASSES and all(x.lstrip("-").isdecimal() for x in values)


def example_shape(count: int, names: Sequence[str], is_8_bit: bool) -> tuple[int, ...]:
    """Guesses whether a row of `count` values is a square image or flat, and returns the shape."""
    named_as_pixels = all(_PIXEL_NAME.fullmatch(fold(name)) for name in names)
    if named_as_pixels and (is_8_bit or "pix" in "".join(names).lower()):
        for channels in 1, 3:
            side = math.isqrt(count // channels)
            if side >= _SMALLEST_SIDE and side * side * channels == count:
                return side, side, channels
    return (count,)
