"""A user's dataset with `__len__` and `__getitem__`, as arrays whose rows are read on demand."""

import threading
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from PIL import Image

from ropeway.errors import UserError, shape_text
from ropeway.pipelines.data import seeding
from ropeway.pipelines.data.fields.values import Indexable, blocks, channels_last
from ropeway.pipelines.data.source import Examples, row_digests
from ropeway.pipelines.reports import terminal

_INPUTS, _LABELS = "input", "label"  # the keys of an item's arrays, beside a dict's own names
_LABEL_KEYS = ("label", "labels")
_TRIED_ITEMS = 16  # for each thread. They give the types, and must be the same when read again
_MOST_CHANNELS = 4  # of an image whose channels are last
_ANNOUNCED_ITEMS = 10_000  # from this many on, the user is told why there is a wait
Key = tuple[str, str | None]  # `_INPUTS` or `_LABELS`, and the name in a dict


class ItemDataset(Protocol):
    """A dataset that gives one example at a time, as PyTorch's do."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> object: ...


def has_items(given: object) -> bool:
    """Returns whether an object gives one example at a time, and is no array, list or frame."""
    is_collection = isinstance(given, Mapping | list | tuple | range | str)
    is_array = hasattr(given, "__array__") or hasattr(given, "dtype")
    is_sequence = hasattr(given, "__len__") and hasattr(given, "__getitem__")
    return is_sequence and not (is_collection or is_array)


class _Batch(threading.local):
    """The arrays that a thread has read, and has not yet asked for."""

    def __init__(self) -> None:
        self.asked: object = None  # the rows, and the draw of any random transforms
        self.arrays: dict[Key, np.ndarray] = {}


class Items:
    """A dataset's items as named arrays. Only its own threads ever call the dataset."""

    def __init__(self, dataset: ItemDataset, threads: int, where: str, *, has_labels: bool) -> None:
        self._dataset, self._where, self._has_labels = dataset, where, has_labels
        self._pool, self._threads = ThreadPoolExecutor(threads), threads
        self._batch = _Batch()
        if not (count := len(dataset)):
            raise UserError(f"{where} is empty.")
        self.count, rows = count, np.linspace(0, count - 1, _TRIED_ITEMS * threads, dtype=int)
        self._is_random = self._are_tensors = False
        self._labels: np.ndarray | None = None  # if they are read once, and kept
        tried = self._pool.submit(self._tried, rows).result()
        self._threads = 1 if self._is_random else threads
        self.like = {
            key: (x.shape, np.result_type(*(item.get(key, x).dtype for item in tried)))
            for key, x in tried[0].items()
        }
        self._require_repeatable(rows, tried)

    def into(self, examples: Examples, keeps_labels: bool) -> Examples:
        """Returns the examples with these items' arrays. Without a fingerprint, it hashes them."""
        arrays: dict[Key, Indexable] = {key: _Array(self, key) for key in self.like}
        if not examples.is_unread:
            arrays |= self._scanned(arrays, keeps_labels)
        inputs = {name: x for (role, name), x in arrays.items() if role == _INPUTS}
        labels = arrays.get((_LABELS, None), examples.labels)
        self._labels = labels if (_LABELS, None) in arrays and type(labels) is np.ndarray else None
        return replace(
            examples,
            inputs=inputs.get(None, inputs),
            labels=labels,
            is_random=self._is_random,
            are_tensors=self._are_tensors,
        )

    def take(self, key: Key, rows: np.ndarray) -> np.ndarray:
        """Returns one array's rows. A batch asks for each array in turn, and is read only once."""
        batch, asked = self._batch, (rows.tobytes(), seeding.draw.get())
        if batch.asked != asked or key not in batch.arrays:
            batch.arrays.clear()
            batch.asked = asked
            batch.arrays |= self._read(rows, [key] if key[0] == _LABELS else self.like)
            if self._is_random and self._labels is not None:
                self._require_same_labels(rows, batch.arrays[_LABELS, None])
        return batch.arrays.pop(key)

    def _require_repeatable(self, rows: np.ndarray, tried: list[dict[Key, np.ndarray]]) -> None:
        for key, values in self._read(rows, self.like).items():
            pairs = zip(values, (item[key] for item in tried), strict=True)
            if not all(np.array_equal(*pair, values.dtype.kind == "f") for pair in pairs):
                alone = "Set dataset.reading_threads=1 if it is not thread-safe. "
                raise UserError(
                    f"{self._where} gives another example when it is asked for the same one again. "
                    f"{alone if self._threads > 1 else ''}Let it draw from the global generator of "
                    "torch, NumPy or Python, which follows the seed, or move the transform to "
                    "augment.own."
                )

    def _require_same_labels(self, rows: np.ndarray, found: np.ndarray) -> None:
        assert self._labels is not None
        if not np.array_equal(found, self._labels[rows]):
            raise UserError(
                f"{self._where} has a random transform that changes the labels, which are read "
                "only once. Give it a dataset.fingerprint, with which they are read each time."
            )

    def _tried(self, rows: np.ndarray) -> list[dict[Key, np.ndarray]]:
        """Returns some items, and finds out whether reading them draws random numbers."""
        items = []
        with seeding.seeded(0):
            for row in rows:
                seeding.reseed(_seed_of(row, ()))
                before = seeding.states()
                items.append(self._item(row))
                self._is_random |= seeding.states() != before
        return items

    def _scanned(self, arrays: dict[Key, Indexable], keeps_labels: bool) -> dict[Key, Indexable]:
        """Reads every item once, for the inputs' hashes and for any small labels."""
        if self.count >= _ANNOUNCED_ITEMS:
            terminal.say(
                f"Reading all {self.count:,} examples, to hash them. A fingerprint spares that."
            )
        pieces: dict[Key, list[np.ndarray]] = {
            key: []
            for key, x in arrays.items()
            if key[0] == _INPUTS or (keeps_labels and len(x.shape) < 3)
        }
        for rows in min(map(blocks, arrays.values()), key=lambda found: len(found[0])):
            for key, values in self._read(rows, pieces).items():
                pieces[key].append(row_digests(values) if key[0] == _INPUTS else values)
        joined = {key: np.concatenate(x) for key, x in pieces.items()}
        return {k: _Array(self, k, x) if k[0] == _INPUTS else x for k, x in joined.items()}

    def _read(self, rows: np.ndarray, keys: Collection[Key]) -> dict[Key, np.ndarray]:
        arrays = {k: np.empty((len(rows), *self.like[k][0]), self.like[k][1]) for k in keys}
        draw = seeding.draw.get()

        def fill(places: np.ndarray) -> None:
            with seeding.seeded(0) if self._is_random else nullcontext():
                for place in places:
                    if self._is_random:
                        seeding.reseed(_seed_of(rows[place], draw))
                    item = self._item(rows[place])
                    for key, values in arrays.items():
                        values[place] = self._checked(item, key, rows[place])

        list(self._pool.map(fill, np.array_split(np.arange(len(rows)), self._threads)))
        return arrays

    def _input_and_label(self, row: int) -> tuple[object, object]:
        """Returns an item's input, which may be a dict, and its label or None."""
        try:
            item = self._dataset[int(row)]
        except Exception as error:
            error.add_note(f"That was in item {row}.")
            raise
        if not self._has_labels:
            return item, None
        if isinstance(item, list) and len(item) == 2 and np.isscalar(item[1]) and np.ndim(item[0]):
            item = tuple(item)
        if isinstance(item, tuple):
            if len(item) != 2:
                raise UserError(
                    f"{self._where} has items of {len(item)} parts. Give (input, label), with "
                    "several inputs as a dict."
                )
            return item[0], item[1]
        if isinstance(item, Mapping):
            label = next((item[key] for key in _LABEL_KEYS if key in item), None)
            inputs = {name: x for name, x in item.items() if name not in _LABEL_KEYS}
            return next(iter(inputs.values())) if len(inputs) == 1 else inputs, label
        return item, None

    def _item(self, row: int) -> dict[Key, np.ndarray]:
        inputs, label = self._input_and_label(row)
        named = inputs if isinstance(inputs, Mapping) else {None: inputs}
        given: dict[Key, object] = {(_INPUTS, name): _as_seen(x) for name, x in named.items()}
        self._are_tensors |= any(hasattr(x, "requires_grad") for x in named.values())
        given |= {} if label is None else {(_LABELS, None): label}
        try:
            item = {
                k: np.asarray(x, object if isinstance(x, str) else None).copy()
                for k, x in given.items()
            }
        except ValueError as error:
            raise UserError(
                f"{self._where} has, in item {row}, something that is no array: {error}. Give "
                "(input, label)."
            ) from None
        return _with_channels_last(item, given) if self._has_labels else item

    def _checked(self, item: dict[Key, np.ndarray], key: Key, row: int) -> object:
        (shape, dtype), values = self.like[key], item.get(key)
        what = f"{self._where} has, in item {row}, "
        if values is None or values.shape != shape:
            found = "none" if values is None else shape_text(values.shape) or "one value"
            raise UserError(
                f"{what}{found} as its {key[1] or key[0]}, and {shape_text(shape) or 'one value'} "
                "in item 0. Resize or pad them to one shape."
            )
        fits = np.can_cast(values.dtype, dtype) or dtype.kind == values.dtype.kind == "f"
        if not (fits or (values.dtype.kind in "buif" and (values.astype(dtype) == values).all())):
            raise UserError(
                f"{what}{values.dtype} as its {key[1] or key[0]}, and {dtype} in others. "
                "Give them one type."
            )
        return values[()]


@dataclass(frozen=True, eq=False)
class _Array:
    """One of the items' arrays, [examples, ...]."""

    items: Items
    key: Key
    known_digests: np.ndarray | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.items.count, *self.items.like[self.key][0]

    @property
    def dtype(self) -> np.dtype:
        return self.items.like[self.key][1]

    def __getitem__(self, rows: np.ndarray, /) -> np.ndarray:
        return self.items.take(self.key, rows)


def _as_seen(given: object) -> object:
    """Converts a picture whose stored values are not its colours, such as one with a palette."""
    if isinstance(given, Image.Image) and given.mode in ("P", "PA", "CMYK", "YCbCr"):
        return given.convert("RGB")
    return given


def _with_channels_last(
    item: dict[Key, np.ndarray], given: Mapping[Key, object]
) -> dict[Key, np.ndarray]:
    """Moves the channels of an item's images, if they come first as in PyTorch."""
    are_first = False
    for key in (x for x in item if x[0] == _INPUTS and item[x].ndim == 3):
        is_deep = hasattr(given[key], "requires_grad") and item[key].shape[2] > _MOST_CHANNELS
        item[key], before = channels_last(item[key][None])[0], item[key].shape
        are_first |= is_deep or item[key].shape != before
    if are_first and np.ndim(item.get((_LABELS, None), 0)) == 3:  # so is a label's image
        image = np.moveaxis(item[_LABELS, None], 0, -1)
        is_a_mask = image.shape[2] == 1 and image.dtype.kind in "biu"
        item[_LABELS, None] = image[..., 0] if is_a_mask else image
    return item


def _seed_of(row: int, draw: tuple[int, ...]) -> int:
    return int(np.random.SeedSequence([row, len(draw), *draw]).generate_state(1)[0])
