"""Packing a batch of texts into a few long rows, which gives the loss of the padded batch.

A row is a prefix tree, written depth first. Texts that begin alike, as with one system message or
the two answers to a prompt, share those tokens, which are then computed once. A packed batch has:

- `inputs`, `positions` and `ends` [rows, length]: each token, its position in its own text, and the
  index after the last token that may attend to it.
- `places`, `labels` and `owners` [rows, targets]: for each label that counts, the index of the
  token before it, the label, and the number of its text in the row.
- `has_example` [rows, examples]: which of a row's examples exist. An example has one text, or two.
"""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from ropeway.pipelines.data.fields.tokens import IGNORED
from ropeway.pipelines.data.splits import Batch, HostRows, Split

_ROW_LENGTH = 512  # exceeded only for longer texts, as attention's cost grows with the square
_ALIGNMENT = 16
_SAMPLED_EXAMPLES, _SAMPLED_BATCHES = 2**13, range(16, 257)
_MOST_SHAPES = 3  # beside those for batches that are larger than any in the sample
_LEAST_SAVING = 0.1  # of all work, for which a further shape is worth compiling
_GROWTH = 1.25
_COST_OF_A_TARGET = 0.25  # in tokens


class Shape(NamedTuple):
    """The room in each row of a packed batch."""

    length: int
    targets: int

    @property
    def cost(self) -> float:
        return self.length + _COST_OF_A_TARGET * self.targets

    def holds(self, other: "Shape") -> bool:
        return self.length >= other.length and self.targets >= other.targets

    def scaled(self, factor: float) -> "Shape":
        return Shape(*(_ALIGNMENT * math.ceil(factor * x / _ALIGNMENT) for x in self))


class _Row(NamedTuple):
    tokens: dict[str, np.ndarray]
    targets: dict[str, np.ndarray]
    examples: int


@dataclass(frozen=True)
class Packing:
    """How a run's batches are packed: into `rows` rows, of the smallest of `shapes` that fits.

    Which examples make a batch is decided before, so packing changes a result only by rounding.
    """

    rows: int
    shapes: tuple[Shape, ...] = ()

    @classmethod
    def fitted_to(cls, split: Split, batch_size: int, pieces: int) -> Self:
        """Chooses the rows and a few shapes, whatever the seed and the length of the run."""
        lengths = split.lengths
        rows = int(batch_size // pieces * lengths.mean() / max(lengths.max(), _ROW_LENGTH))
        packing = cls(pieces * max(rows, 1))
        count = np.clip(_SAMPLED_EXAMPLES // batch_size, _SAMPLED_BATCHES[0], _SAMPLED_BATCHES[-1])
        batches = np.random.RandomState(0).randint(len(split), size=(count, batch_size))
        return replace(packing, shapes=_cheapest([packing.need(split, x) for x in batches]))

    def need(self, split: Split, positions: np.ndarray) -> Shape:
        """Returns the room that the examples at `positions` [batch] need."""
        return _need(self._rows(split, positions))

    def shape_for(self, need: Shape) -> Shape:
        """Returns the first of the shapes that has this room, or else the last, enlarged."""
        shape = next((x for x in self.shapes if x.holds(need)), self.shapes[-1])
        while not shape.holds(need):
            shape = shape.scaled(_GROWTH)
        return shape

    def shape_of(self, split: Split, positions: np.ndarray) -> Shape:
        """Returns the shape in which the examples at `positions` [batch] are packed."""
        return self.shape_for(self.need(split, positions))

    def sizes(self, split: Split, positions: np.ndarray) -> np.ndarray:
        """Returns a number for each of some batches [steps, batch] that grows with its shape."""
        return split.lengths[positions].sum(axis=1)

    def in_one_shape(self, split: Split, positions: np.ndarray, replicas: int) -> Self:
        """Returns a packing that gives these batches one shape, which divides among `replicas`."""
        packing = replace(self, rows=math.lcm(self.rows, replicas))
        needs = [packing.need(split, x) for x in positions]
        return replace(packing, shapes=(Shape(*np.max(needs, axis=0).tolist()).scaled(1),))

    def describe(self) -> str:
        lengths = " or ".join(f"{shape.length:,}" for shape in self.shapes)
        rows = f"{self.rows:,} row{'s' * (self.rows != 1)}"
        return f"each batch is packed into {rows} of {lengths} tokens"

    def __call__(self, split: Split, positions: np.ndarray) -> Batch:
        """Returns the examples at `positions` [batch] as a packed batch."""
        rows = self._rows(split, positions)
        return _stacked(rows, self.shape_for(_need(rows)), len(positions))

    def _rows(self, split: Split, positions: np.ndarray) -> list[_Row]:
        """Deals the examples out from the longest down, each to the row that is shortest."""
        lengths = split.lengths[positions]
        members: list[list[int]] = [[] for _ in range(self.rows)]
        loads = [(0, row) for row in range(self.rows)]
        for index in np.argsort(-lengths, kind="stable"):
            load, row = loads[0]
            members[row].append(positions[index])
            heapq.heapreplace(loads, (load + lengths[index], row))
        return [_row(split, own) for own in members]


class PackedSplit:
    """A split's examples in order, in rows of one length. Evaluation reads it like a split."""

    def __init__(self, split: Split, length: int) -> None:
        self._split, self._shape = split, Shape(length, length)
        self._capacity = max(1, length // _ALIGNMENT)  # of examples in a row
        self._starts, load = [0], 0
        for index, size in enumerate(split.lengths.tolist()):
            if load + size > length or index - self._starts[-1] == self._capacity:
                self._starts.append(index)
                load = 0
            load += size
        self._starts.append(len(split))

    @staticmethod
    def length_for(split: Split, batch_size: int) -> int:
        """Returns a length of rows that holds any example, and no more than a padded batch."""
        longest = math.prod(split.examples.inputs.shape[1:])
        return max(longest, min(_ROW_LENGTH, batch_size * longest))

    def __len__(self) -> int:
        return len(self._starts) - 1

    def take(self, positions: np.ndarray, _share: HostRows | None = None) -> Batch:
        """Returns the rows at `positions`, an integer array of any shape."""
        rows = [_row(self._split, range(*self._starts[x : x + 2])) for x in positions.flat]
        batch = _stacked(rows, self._shape, self._capacity)
        return {name: x.reshape(*positions.shape, -1) for name, x in batch.items()}


def _row(split: Split, positions: Sequence[int]) -> _Row:
    batch = split.take(np.array(positions, int))
    length, texts = batch["labels"].shape[1], []
    by_text = (np.moveaxis(batch[name], 1, -1).reshape(-1, length) for name in ("inputs", "labels"))
    for owner, (inputs, labels) in enumerate(zip(*by_text, strict=True)):
        counted = np.flatnonzero(labels != IGNORED)
        texts.append((inputs[: counted[-1] + 1], counted, labels[counted], owner))

    room = sum(len(text[0]) for text in texts)
    tokens = {name: np.zeros(room, np.int32) for name in ("inputs", "positions", "ends")}
    targets: dict[str, list[int]] = {"places": [], "labels": [], "owners": []}
    path, size = np.zeros(0, int), 0  # the indices of the latest text's tokens
    # In sorted order, each text shares the most with the one before it.
    for inputs, counted, labels, owner in sorted(texts, key=lambda text: text[0].tobytes()):
        are_equal = tokens["inputs"][path[: len(inputs)]] == inputs[: len(path)]
        shared = int(np.logical_and.accumulate(are_equal).sum())
        new = np.arange(size, size := size + len(inputs) - shared)
        path = np.concatenate([path[:shared], new])
        tokens["inputs"][new] = inputs[shared:]
        tokens["positions"][new] = range(shared, len(inputs))
        tokens["ends"][path] = size
        targets["places"].extend(path[counted])
        targets["labels"].extend(labels)
        targets["owners"].extend([owner] * len(labels))
    return _Row(
        {name: x[:size] for name, x in tokens.items()},
        {name: np.array(x, np.int32) for name, x in targets.items()},
        len(positions),
    )


def _need(rows: Sequence[_Row]) -> Shape:
    sizes = [(len(row.tokens["inputs"]), len(row.targets["labels"])) for row in rows]
    return Shape(*np.max(sizes, axis=0).tolist())


def _stacked(rows: Sequence[_Row], shape: Shape, examples: int) -> Batch:
    batch = {name: np.zeros((len(rows), shape.length), np.int32) for name in rows[0].tokens}
    batch |= {name: np.zeros((len(rows), shape.targets), np.int32) for name in rows[0].targets}
    batch["ends"][:] = np.arange(shape.length) + 1  # padding attends only to itself
    batch["labels"][:] = IGNORED
    for index, row in enumerate(rows):
        for name, values in (row.tokens | row.targets).items():
            batch[name][index, : len(values)] = values
    counts = np.array([row.examples for row in rows])
    return batch | {"has_example": np.arange(examples) < counts[:, None]}


def _cheapest(needs: list[Shape]) -> tuple[Shape, ...]:
    """Returns a few shapes in which batches with these needs waste little, the smallest first."""
    # Each candidate holds all the needs up to its own.
    candidates = [Shape(*x).scaled(1) for x in np.maximum.accumulate(sorted(needs)).tolist()]
    chosen = [candidates[-1].scaled(_GROWTH)]

    def cost(shapes: list[Shape]) -> float:
        return sum(min(x.cost for x in shapes if x.holds(need)) for need in needs)

    while len(chosen) < _MOST_SHAPES:
        best = min(([*chosen, x] for x in dict.fromkeys(candidates)), key=cost)
        if cost(best) > (1 - _LEAST_SAVING) * cost(chosen):
            break
        chosen = best
    return tuple(sorted(chosen))
