"""Cutting the splits that a source lacks: at random, by group, by time, or as a fold."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ropeway.errors import UserError
from ropeway.pipelines.data.source import Source, sha256
from ropeway.pipelines.data.splits import Dataset, Split

Cut = tuple[np.ndarray, np.ndarray]  # the rows that are held out, and those that are left


class Fold(NamedTuple):
    """One of the parts of a cross-validation."""

    number: int  # from 0
    of: int  # so many folds


def split_source(
    source: Source,
    *,
    val_fraction: float = 0.1,
    test_fraction: float = 0.2,
    seed: int = 0,
    limit: int | None = None,
    fold: Fold | None = None,
    as_floats: bool = True,
) -> Dataset:
    """Cuts the splits that a source lacks from its training examples, stratified by any classes.

    A fold is the test split, or the validation split of a source with its own test split.
    """
    train, fractions = source.train, {"test": test_fraction, "val": val_fraction}
    pool, keys = np.arange(len(train)), train.split_keys
    strata = train.classes if source.has_one_class_each else np.zeros(len(pool), int)
    cutter = _Cutter(strata, train.groups, train.times, seed)
    lacking = [name for name in fractions if name not in source.parts]
    if fold and not lacking:
        raise UserError(
            f"{source.origin} has its own validation and test splits, so dataset.folds has none "
            "to cut. Unset it, or give the training data alone."
        )
    held_out = {name: Split(x, np.arange(len(x)), as_floats) for name, x in source.parts.items()}
    for name in lacking:
        if fold and name == lacking[0]:
            groups = train.groups if keys is None else np.unique(keys, return_inverse=True)[1]
            chosen, rest = replace(cutter, groups=groups).fold(pool, fold)
        elif keys is None:
            count = max(1, round(fractions[name] * len(pool))) if fractions[name] else 0
            chosen, rest = cutter.first(pool, count)
        else:
            lots = np.array([_lot(f"{seed} {name} {keys[int(row)]}") for row in pool])
            chosen, rest = pool[lots < fractions[name]], pool[lots >= fractions[name]]
        if not len(rest):
            fix = "Lower it." if cutter.unit == "examples" else f"It takes more {cutter.unit}."
            fix = "It takes more text, or a lower dataset.context." if source.tokenizer else fix
            raise UserError(
                f"dataset.{name}_fraction={fractions[name]} leaves none of {len(pool)} examples "
                f"to train on. {fix}"
            )
        held_out[name], pool = Split(train, chosen, as_floats), rest
    if limit:
        pool, _ = _Cutter(strata, None, None, seed).first(pool, limit)
    held_out["train"] = Split(train, pool, as_floats)
    return Dataset(source, **held_out, folded=lacking[0] if fold else None)


@dataclass(frozen=True, eq=False)
class _Cutter:
    """Puts rows in the order in which they are held out, and cuts only between groups or times."""

    strata: np.ndarray
    groups: np.ndarray | None
    times: np.ndarray | None
    seed: int

    @property
    def unit(self) -> str:
        return (
            "times" if self.times is not None else "examples" if self.groups is None else "groups"
        )

    def first(self, rows: np.ndarray, count: int) -> Cut:
        """As near to `count` of the rows as can be, and the rest."""
        if not count:
            return rows[:0], rows
        order, ends = self._ordered(rows)
        end = ends[np.abs(ends - count).argmin()]
        if count < len(rows) and len(ends) > 1:
            end = min(end, ends[-2])
        return _sorted(order[:end]), _sorted(order[end:])

    def fold(self, rows: np.ndarray, fold: Fold) -> Cut:
        """With times, there is one part more, and only the parts before the fold's are left."""
        order, ends = self._ordered(rows)
        parts = fold.of + (self.times is not None)
        if len(ends) < parts:
            raise UserError(
                f"dataset.folds={fold.of} needs {parts} {self.unit}, and the data has "
                f"{len(ends)}. Lower it."
            )
        cuts, used = [0], 0
        for left in range(parts, 0, -1):  # each takes its share of what remains, and leaves enough
            allowed = ends[used : len(ends) - left + 1]
            used += int(np.abs(allowed - cuts[-1] - (len(rows) - cuts[-1]) / left).argmin()) + 1
            cuts.append(ends[used - 1])
        if self.times is None:
            start, end = cuts[fold.number : fold.number + 2]
            return _sorted(order[start:end]), _sorted(np.r_[order[:start], order[end:]])
        start, end = cuts[fold.of - 1 - fold.number : fold.of + 1 - fold.number]
        return _sorted(order[start:end]), _sorted(order[end:])

    def _ordered(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows in order, and after how many of them a cut may be made."""
        if self.times is not None:
            places = -self.times[rows]
        elif self.groups is not None:
            _, first, group = np.unique(self.groups[rows], return_index=True, return_inverse=True)
            shuffled = _stratified(self.strata[rows[first]], np.arange(len(first)), self.seed)
            places = np.argsort(shuffled)[group]
        else:
            return _stratified(self.strata, rows, self.seed), np.arange(1, len(rows) + 1)
        order = np.argsort(places)
        return rows[order], np.r_[np.flatnonzero(np.diff(places[order])) + 1, len(rows)]


def _sorted(rows: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.bincount(rows))  # they are distinct, and this is quicker than a sort


def _lot(key: str) -> float:
    """In [0, 1), from the key alone: no other example can change it."""
    return int(sha256(key.encode(errors="replace"))[:13], 16) / 16**13


def _stratified(strata: np.ndarray, rows: np.ndarray, seed: int) -> np.ndarray:
    """The rows in a random order, every stretch of which has each stratum in proportion.

    Each stratum is shuffled and spread evenly over [0, 1], and the strata are merged. Unlike
    scikit-learn's splitter, this accepts a stratum with one example.
    """
    # NumPy freezes RandomState's stream across its releases, and does not freeze Generator's.
    rows = np.random.RandomState(seed).permutation(rows)
    own = strata.astype(np.min_scalar_type(strata.max()))[rows]  # narrow integers sort faster
    size = np.bincount(own)
    within = np.arange(len(rows)) - np.repeat(np.cumsum(size) - size, size)
    place = np.empty(len(rows))
    place[np.argsort(own, kind="stable")] = (within + 0.5) / np.repeat(size, size)
    return rows[np.argsort(place, kind="stable")]
