"""Which examples a model has met, so that it is never scored on those that it trained on.

An example is known by a 64-bit key, whose high bits are a hash of its inputs and whose low bits are
a hash of its label. The inputs alone decide whether it has been seen, as labels get corrected.
The label tells apart the rows that share their inputs, as many in a table of categories do.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ropeway.pipelines.data.fields.tokens import IGNORED
from ropeway.pipelines.data.fields.values import Indexable, blocks
from ropeway.pipelines.data.leaks import counts_among
from ropeway.pipelines.data.source import Source, row_digests
from ropeway.pipelines.data.splits import Dataset, Split
from ropeway.pipelines.system.hashes import digest

_SPLITS = ("train", "val", "test")  # an example that stood in several counts for the first
_TRAIN, _UNKNOWN = 0, len(_SPLITS)
_OF_THE_LABEL = np.uint64(2**16 - 1)
_GAP = "gap"  # an entry which says that the run began with weights that have no record
# Any edit shifts a text's windows, so a model also remembers the passages that they consist of. A
# window of twice a passage's length holds a whole one, however it is shifted.
_PASSAGES, _PASSAGE_LENGTHS = "passages", (16, 32)


@dataclass(frozen=True, eq=False)
class Seen:
    """The examples of a training run, and the training examples of the runs that it started from.

    Attributes:
        data: The `fingerprint` of the run's data and splits.
        keys: The sorted keys of each split's examples, with repetitions, and the hashes of its
            groups. It is empty if the run kept none, as for examples that are never read whole.
    """

    data: str
    keys: Mapping[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def of(cls, data: Dataset, earlier: "Seen | None" = None) -> "Seen":
        """Returns what a model has seen once it has trained on the data, after any earlier run."""
        if any(examples.is_unread for examples in data.source.parts.values()):
            return cls(fingerprint(data.part_hashes))
        source, inherited, keys = data.source, earlier.keys if earlier else {}, {}
        for name, split in data.splits.items():
            if earlier and inherited and name != "train":
                split = split.select(~earlier.trained_on(source, split))
            keys[name] = _keys(source, split)
            if (groups := _groups(source, split)) is not None:
                keys[f"{name} groups"] = np.unique(groups)
        if source.schema.language:
            keys[_PASSAGES] = np.unique(_remembered_passages(data.train))
        if earlier and not inherited and not earlier.is_of(data):
            keys[_GAP] = np.ones(1, np.uint64)
        for name in inherited.keys() & {"train", "train groups", _PASSAGES, _GAP}:
            old, own = inherited[name], np.sort(keys.get(name, inherited[name]))
            keys[name] = np.concatenate([own, old[_occurrences(old) >= counts_among(old, own)]])
        return cls(fingerprint(data.part_hashes), {k: np.sort(x) for k, x in keys.items()})

    def is_of(self, data: Dataset) -> bool:
        """Returns whether these are the very data and splits that the run trained on."""
        return fingerprint(data.part_hashes) == self.data

    def is_mostly_in(self, data: Dataset) -> bool:
        """Returns whether the data still holds most of the inputs that the model trained on."""
        if not self.keys:
            return False
        present = np.sort(np.concatenate([_keys(data.source, x) for x in data.splits.values()]))
        return _have_inputs(self.keys["train"], present).mean() > 0.5

    def may_hide(self, source: Source, split: Split) -> bool:
        """Returns whether the model may have trained on some of these examples without a record."""
        if _GAP not in self.keys:
            return not self.keys
        keys = _keys(source, split)
        return not np.any([_have_inputs(keys, self.keys[name]) for name in _SPLITS], axis=0).all()

    def trained_on(self, source: Source, split: Split) -> np.ndarray:
        """Returns a mask [examples] of those that the model has trained on, or on their groups."""
        keys, trained = _keys(source, split), self.keys["train"]
        found = _have_inputs(keys, trained)
        if source.schema.language:
            has_passages = len(split) and _PASSAGES in self.keys
            return found | _have_passages(split, self.keys[_PASSAGES]) if has_passages else found
        if found.any():  # of equal rows, as many are unseen as were held out and are still there
            present = np.sort(_keys(source, Split(split.examples, np.arange(len(split.examples)))))
            held_out = counts_among(keys, self.keys["val"]) + counts_among(keys, self.keys["test"])
            spare = counts_among(keys, present) - counts_among(keys, trained)
            found &= _occurrences(keys) >= np.minimum(held_out, spare)
        if (groups := _groups(source, split)) is not None and "train groups" in self.keys:
            found |= counts_among(groups, self.keys["train groups"]) > 0
        return found

    def has_text(self, tokens: Sequence[int], context: int) -> bool:
        """Returns whether a language model with this context has trained on a prompt and answer."""
        key = _hashes(np.array([tokens[:context]], np.uint64))
        return "train" in self.keys and bool(_have_inputs(key, self.keys["train"])[0])

    def held_out(self, data: Dataset, as_trained: Dataset, *, restores: bool) -> Dataset:
        """Returns the data with no training example in a split that Ropeway has cut.

        Args:
            data: The data, with freshly cut splits.
            as_trained: The same files, read as the model's own training data was.
            restores: Whether examples also go back to the validation or test split that they were
                in. Otherwise those splits only lose examples.
        """
        cut = [name for name in _SPLITS if name == "train" or name not in data.source.parts]
        source, examples = as_trained.source, as_trained.source.train
        places = np.full(len(examples), _UNKNOWN)  # each row's split, by its index in `_SPLITS`
        held_out = Split(examples, np.concatenate([data.splits[x].rows for x in cut[1:]]))
        places[held_out.rows[self.trained_on(source, held_out)]] = _TRAIN
        if not (places == _TRAIN).any():
            return data
        if restores:
            earlier = self._places(source, cut)
            places = np.minimum(places, earlier) if source.schema.language else earlier
        if examples.groups is not None:  # a group stays whole, so its new examples follow the old
            groups = np.unique(examples.groups, return_inverse=True)[1]
            by_group = np.full(groups.max() + 1, _UNKNOWN)
            np.minimum.at(by_group, groups, places)
            places = by_group[groups]
        fresh = np.full_like(places, _UNKNOWN)
        for name in cut:
            fresh[data.splits[name].rows] = _SPLITS.index(name)
        places = np.where(places == _UNKNOWN, fresh, places)
        if (fresh == _UNKNOWN).any():  # `dataset.limit` has left rows out, and the size must stay
            pool = np.flatnonzero(np.isin(places, (_TRAIN, _UNKNOWN)))
            pool = np.random.RandomState(0).permutation(pool)
            pool = pool[np.argsort(fresh[pool] != _TRAIN, kind="stable")]
            places[pool] = np.where(np.arange(len(pool)) < len(data.train), _TRAIN, _UNKNOWN)
        splits = data.splits | {
            name: replace(data.splits[name], rows=np.flatnonzero(places == _SPLITS.index(name)))
            for name in cut
        }
        return data.with_splits(splits)

    def _places(self, source: Source, names: list[str]) -> np.ndarray:
        """Returns which of these splits each of a source's training rows was in, if any."""
        split = Split(source.train, np.arange(len(source.train)))
        keys, groups = _keys(source, split), _groups(source, split)
        places, turns = np.full(len(keys), _UNKNOWN), _occurrences(keys)
        for name in reversed(names):
            places[_have_inputs(keys, self.keys[name])] = _SPLITS.index(name)
        for name in names:  # equal rows are dealt out in the numbers that each split had
            had = counts_among(keys, self.keys[name])
            places[(turns >= 0) & (turns < had)] = _SPLITS.index(name)
            turns -= had
        for name in reversed(names):
            if groups is not None and (known := self.keys.get(f"{name} groups")) is not None:
                places[counts_among(groups, known) > 0] = _SPLITS.index(name)
        return places


def fingerprint(part_hashes: Mapping[str, str]) -> str:
    """Returns one hash for a dataset with its splits, from `Dataset.part_hashes`."""
    return digest(dict(part_hashes))


def _keys(source: Source, split: Split) -> np.ndarray:
    """Returns each example's key [examples]."""
    if not len(split):
        return np.zeros(0, np.uint64)
    if source.schema.language:  # padding adds nothing, so the context makes no difference
        return np.concatenate([_hashes(tokens) for tokens, _ in _windows(split)]) & ~_OF_THE_LABEL
    keys, labels = _input_hashes(source, split) & ~_OF_THE_LABEL, split.examples.labels
    if labels is None or len(labels.shape) > 2:
        return keys
    return keys | _row_hashes(labels, split.rows) >> 48


def _input_hashes(source: Source, split: Split) -> np.ndarray:
    examples, schema = split.examples.raw or split.examples, (source.raw or source).schema

    def hashes(values: Indexable) -> np.ndarray:
        if values.dtype != np.uint8:
            return _row_hashes(values, split.rows)
        is_cached = values is examples.inputs and not examples.is_unread
        digests = examples.digests[split.rows] if is_cached else row_digests(values, split.rows)
        return digests.view(np.uint64)[::4]

    by_field = [hashes(field.comparable(x)) for field, x in schema.paired(examples.inputs)]
    return _hashes(np.stack(by_field, axis=1))


def _row_hashes(values: Indexable, rows: np.ndarray) -> np.ndarray:
    """Hashes rows as a model reads them: in float32, and with one zero and one NaN."""
    hashes = []
    for block in blocks(values, rows):
        x = values[block].astype(np.float32).reshape(len(block), -1) + np.float32(0)
        bits = np.where(np.isnan(x), np.float32(np.nan), x).view(np.uint32)
        bits ^= bits >> 16  # since a round number's low bits are all 0
        hashes.append(_hashes(bits.astype(np.uint64)))
    return np.concatenate(hashes)


def _groups(source: Source, split: Split) -> np.ndarray | None:
    """Returns the hash [examples] of each example's group. A text's documents have no names."""
    if split.examples.groups is None or source.schema.language:
        return None
    names, index = np.unique(split.examples.groups[split.rows], return_inverse=True)
    return np.array([int(digest(str(name))[:16], 16) for name in names], np.uint64)[index]


def _have_inputs(keys: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Returns a mask of the keys that are in a sorted array, with any label."""
    return counts_among(keys & ~_OF_THE_LABEL, known & ~_OF_THE_LABEL) > 0


def _occurrences(keys: np.ndarray) -> np.ndarray:
    """Returns for each key how many equal ones stand before it."""
    order, numbers = np.argsort(keys, kind="stable"), np.zeros(len(keys), np.int64)
    numbers[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return numbers


def _windows(split: Split) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields blocks of a text's windows: the tokens, and a mask of those that the loss counts."""
    inputs, labels = split.examples.inputs, split.examples.labels
    for rows in blocks(inputs, split.rows):
        # A pair is known by its chosen answer.
        tokens, targets = (np.atleast_3d(x[rows])[..., 0] for x in (inputs, labels))
        yield tokens.astype(np.uint64), targets != IGNORED


def _hashes(tokens: np.ndarray) -> np.ndarray:
    """Hashes tokens [..., length] along their last axis, as a sum with random odd factors."""
    factors = np.random.RandomState(0).randint(2**63, size=tokens.shape[-1], dtype=np.uint64)
    return tokens @ (2 * factors + 1)


def _passages(split: Split, length: int, stride: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields blocks of hashes [windows, passages], with a mask of the passages that are learnt.

    That mask leaves out padding, and prompts, which many examples may share.
    """
    for block in _windows(split):
        tokens, counts = (sliding_window_view(x, length, axis=1)[:, ::stride] for x in block)
        yield _hashes(tokens), np.asarray(counts.all(axis=-1))


def _remembered_passages(split: Split) -> np.ndarray:
    context, (short, long) = split.examples.inputs.shape[1], _PASSAGE_LENGTHS
    length = long if context >= 2 * long else short
    found = _passages(split, length, stride=length) if context >= length else ()
    return np.concatenate([np.zeros(0, np.uint64), *(x[is_learnt] for x, is_learnt in found)])


def _have_passages(split: Split, known: np.ndarray) -> np.ndarray:
    """Returns a mask [windows] of those that hold a known passage, at any position."""
    found = np.zeros(len(split), bool)
    for length in (x for x in _PASSAGE_LENGTHS if x <= split.examples.inputs.shape[1]):
        passages = _passages(split, length, stride=1)
        are_known = ((counts_among(x, known) > 0) & is_learnt for x, is_learnt in passages)
        found |= np.concatenate([x.any(axis=1) for x in are_known])
    return found
