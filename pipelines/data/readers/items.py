"""A user's dataset with `__len__` and `__getitem__`, as arrays whose rows are read on demand."""

import threading
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
from PIL import Image

from ropeway.errors import UserError, shape_text
from ropeway.pipelines.data import seeding
from ropeway.pipelines.data.fields.values import blocks, channels_last
from ropeway.pipelines.data.readers import data_modules
from ropeway.pipelines.data.source import Examples, Source, row_digests
from ropeway.pipelines.reports import terminal

_INPUTS, _LABELS = "input", "label"  # the keys of an item's arrays, beside a dict's own names
_LABEL_KEYS = ("label", "labels")
_TRIED_ITEMS = 16  # for each thread. They give the types, and must be the same when read again
_MOST_CHANNELS = 4  # of an image whose channels are last
_ANNOUNCED_ITEMS = 10_000  # from this many on, the user is told why there is a wait
Key = tuple[str, str | None]  # `_INPUTS` or `_LABELS`, and the name in a dict


def has_items(given: object) -> bool:
    """Returns whether an object gives one example at a time, and is no array, list or frame."""
    is_whole = isinstance(given, Mapping | list | tuple | range | str) or hasattr(
        given, "__array__"
    )
    is_sequence = hasattr(given, "__len__") and hasattr(given, "__getitem__")
    return is_sequence and not (is_whole or hasattr(given, "dtype"))


def as_source(given: Any, origin: str, threads: int, fingerprint: str | None) -> Source:
    """Returns what a dataset's `_target_` gave as a source whose splits are all `Examples`.

    `fingerprint` stands for each dataset of items that has none of its own.
    """
    if is_bare := has_items(given):
        given = Source(given, origin=origin)
    elif is_bare := data_modules.is_data_module(given):
        given = data_modules.source_of(given, origin)
    if not isinstance(given, Source):
        raise UserError(
            f"{origin} returned {type(given).__name__}. It must return a Source, or a dataset with "
            "__len__ and __getitem__."
        )
    given, splits, lazy = _with_statements(given), {}, False
    for name, part in given.parts.items():
        where = f"The {name} data of {given.origin}"
        if not (isinstance(part, Examples) or has_items(part)):
            raise UserError(f"{where} is a {type(part).__name__}. Give ropeway.Examples.")
        examples = part if isinstance(part, Examples) else Examples(part)
        if has_items(examples.inputs):
            stated = examples.fingerprint or getattr(examples.inputs, "fingerprint", None)
            stated = " ".join(str(x) for x in (stated, fingerprint) if x) or fingerprint
            items = _Items(examples.inputs, threads, where, has_labels=examples is not part)
            examples = items.into(replace(examples, fingerprint=stated), not given.vocabulary)
            lazy = True
        splits[name] = examples
    if fingerprint and not lazy:
        raise UserError(
            "dataset.fingerprint applies only to a dataset with __len__ and __getitem__. Unset it."
        )
    source = given.with_parts(splits)
    if is_bare:
        source = replace(source, max_value=_white_of(source.train.inputs))
    note = f"Examples are read on demand, by {threads} thread{'s' * (threads > 1)}"
    notes = (f"{note}; dataset.reading_threads changes that.",) * lazy
    if source.train.is_random:
        note = "The dataset's random transforms follow the seed and the step, on one thread."
        notes = (note + " Each example that is scored gets one fixed draw." * (not source.val),)
    return replace(source, notes=(*source.notes, *notes))


def _with_statements(source: Source) -> Source:
    """Adds the classes and the vocabulary that datasets of items have as attributes."""
    lists = {
        name: tuple(map(str, stated))
        for name, part in source.parts.items()
        for key in ("classes", "class_names")
        if has_items(part) and isinstance(stated := getattr(part, key, None), Collection)
    }
    for name in (x for x in lists if lists[x] != lists.get("train", lists[x])):
        raise UserError(
            f"The {name} data of {source.origin} has other classes than the training data, or has "
            "them in another order. Give both one list, so that their labels mean the same."
        )
    size = getattr(source.train, "vocabulary", None)
    return replace(
        source,
        class_names=source.class_names or lists.get("train", ()),
        vocabulary=source.vocabulary or (int(size) if isinstance(size, Integral) else None),
    )


def _as_seen(given: Any) -> Any:
    """Converts a picture whose stored values are not its colours, such as one with a palette."""
    is_indirect = isinstance(given, Image.Image) and given.mode in ("P", "PA", "CMYK", "YCbCr")
    return given.convert("RGB") if is_indirect else given


def _white_of(inputs: Any) -> Any:
    if isinstance(inputs, dict):
        return {name: _white_of(x) for name, x in inputs.items()}
    return 255 if inputs.dtype == np.uint8 and len(inputs.shape) > 2 else 1


def _seed_of(row: int, draw: tuple[int, ...]) -> int:
    return int(np.random.SeedSequence([row, len(draw), *draw]).generate_state(1)[0])


class _Items:
    """A dataset's items as named arrays. Only its own threads ever call the dataset."""

    def __init__(self, dataset: Any, threads: int, where: str, *, has_labels: bool) -> None:
        self._dataset, self._where, self._has_labels = dataset, where, has_labels
        self._pool, self._threads = ThreadPoolExecutor(threads), threads
        self._last = threading.local()  # what a thread has read and not yet asked for
        if not (count := len(dataset)):
            raise UserError(f"{where} is empty.")
        self.count, rows = count, np.linspace(0, count - 1, _TRIED_ITEMS * threads, dtype=int)
        self._is_random = self._are_tensors = False
        self._labels: np.ndarray | None = None  # if they are read once, and kept
        tried = self._pool.submit(self._tried, rows).result()
        self._threads = threads = 1 if self._is_random else threads
        self.like = {
            key: (x.shape, np.result_type(*(item.get(key, x).dtype for item in tried)))
            for key, x in tried[0].items()
        }
        for key, values in self._read(rows, self.like).items():
            pairs = zip(values, (item[key] for item in tried), strict=True)
            if not all(np.array_equal(*pair, values.dtype.kind == "f") for pair in pairs):
                raise UserError(
                    f"{where} gives another example when it is asked for the same one again. "
                    + "Set dataset.reading_threads=1 if it is not thread-safe. " * (threads > 1)
                    + "Let it draw from the global generator of torch, NumPy or Python, which "
                    "follows the seed, or move the transform to augment.own."
                )

    def into(self, examples: Examples, keeps_labels: bool) -> Examples:
        """Returns the examples with these items' arrays. Without a fingerprint, it hashes them."""
        arrays: dict[Key, Any] = {key: _Array(self, key) for key in self.like}
        if not examples.is_unread:
            arrays |= self._scanned(arrays, keeps_labels)
        inputs = {name: x for (role, name), x in arrays.items() if role == _INPUTS}
        labels = arrays.get((_LABELS, None), examples.labels)
        self._labels = labels if (_LABELS, None) in arrays and type(labels) is np.ndarray else None
        facts = {"is_random": self._is_random, "are_tensors": self._are_tensors}
        return replace(examples, inputs=inputs.get(None, inputs), labels=labels, **facts)  # type: ignore[arg-type]

    def take(self, key: Key, rows: np.ndarray) -> np.ndarray:
        """Returns one array's rows. A batch asks for each array in turn, and is read only once."""
        last: dict[Any, Any] = vars(self._last)
        if last.get("rows") != (asked := (rows.tobytes(), seeding.draw.get())) or key not in last:
            last.clear()
            last |= {"rows": asked}
            last |= self._read(rows, [key] if key[0] == _LABELS else self.like)
            if self._is_random and self._labels is not None:
                self._require_same_labels(rows, last[_LABELS, None])
        return last.pop(key)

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

    def _scanned(self, arrays: dict[Key, Any], keeps_labels: bool) -> dict[Key, Any]:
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

    def _item(self, row: int) -> dict[Key, np.ndarray]:
        try:
            inputs, label = self._dataset[int(row)], None
        except Exception as error:
            error.add_note(f"That was in item {row}.")
            raise
        is_pair = isinstance(inputs, list) and len(inputs) == 2 and np.isscalar(inputs[1])
        if self._has_labels and (isinstance(inputs, tuple) or (is_pair and np.ndim(inputs[0]))):
            if len(inputs) != 2:
                raise UserError(
                    f"{self._where} has items of {len(inputs)} parts. Give (input, label), with "
                    "several inputs as a dict."
                )
            inputs, label = inputs
        elif self._has_labels and isinstance(inputs, Mapping):
            label = next((inputs[key] for key in _LABEL_KEYS if key in inputs), None)
            inputs = {name: x for name, x in inputs.items() if name not in _LABEL_KEYS}
            inputs = next(iter(inputs.values())) if len(inputs) == 1 else inputs
        named = inputs if isinstance(inputs, Mapping) else {None: inputs}
        given: dict[Key, Any] = {(_INPUTS, name): _as_seen(x) for name, x in named.items()}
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
        are_first = False
        for key in (x for x in item if self._has_labels and x[0] == _INPUTS and item[x].ndim == 3):
            is_deep = hasattr(given[key], "requires_grad") and item[key].shape[2] > _MOST_CHANNELS
            item[key], before = channels_last(item[key][None])[0], item[key].shape
            are_first |= is_deep or item[key].shape != before
        if are_first and np.ndim(item.get((_LABELS, None), 0)) == 3:  # so is a label's image
            image = np.moveaxis(item[_LABELS, None], 0, -1)
            is_a_mask = image.shape[2] == 1 and image.dtype.kind in "biu"
            item[_LABELS, None] = image[..., 0] if is_a_mask else image
        return item

    def _checked(self, item: dict[Key, np.ndarray], key: Key, row: int) -> Any:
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

    items: _Items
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
