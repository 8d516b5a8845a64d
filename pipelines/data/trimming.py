"""Cutting the padding off a batch of texts, down to one of a few lengths."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ropeway.pipelines.data.splits import Batch, Split

_ALIGNMENT, _MOST_LENGTHS = 4, 5
# A further length is worth compiling if it saves this fraction of a split's tokens, and this many.
_LEAST_SAVING, _FEWEST_SAVED = 0.05, 8000


@dataclass(frozen=True)
class Trimming:
    """The lengths to which batches are cut. They depend on the data alone, and on no device."""

    name: str  # of the text among the inputs
    lengths: tuple[int, ...]
    stored: int  # the length with all padding

    @classmethod
    def fitted_to(cls, split: Split, name: str) -> Self:
        """Chooses the few lengths that leave the least padding, if like is batched with like."""
        inputs = split.examples.inputs
        stored = (inputs[name] if isinstance(inputs, dict) else inputs).shape[1]
        aligned = np.minimum(split.lengths - split.lengths % -_ALIGNMENT, stored)
        needs, counts = np.unique(aligned, return_counts=True)

        def cost(lengths: list[int]) -> int:
            return counts @ np.take(lengths, np.searchsorted(lengths, needs))

        def best_with(others: list[int]) -> list[int]:
            return min((sorted({*others, x}) for x in needs.tolist()), key=cost)

        chosen = [int(needs[-1])]
        while len(chosen) < _MOST_LENGTHS:
            more = best_with(chosen)
            for length in more[:-1]:  # the earlier choices may now be better elsewhere
                more = best_with([x for x in more if x != length])
            if cost(chosen) - cost(more) < max(_LEAST_SAVING * cost(chosen), _FEWEST_SAVED):
                break
            chosen = more
        return cls(name, tuple(chosen), stored)

    def buckets(self, split: Split) -> bytes:
        """Returns for each example the number of the first length that holds it, if two exist."""
        numbers = np.searchsorted(self.lengths, split.lengths).astype(np.uint8)
        return numbers.tobytes() if self.lengths[1:] else b""

    def shape_of(self, split: Split, positions: np.ndarray) -> int:
        """Returns the first length that holds these examples, or else the last, doubled."""
        need, last = split.lengths[positions].max(), self.lengths[-1]
        doubled = min(self.stored, last * 2 ** math.ceil(math.log2(max(need / last, 1))))
        return next((x for x in self.lengths if x >= need), doubled)

    def sizes(self, split: Split, positions: np.ndarray) -> np.ndarray:
        """Returns a number for each of some batches [steps, batch] that grows with its shape."""
        return split.lengths[positions].max(axis=1)

    def in_one_shape(self, split: Split, positions: Iterable[np.ndarray], _replicas: int) -> Self:
        """Returns a trimming that gives all these batches one length."""
        return replace(self, lengths=(max(self.shape_of(split, x) for x in positions),))

    def describe(self) -> str:
        lengths = " or ".join(map(str, self.lengths))
        return f"texts of similar length are batched together, and padded to {lengths} tokens"

    def __call__(self, batch: Batch, length: int) -> Batch:
        """Returns a batch with its rows of tokens [..., stored] cut to [..., length]."""
        if not isinstance(inputs := batch["inputs"], dict):
            return batch | {"inputs": inputs[..., :length]}
        return batch | {"inputs": inputs | {self.name: inputs[self.name][..., :length]}}
