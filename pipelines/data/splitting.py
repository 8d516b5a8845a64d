"""Cutting the splits that a source lacks: at random, by group, by time, or as a fold."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ropeway.errors import UserError
from ropeway.pipelines.data.leaks import originals
from ropeway.pipelines.data.source import Source
from ropeway.pipelines.data.splits import Dataset, Split
from ropeway.pipelines.system.hashes import sha256

Cut = tuple[np.ndarray, np.ndarray]  # the rows that are held out, and those that remain


class Fold(NamedTuple):
    """One fold of a cross-validation."""

    number: int  # from 0
    total: int  # the number of folds


def split_source(
    source: Source,
    *,
    val_fraction: float = 0.1,
    test_fraction: float = 0.2,
    seed: int = 0,
    limit: int | None = None,
    fold: Fold | None = None,
    as_floats: bool = True,
    infers: bool = True,
) -> Dataset:
    """Cuts the splits that a source lacks from its training examples.

    Where the examples have classes, a random cut is stratified by class. `fold` becomes the test
    split, or the validation split if the source has its own test split. If it `infers`, copies stay
    together, and a fraction of 0 also drops the source's own split.
    """
    train, fractions = source.train, {"test": test_fraction, "val": val_fraction}
    request = _Request(source, fractions, fold, limit, as_floats)
    may_have_copies = bool(infers and request.wanted and not train.is_unread)
    data, notes = _cut_by_rules(request, _Cutter.of(source, seed), may_have_copies)
    if may_have_copies and len(train) > 1 and (train.digests == train.digests[0]).all():
        notes.append("all inputs are equal, so every split has copies")
    if "val" in source.parts and "test" in request.wanted:
        notes.append("the test split is cut from the training data")
    for name in (x for x in fractions if infers and x in source.parts and not fractions[x]):
        data = data.with_splits({name: data.splits[name].select(slice(0))})
        notes.append(f"the data's own {name} split is not used, as dataset.{name}_fraction=0")
    for name in (name for name, x in data.splits.items() if x and not x.weights.any()):
        raise UserError(
            f"Every row of the {name} split of {source.origin} has the weight 0. Remove such rows "
            "from the data, or check dataset.weight_column."
        )
    return replace(data, note="; ".join(notes))


def _cut_by_rules(
    request: "_Request", cutter: "_Cutter", may_have_copies: bool
) -> tuple[Dataset, list[str]]:
    """Cuts by the rules that Ropeway infers if the data is large enough, and notes what it did."""
    source = request.source
    rules, attempts = [], []
    if source.inferred_order and request.wanted:
        rules, attempts = [source.inferred_order], [cutter]
    # What the reader was told to keep together comes before the copies.
    may_move = may_have_copies and cutter.times is None
    may_move = may_move and (bool(source.inferred_order) or not cutter.ties_rows)
    if may_move and (first_rows := originals(source)) is not None:
        copies = np.count_nonzero(first_rows != np.arange(len(first_rows)))
        rules.append(f"copies ({copies:,}) stay with their originals")
        # Moving the copies leaves the other rows' splits alone, but may empty a split.
        moving = replace(cutter, first_rows=first_rows)
        grouping = replace(cutter, groups=_joined(first_rows, cutter.groups), keys=None)
        attempts = [grouping, cutter] if source.inferred_order else [moving, grouping]
    for attempt in attempts:
        with suppress(UserError):  # what was inferred may not stop a run
            data = request.cut(attempt)
            if all(data.splits[name] for name in request.wanted):
                where = " in the splits that are cut" * (len(source.parts) > 1)
                return data, [f"{' and '.join(rules)}{where}, unless dataset.infer_splits=false"]
    plain = replace(cutter, groups=None, times=None) if source.inferred_order else cutter
    return request.cut(plain), [f"too few examples for the rule that {rule}" for rule in rules]


def _joined(first_rows: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """Returns groups in which each row is also with the row that it is a copy of."""
    if groups is None:
        return first_rows
    from scipy import sparse

    size = groups.max() + 1
    links = sparse.coo_array((np.ones(len(groups)), (groups, groups[first_rows])), (size, size))
    return sparse.csgraph.connected_components(links, directed=False)[1][groups]


@dataclass(frozen=True, eq=False)
class _Request:
    """The splits that are asked of a source, whichever rule then cuts them."""

    source: Source
    fractions: dict[str, float]  # by split, in the order in which they are cut
    fold: Fold | None
    limit: int | None
    as_floats: bool

    @property
    def lacking(self) -> list[str]:
        return [name for name in self.fractions if name not in self.source.parts]

    @property
    def folded(self) -> str | None:
        return self.lacking[0] if self.fold and self.lacking else None

    @property
    def wanted(self) -> list[str]:
        """The splits that are cut, and are meant to hold examples."""
        return [name for name in self.lacking if self.fractions[name] or name == self.folded]

    def cut(self, cutter: "_Cutter") -> Dataset:
        source, pool = self.source, np.arange(len(self.source.train))
        if self.fold and not self.lacking:
            raise UserError(
                f"{source.origin} has its own validation and test splits, so dataset.folds has "
                "none to cut. Unset it, or give the training data alone."
            )
        splits = {k: Split(x, np.arange(len(x)), self.as_floats) for k, x in source.parts.items()}
        for name in self.lacking:
            fraction, fold = self.fractions[name], self.fold if name == self.folded else None
            chosen, rest = cutter.cut(pool, name, fraction, fold)
            if not len(rest):
                fix = "Lower it." if cutter.unit == "examples" else f"It takes more {cutter.unit}."
                if source.schema.language:
                    fix = "It takes more text, or a lower dataset.context."
                raise UserError(
                    f"dataset.{name}_fraction={fraction} leaves none of {len(pool)} examples "
                    f"to train on. {fix}"
                )
            splits[name], pool = Split(source.train, chosen, self.as_floats), rest
        if self.limit:
            pool, _ = _Cutter(cutter.strata, cutter.seed).hold_out(pool, self.limit)
        train = Split(source.train, pool, self.as_floats)
        return Dataset(source, train, splits["val"], splits["test"], self.folded)


@dataclass(frozen=True, eq=False)
class _Cutter:
    """A splitter of rows that never separates rows of one group or of one time."""

    strata: np.ndarray
    seed: int
    groups: np.ndarray | None = None
    times: np.ndarray | None = None
    keys: Sequence[str] | None = None  # if given, each row's split follows from a hash of its key
    first_rows: np.ndarray | None = None  # if given, each row goes where this other row was cut to

    @classmethod
    def of(cls, source: Source, seed: int) -> "_Cutter":
        train = source.train
        is_stratified = source.has_one_class_each and not train.has_unread_labels
        strata = train.classes if is_stratified else np.zeros(len(train), int)
        groups = None if train.groups is None else np.unique(train.groups, return_inverse=True)[1]
        return cls(strata, seed, groups, train.times, train.split_keys)

    @property
    def ties_rows(self) -> bool:
        """Whether any rows share their group or their key."""
        return any(x is not None and len(np.unique(x)) < len(x) for x in (self.groups, self.keys))

    @property
    def unit(self) -> str:
        """The word, for messages, for what a cut keeps whole."""
        if self.times is not None:
            return "times"
        return "examples" if self.groups is None else "groups"

    def cut(self, rows: np.ndarray, name: str, fraction: float, fold: Fold | None) -> Cut:
        """Holds out the split of this name: the fold if one is given, and else a fraction."""
        keys = self.keys
        if fold:
            groups = self.groups if keys is None else np.unique(keys, return_inverse=True)[1]
            chosen, rest = replace(self, groups=groups).fold(rows, fold)
        elif keys is None:
            count = max(1, round(fraction * len(rows))) if fraction else 0
            chosen, rest = self.hold_out(rows, count)
        else:
            draws = np.array([_hash_fraction(f"{self.seed} {name} {keys[int(x)]}") for x in rows])
            chosen, rest = rows[draws < fraction], rows[draws >= fraction]
        if self.first_rows is None:
            return chosen, rest
        are_held_out = np.isin(self.first_rows[rows], chosen)
        return rows[are_held_out], rows[~are_held_out]

    def hold_out(self, rows: np.ndarray, count: int) -> Cut:
        """Holds out as close to `count` rows as the groups or times allow."""
        if not count:
            return rows[:0], rows
        order, ends = self._ordered(rows)
        end = ends[np.abs(ends - count).argmin()]
        if count < len(rows) and len(ends) > 1:
            end = min(end, ends[-2])
        return _sorted(order[:end]), _sorted(order[end:])

    def fold(self, rows: np.ndarray, fold: Fold) -> Cut:
        """Holds out one fold.

        With times, the rows are cut into one block more than there are folds, and only the blocks
        that are earlier than the fold remain for training.
        """
        order, ends = self._ordered(rows)
        blocks = fold.total + (self.times is not None)
        if len(ends) < blocks:
            raise UserError(
                f"dataset.folds={fold.total} needs {blocks} {self.unit}, and the data has "
                f"{len(ends)}. Lower it."
            )
        cuts, used = [0], 0
        # Each block takes an equal fraction of the remaining rows, and leaves a cut for the others.
        for blocks_left in range(blocks, 0, -1):
            allowed = ends[used : len(ends) - blocks_left + 1]
            share = (len(rows) - cuts[-1]) / blocks_left
            used += int(np.abs(allowed - cuts[-1] - share).argmin()) + 1
            cuts.append(ends[used - 1])
        if self.times is None:
            start, end = cuts[fold.number : fold.number + 2]
            return _sorted(order[start:end]), _sorted(np.r_[order[:start], order[end:]])
        start, end = cuts[fold.total - 1 - fold.number : fold.total + 1 - fold.number]
        return _sorted(order[start:end]), _sorted(order[end:])

    def _ordered(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the rows in the order of holding out, and the positions where a cut may fall."""
        if self.times is not None:
            sort_keys = -self.times[rows]
        elif self.groups is not None:
            _, first, group = np.unique(self.groups[rows], return_index=True, return_inverse=True)
            shuffled = _stratified(self.strata[rows[first]], np.arange(len(first)), self.seed)
            sort_keys = np.argsort(shuffled)[group]
        else:
            return _stratified(self.strata, rows, self.seed), np.arange(1, len(rows) + 1)
        order = np.argsort(sort_keys)
        return rows[order], np.r_[np.flatnonzero(np.diff(sort_keys[order])) + 1, len(rows)]


def _sorted(rows: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.bincount(rows))  # for distinct rows, this is quicker than a sort


def _hash_fraction(key: str) -> float:
    """Returns a number in [0, 1) that depends only on the key, and not on other examples."""
    return int(sha256(key.encode(errors="replace"))[:13], 16) / 16**13


def _stratified(strata: np.ndarray, rows: np.ndarray, seed: int) -> np.ndarray:
    """Shuffles rows so that every stretch of them has each stratum in proportion.

    Each stratum is shuffled and spread evenly over [0, 1], and the strata are merged. Unlike
    scikit-learn's splitter, this accepts a stratum with one example.
    """
    # NumPy freezes RandomState's stream across its releases, and does not freeze Generator's.
    rows = np.random.RandomState(seed).permutation(rows)
    narrow = np.min_scalar_type(strata.max())  # such integers sort faster
    row_strata = strata.astype(narrow)[rows]
    sizes = np.bincount(row_strata)
    ranks = np.arange(len(rows)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    positions = np.empty(len(rows))
    positions[np.argsort(row_strata, kind="stable")] = (ranks + 0.5) / np.repeat(sizes, sizes)
    return rows[np.argsort(positions, kind="stable")]
