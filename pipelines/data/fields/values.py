"""Arrays with a row for each example, which need not be in memory, and the error for bad ones."""

import hashlib
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np

_BLOCK_BYTES = 4 * 2**20


class Misfit(ValueError):
    """The error for data or a setting that does not suit a field. Its message is for the user."""


class Indexable(Protocol):
    """An array, a memory map, or any other object that can be indexed with row numbers."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def __getitem__(self, rows: np.ndarray, /) -> np.ndarray: ...


Values = Indexable | Mapping[str, Indexable]  # those of a lone input, or of each input by name


@dataclass(frozen=True, eq=False)
class View:
    """Some rows of an array, which are read and changed by a function only when indexed."""

    values: Indexable
    function: Callable[[np.ndarray], np.ndarray] | None = None
    rows: np.ndarray | None = None  # by default, all of them

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape[0] if self.rows is None else len(self.rows), *self._empty.shape[1:]

    @property
    def dtype(self) -> np.dtype:
        return self._empty.dtype

    @cached_property
    def _empty(self) -> np.ndarray:
        return self[np.arange(0)]

    def __getitem__(self, rows: np.ndarray, /) -> np.ndarray:
        values = self.values[rows if self.rows is None else self.rows[rows]]
        return self.function(values) if self.function else values


def whole(values: Indexable) -> np.ndarray:
    """Returns all rows as one array."""
    return values if isinstance(values, np.ndarray) else values[np.arange(values.shape[0])]


def blocks(values: Indexable, rows: np.ndarray | None = None) -> list[np.ndarray]:
    """Cuts `rows`, by default all rows, into blocks whose values take a few megabytes."""
    rows = np.arange(values.shape[0]) if rows is None else rows
    step = max(1, _BLOCK_BYTES // max(1, math.prod(values.shape[1:]) * values.dtype.itemsize))
    return [rows[start : start + step] for start in range(0, len(rows), step)]


def evenly_spaced(rows: np.ndarray, most: int) -> np.ndarray:
    """Returns every n-th row, so that there are no more than `most`."""
    return rows[:: math.ceil(len(rows) / most)]


def digests_of(values: np.ndarray) -> np.ndarray:
    """Returns the SHA-256 of each row's numbers, or of its words in any case, as bytes [rows]."""
    if values.dtype == object or not len(values):
        rows = [" ".join("\0".join(row).casefold().split()).encode() for row in values]
    else:
        content = np.ascontiguousarray(values).reshape(len(values), -1)
        rows = content.view(f"V{content[0].nbytes}").ravel().tolist()  # as bytes
    finish = type(hashlib.sha256()).digest  # `map` is quicker than a loop
    return np.frombuffer(b"".join(map(finish, map(hashlib.sha256, rows))), "S32")


def first_non_finite_row(values: Indexable) -> int | None:
    """Returns the first row that holds a NaN or an infinity, or None if all are finite."""
    for rows in blocks(values) if values.dtype.kind == "f" else ():
        if len(bad := rows[~np.isfinite(values[rows]).reshape(len(rows), -1).all(axis=1)]):
            return int(bad[0])
    return None


def channels_last(images: np.ndarray) -> np.ndarray:
    """Returns images [examples, height, width, channels], also if they are in PyTorch's layout."""
    are_first = images.ndim == 4 and images.shape[1] in (1, 3) and images.shape[3] > 4
    return images.transpose(0, 2, 3, 1) if are_first else images


def device_type(dtype: np.dtype) -> np.dtype:
    """Returns the nearest of float32, int32, uint8 and bool, which every device holds."""
    if dtype in (np.uint8, np.bool_):
        return dtype
    return np.dtype(np.int32 if dtype.kind in "iu" else np.float32)


def fields_of(inputs: Any) -> dict[str, Any]:
    """Returns inputs as a dict, sorted by name. A single array is named `inputs`."""
    return dict(sorted(inputs.items())) if isinstance(inputs, Mapping) else {"inputs": inputs}


def map_fields(function: Callable[[Any], Any], inputs: Any) -> Any:
    """Applies a function to a single array, or to each array of a dict."""
    if isinstance(inputs, Mapping):
        return {name: function(x) for name, x in fields_of(inputs).items()}
    return function(inputs)


def shapes_text(shape: Iterable[object] | Mapping[str, Iterable[object]]) -> str:
    """Returns an example's shape, or those of a dict's arrays, as text for a message."""
    if isinstance(shape, Mapping):
        return ", ".join(f"{name} {shapes_text(x) or 1}" for name, x in fields_of(shape).items())
    return "×".join(map(str, shape))
