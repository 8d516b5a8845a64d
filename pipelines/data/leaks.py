"""Finding what leaks into a score: examples with copies, and columns that give the label away."""

from dataclasses import dataclass

import numpy as np

from ropeway.pipelines.data.fields.values import blocks
from ropeway.pipelines.data.source import Source, row_digests
from ropeway.pipelines.data.splits import Dataset, Split

_SAMPLED_ROWS, _SAMPLED_COLUMNS = 2000, 512
_BEYOND_CHANCE = 10  # copies are at least so many times as common as chance would make them
_LONG_TEXT = 40  # letters, which two people do not write alike by chance
_FEWEST_ROWS, _MOST_ROWS = 20, 5000  # the bounds on the sample that `giveaways` examines
# A column that explains more than this fraction of the labels' variance gives them away.
_CLASSES_EXPLAINED, _AMOUNTS_EXPLAINED = 0.9, 0.95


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


def originals(source: Source) -> np.ndarray | None:
    """Returns for each training row the first row that it is a copy of, or None if none is a copy.

    Equal rows are separate observations, and no copies, if the columns' values make them about that
    common, as in a table of a few categories. So are very many equal rows, such as all zeros.
    A row with another's long text is a copy of that, whatever its other columns hold.
    """
    keys, texts = _keys(source.train.digests), source.train.texts
    if texts.size:
        are_long = np.array([sum(map(len, row)) >= _LONG_TEXT for row in texts])
        of_texts = _keys(row_digests(texts))
        _, group, sizes = np.unique(of_texts, return_inverse=True, return_counts=True)
        keys = np.where(are_long & (sizes[group] <= _most_copies(len(keys))), of_texts, keys)
    if np.diff(np.sort(keys)).all():
        return None
    _, first, group, sizes = np.unique(
        keys, return_index=True, return_inverse=True, return_counts=True
    )
    are_copies = sizes <= _most_copies(len(keys))
    chance, pairs = _chance_of_agreeing(source), _pairs(sizes[are_copies])
    if chance * len(keys) >= 1 or pairs <= _BEYOND_CHANCE * chance * _pairs(len(keys)):
        return None
    return np.where(are_copies[group], first[group], np.arange(len(keys)))


def copied(data: Dataset, split: Split) -> np.ndarray:
    """Returns a mask of a split's examples that are copies of training examples."""
    if split.examples.is_unread or data.train.examples.is_unread:
        return np.zeros(len(split), bool)
    keys, known = _keys(split.digests), np.sort(_keys(data.train.digests))
    counts = counts_among(keys, known)
    found = (counts > 0) & (counts <= _most_copies(len(known)))
    if not found.any():
        return found
    if split.examples is data.train.examples:
        return found & (originals(data.source) is not None)
    return found & (_chance_of_agreeing(data.source) * len(known) < 1)


def counts_among(keys: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Returns how often each key is in a sorted array."""
    return np.searchsorted(known, keys, "right") - np.searchsorted(known, keys)


def _most_copies(examples: int) -> float:
    return max(20, examples / 200)


def _chance_of_agreeing(source: Source) -> float:
    """Estimates the probability that two separate examples have the same inputs."""
    source, chance = source.raw or source, 1.0
    rows = np.random.RandomState(0).permutation(len(source.train))[:_SAMPLED_ROWS]
    for field, values in source.schema.paired(source.train.inputs):
        sample = values[np.sort(blocks(values, rows)[0])]
        columns = sample.reshape(len(sample), -1).T
        for index in range(0, len(columns), -(-len(columns) // _SAMPLED_COLUMNS)):
            agreeing = _pairs(np.unique(columns[index], return_counts=True)[1])
            chance *= (agreeing / max(_pairs(len(sample)), 1)) ** field.evidence(index)
    return chance


def _keys(digests: np.ndarray) -> np.ndarray:
    """Returns each digest's first 64 bits, which tell examples apart and sort many times faster."""
    return np.ascontiguousarray(digests).view("u8")[::4]


def _pairs(sizes: np.ndarray | int) -> float:
    return float(np.sum(np.multiply(sizes, np.subtract(sizes, 1), dtype=float)) / 2)


def giveaways(data: Dataset) -> list[str]:
    """Returns the names of the columns that each nearly determine a label in the training split.

    When the rows are sorted by such a column, neighbouring rows have nearly the same label. Half
    their mean squared difference estimates the variance that the column leaves unexplained,
    whatever the form of the dependence (Rice, 1984). Numeric labels are replaced by their ranks, so
    that outliers do not dominate.
    """
    source, count = data.source.raw or data.source, len(data.train)
    schema = source.schema
    packed = [x for field, x in schema.paired(source.train.inputs) if field is schema.row]
    if not packed or count < _FEWEST_ROWS or source.train.labels is None:
        return []
    # The rows are shuffled, or a file sorted by label would make tied neighbours look alike.
    rows = data.train.rows[np.random.default_rng(0).choice(count, min(count, _MOST_ROWS), False)]
    orders = np.argsort(by_column := packed[0][rows].T, axis=1, kind="stable")
    if source.has_one_class_each:
        classes = source.train.classes[rows]
        impurity = 1 - np.square(np.bincount(classes) / len(rows)).sum()
        found = np.mean(np.diff(classes[orders]) != 0, axis=1) < (1 - _CLASSES_EXPLAINED) * impurity
    else:
        found = np.zeros(len(orders), bool)
        for labels in source.train.labels[rows].reshape(len(rows), -1).T:
            ranks = np.searchsorted(np.sort(labels), labels)
            unexplained = np.square(np.diff(ranks[orders])).mean(axis=1) / 2
            found |= unexplained < (1 - _AMOUNTS_EXPLAINED) * ranks.var()
    if (times := source.train.times) is not None:  # the splits follow it, so it is no leak
        found &= np.isclose(by_column, times[rows], 1e-7).mean(axis=1) < 0.9
    return [schema.columns[index].name for index in np.flatnonzero(found)]
