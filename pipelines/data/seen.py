"""Which examples a model has met, so that it is never scored on those that it trained on.

An example is known by a 64-bit hash of its inputs. The hash does not depend on the example's place
in the file, on the other examples or on its label, any of which may change later.
"""

import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ropeway.pipelines.data.source import Examples, Source, blocks
from ropeway.pipelines.data.splits import Dataset, Split
from ropeway.pipelines.data.text.windows import IGNORED
from ropeway.pipelines.identity import digest

_SPLITS = ("train", "val", "test")  # an example that stood in several counts for the first
_TRAIN, _UNKNOWN = 0, len(_SPLITS)
# Any edit shifts a text's windows, so a model also remembers the passages that they consist of. A
# window of twice a passage's length holds a whole one, however it is shifted.
_PASSAGES, _PASSAGE_LENGTHS = "passages", (16, 32)


@dataclass(frozen=True, eq=False)
class Seen:
    """The examples of a training run, and the training examples of the runs that it started from.

    Attributes:
        data: The `fingerprint` of the run's data and splits.
        keys: The sorted hashes of each split's examples. It is empty if the run kept none.
    """

    data: str
    keys: Mapping[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def of(cls, data: Dataset, earlier: "Seen | None" = None) -> "Seen":
        """Returns what a model has seen once it has trained on the data, after any earlier run."""
        keys = {name: _keys(data.source, split) for name, split in data.splits.items()}
        if data.source.tokenizer:
            keys[_PASSAGES] = _remembered_passages(data.train)
        inherited = earlier.keys if earlier else {}
        for name in inherited.keys() & {"train", _PASSAGES}:
            keys[name] = np.concatenate([keys.get(name, inherited[name]), inherited[name]])
        return cls(fingerprint(data.part_hashes), {k: np.unique(x) for k, x in keys.items()})

    def is_of(self, data: Dataset) -> bool:
        """Returns whether these are the very data and splits that the run trained on."""
        return fingerprint(data.part_hashes) == self.data

    def trained_on(self, source: Source, split: Split) -> np.ndarray:
        """Returns a mask [examples] of those that the model has trained on."""
        found = _are_among(_keys(source, split), self.keys["train"])
        if source.tokenizer and len(split) and _PASSAGES in self.keys:
            found |= _have_passages(split, self.keys[_PASSAGES])
        return found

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
        for name in cut[1:]:
            held_out = Split(examples, data.splits[name].rows)
            places[held_out.rows[self.trained_on(source, held_out)]] = _TRAIN
        if not (places == _TRAIN).any():
            return data
        if restores:
            keys = _keys(source, Split(examples, np.arange(len(examples))))
            for name in reversed(cut):
                is_its = _are_among(keys, self.keys[name]) & (places != _TRAIN)
                places[is_its] = _SPLITS.index(name)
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
        return Dataset(data.source, **splits, folded=data.folded)


def fingerprint(part_hashes: Mapping[str, str]) -> str:
    """Returns one hash for a dataset with its splits, from `Dataset.part_hashes`."""
    return digest(dict(part_hashes))


def _keys(source: Source, split: Split) -> np.ndarray:
    """Returns the hash [examples] of each example's inputs."""
    if not len(split):
        return np.zeros(0, np.uint64)
    if source.tokenizer:  # padding adds nothing to this hash, so the context makes no difference
        return np.concatenate([_hashes(tokens) for tokens, _ in _windows(split)])
    examples, raw = split.examples.raw or split.examples, source.raw or source
    columns = raw.table.columns if raw.table else ()
    if not any(column.categories for column in columns):
        return examples.digests[split.rows].view(np.uint64)[::4]
    # A category's code depends on which others the file holds, so its text is hashed instead.
    values = examples.inputs[split.rows].astype(np.float64)
    for index, column in enumerate(columns):
        if column.categories:
            texts = [zlib.crc32(x.encode(errors="replace")) for x in column.categories]
            values[:, index] = np.r_[np.nan, texts][np.nan_to_num(values[:, index]).astype(int)]
    return Examples(values).digests.view(np.uint64)[::4]


def _are_among(keys: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Returns a mask of the keys that are in a sorted array. `np.isin` would sort that again."""
    if not len(known):
        return np.zeros(keys.shape, bool)
    return known[np.searchsorted(known, keys).clip(max=len(known) - 1)] == keys


def _windows(split: Split) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields blocks of a text's windows: the tokens, and a mask of those that the loss counts."""
    inputs, labels = split.examples.inputs, split.examples.labels
    for rows in blocks(inputs, split.rows):
        yield inputs[rows].astype(np.uint64), labels[rows] != IGNORED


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
        found |= np.concatenate(
            [
                (_are_among(hashes, known) & is_learnt).any(axis=1)
                for hashes, is_learnt in _passages(split, length, stride=1)
            ]
        )
    return found
