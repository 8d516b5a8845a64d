"""`dataset.join_splits`, which makes one set of examples of a source's own splits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from ropeway.errors import UserError
from ropeway.pipelines.data.fields.values import Indexable
from ropeway.pipelines.data.source import Examples, Source


@dataclass(frozen=True, eq=False)
class _Chain:
    """Arrays one after another, whose rows are read only when they are indexed."""

    parts: Sequence[Indexable]

    @property
    def shape(self) -> tuple[int, ...]:
        return sum(x.shape[0] for x in self.parts), *self.parts[0].shape[1:]

    @property
    def dtype(self) -> np.dtype:
        return np.result_type(*(x.dtype for x in self.parts))

    def __getitem__(self, rows: np.ndarray, /) -> np.ndarray:
        values, start = np.empty((len(rows), *self.shape[1:]), self.dtype), 0
        for part in self.parts:
            if (are_its := (start <= rows) & (rows < start + part.shape[0])).any():
                values[are_its] = part[rows[are_its] - start]
            start += part.shape[0]
        return values


def joined(source: Source) -> Source:
    """Returns the source with all its examples in `train`."""
    parts = [examples for examples in source.parts.values() if len(examples)]
    if len(parts) == 1:
        return source.with_parts({"train": source.train})
    if source.schema.language or any(x.is_unread for x in parts):
        raise UserError(
            f"The splits of {source.origin} are read on demand, and cannot be joined. Give them as "
            "one, or set dataset.join_splits=false to train on the training split alone."
        )
    starts = np.cumsum([0, *map(len, parts)])

    def chained(*arrays: np.ndarray) -> Indexable:
        are_in_memory = all(type(x) is np.ndarray for x in arrays)
        return np.concatenate(arrays) if are_in_memory else _Chain(arrays)

    def of_all(name: str) -> Any:
        found = [getattr(x, name) for x in parts]
        return None if any(x is None for x in found) else jax.tree.map(chained, *found)

    def original(row: int) -> object:
        index = np.searchsorted(starts, row, side="right") - 1
        return (read := parts[index].original) and read(row - starts[index])

    weights = [np.ones(len(x)) if x.weights is None else x.weights for x in parts]
    examples = Examples(
        **{name: of_all(name) for name in ("inputs", "labels", "groups", "times")},
        weights=None if all(x.weights is None for x in parts) else np.concatenate(weights),
        is_random=source.train.is_random,
        are_tensors=source.train.are_tensors,
        names=[x.name(row) for x in parts for row in range(len(x))],
        original=original if source.train.original else None,
    )
    return replace(source.with_parts({"train": examples}), inferred_order="")
