"""What a dataset's `_target_` returns."""

import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, Protocol

import numpy as np

_BLOCK_BYTES = 4 * 2**20
Fit = Literal["pad", "stretch", "crop"]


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
    names: Sequence[str] | None = None  # for reports, such as the files' paths
    # With these, an example's split follows from its own key alone, and equal keys stay together.
    split_keys: Sequence[str] | None = None
    known_digests: np.ndarray | None = None  # from a cache, to save reading every input

    def __len__(self) -> int:
        return len(self.labels)

    def name(self, row: int) -> str:
        return self.names[row] if self.names else f"row {row + 1}"

    @cached_property
    def classes(self) -> np.ndarray:
        return self.labels.argmax(axis=1) if self.labels.ndim == 2 else self.labels.astype(np.int64)

    @cached_property
    def digests(self) -> np.ndarray:
        """The SHA-256 of each input, as bytes [examples]."""
        if self.known_digests is not None:
            return self.known_digests
        pieces = blocks(self.inputs, np.arange(len(self)))
        return np.array([digest_of(x) for rows in pieces for x in self.inputs[rows]], "S32")


def digest_of(example: np.ndarray) -> bytes:
    return hashlib.sha256(example.tobytes()).digest()


def blocks(inputs: Indexable, rows: np.ndarray) -> list[np.ndarray]:
    """`rows` in pieces whose inputs are small enough to hold at once."""
    step = max(1, _BLOCK_BYTES // max(1, math.prod(inputs.shape[1:]) * inputs.dtype.itemsize))
    return [rows[start : start + step] for start in range(0, len(rows), step)]


@dataclass(frozen=True, eq=False)
class Source:
    train: Examples
    class_names: tuple[str, ...]
    val: Examples | None = None  # splits that the data lacks are cut from `train`
    test: Examples | None = None
    max_value: float = 1.0  # the stored value that becomes 1: 255 for 8-bit images
    origin: str = "code"  # where the data came from, for the run's record
    fit: Fit = "pad"  # how an image file of another shape is to be read
    columns: tuple[str, ...] = ()  # the names of a table's inputs
    notes: tuple[str, ...] = ()  # what the reader decided, for the user to see
    unreadable: dict[str, str] = field(default_factory=dict)  # files left out, and why

    @property
    def parts(self) -> dict[str, Examples]:
        parts = {"train": self.train, "val": self.val, "test": self.test}
        return {name: part for name, part in parts.items() if part is not None}

    @cached_property
    def part_hashes(self) -> dict[str, str]:
        """Hashes of what was decoded, whatever file held it, so that a change can be named."""
        hashes = {"class names": sha256(json.dumps(self.class_names).encode())}
        for name, part in self.parts.items():
            layout = f"{part.inputs.shape} {part.inputs.dtype.name} {self.max_value:g}"
            hashes[f"{name} inputs"] = sha256(layout.encode() + part.digests.tobytes())
            hashes[f"{name} labels"] = sha256(part.labels.astype("<f8").tobytes())
        return hashes

    @property
    def sha256(self) -> str:
        return sha256(json.dumps(self.part_hashes).encode())


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
