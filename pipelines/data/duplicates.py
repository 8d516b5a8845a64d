"""Examples whose decoded inputs are the same in every byte."""

from dataclasses import dataclass

import numpy as np

from ropeway.pipelines.data.source import Examples, blocks, fields_of
from ropeway.pipelines.data.splits import Dataset, Split

_SAMPLED_ROWS, _SAMPLED_COLUMNS = 2000, 512
_BEYOND_CHANCE = 10  # copies are at least so many times as common as chance would make them


@dataclass(frozen=True)
class Copy:
    """One of several examples with the same inputs."""

    split: str
    name: str
    label: str


def duplicates(data: Dataset) -> list[list[Copy]]:
    """Returns each group of examples with the same inputs."""
    splits = data.splits
    digests = np.concatenate([split.digests for split in splits.values()])
    _, group, sizes = np.unique(digests, return_inverse=True, return_counts=True)
    groups: dict[int, list[Copy]] = {}
    start = 0
    for name, split in splits.items():
        split_groups = group[start : start + len(split)]
        for position in np.flatnonzero(sizes[split_groups] > 1):
            row = split.rows[position]
            copy = Copy(name, split.examples.name(row), data.source.label_text(split.examples, row))
            groups.setdefault(split_groups[position], []).append(copy)
        start += len(split)
    return list(groups.values())


def originals(examples: Examples) -> np.ndarray | None:
    """Returns for each example the first row with the same inputs, or None if none is repeated."""
    keys = _keys(examples.digests)
    if np.diff(np.sort(keys)).all():
        return None
    _, first, group = np.unique(keys, return_index=True, return_inverse=True)
    return first[group]


def agree_by_chance(examples: Examples, first_rows: np.ndarray) -> bool:
    """Returns whether equal inputs are about as common as the columns' values would make them.

    That is so in a table of a few categories, where equal rows are separate observations.
    """
    rows = np.random.RandomState(0).permutation(len(examples))[:_SAMPLED_ROWS]
    chance = 1.0  # that two rows agree in every column, if the columns are independent
    for values in fields_of((examples.raw or examples).inputs).values():
        sample = values[np.sort(blocks(values, rows)[0])]
        columns = sample.reshape(len(sample), -1).T
        for column in columns[:: -(-len(columns) // _SAMPLED_COLUMNS)]:
            chance *= _pairs(np.unique(column, return_counts=True)[1]) / max(_pairs(len(column)), 1)
    expected = chance * _pairs(len(examples))
    return (
        chance * len(examples) >= 1 or _pairs(np.bincount(first_rows)) <= _BEYOND_CHANCE * expected
    )


def copied(data: Dataset, split: Split) -> np.ndarray:
    """Returns a mask of a split's examples that are copies of training examples."""
    keys, train_keys = _keys(split.digests), np.sort(_keys(data.train.digests))
    found = train_keys[np.searchsorted(train_keys, keys).clip(max=len(train_keys) - 1)] == keys
    first_rows = originals(data.train.examples) if found.any() else None
    is_chance = first_rows is not None and agree_by_chance(data.train.examples, first_rows)
    return found & (not is_chance)


def _keys(digests: np.ndarray) -> np.ndarray:
    """Returns each digest's first 64 bits, which tell examples apart and sort many times faster."""
    return np.ascontiguousarray(digests).view("u8")[::4]


def _pairs(sizes: np.ndarray | int) -> float:
    return float(np.sum(np.multiply(sizes, np.subtract(sizes, 1), dtype=float)) / 2)
