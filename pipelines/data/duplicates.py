"""Examples whose decoded inputs are the same in every byte."""

from dataclasses import dataclass

import numpy as np

from ropeway.pipelines.data.splits import Dataset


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


def leaked(data: Dataset, split: str) -> int:
    """Returns how many examples of a split have the same inputs as a training example."""
    # A digest's first 64 bits are enough to tell examples apart, and sort many times faster.
    keys, train_keys = (x.digests.view("u8")[::4] for x in (data.splits[split], data.train))
    train_keys = np.sort(train_keys)
    nearest = np.searchsorted(train_keys, keys).clip(max=len(train_keys) - 1)
    return int((train_keys[nearest] == keys).sum())
