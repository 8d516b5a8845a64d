"""What a dataset's `_target_` returns."""

import hashlib
import json
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np

_BLOCK_BYTES = 16 * 2**20


class Indexable(Protocol):
    """An array, a memory map, or whatever else gives rows for an array of row numbers."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def __getitem__(self, rows: np.ndarray, /) -> np.ndarray: ...


@dataclass(frozen=True, eq=False)
class Examples:
    inputs: Indexable  # [examples, ...] in their stored type; images are [height, width, channels]
    labels: np.ndarray  # class indices [examples], or one-hot rows [examples, classes]

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def classes(self) -> np.ndarray:
        return self.labels.argmax(axis=1) if self.labels.ndim == 2 else self.labels.astype(np.int64)

    def blocks(self, rows: np.ndarray) -> list[np.ndarray]:
        """`rows` in pieces whose inputs are small enough to hold at once."""
        size = math.prod(self.inputs.shape[1:]) * self.inputs.dtype.itemsize
        step = max(1, _BLOCK_BYTES // size)
        return [rows[start : start + step] for start in range(0, len(rows), step)]


@dataclass(frozen=True, eq=False)
class Source:
    train: Examples
    class_names: tuple[str, ...]
    val: Examples | None = None  # splits that the data lacks are cut from `train`
    test: Examples | None = None
    max_value: float = 1.0  # the stored value that becomes 1: 255 for 8-bit images
    origin: str = "code"  # where the data came from, for the run's record

    @property
    def parts(self) -> dict[str, Examples]:
        parts = {"train": self.train, "val": self.val, "test": self.test}
        return {name: part for name, part in parts.items() if part is not None}

    @cached_property
    def part_hashes(self) -> dict[str, str]:
        """Hashes of what was decoded, whatever file held it, so that a change can be named."""
        hashes = {"class names": _sha256(json.dumps(self.class_names).encode())}
        for name, part in self.parts.items():
            digest = hashlib.sha256(f"{part.inputs.shape} {part.inputs.dtype.name}".encode())
            for rows in part.blocks(np.arange(len(part))):
                digest.update(np.ascontiguousarray(part.inputs[rows]).data)
            hashes[f"{name} inputs"] = digest.hexdigest()
            hashes[f"{name} labels"] = _sha256(part.labels.astype("<f8").tobytes())
        return hashes

    @property
    def sha256(self) -> str:
        return _sha256(json.dumps([self.max_value * 1.0, self.part_hashes]).encode())


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
