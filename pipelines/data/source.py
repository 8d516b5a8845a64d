"""`Source` and `Examples`, which a dataset's reader returns."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from ropeway.pipelines.data.fields.schema import Schema
from ropeway.pipelines.data.fields.values import (
    Indexable,
    View,
    blocks,
    digests_of,
    fields_of,
    map_fields,
    whole,
)
from ropeway.pipelines.system.hashes import digest, sha256
from ropeway.ranges import InputKind

SAMPLED_EXAMPLES = 512  # which stand for a split that is never read whole
_SHOWN_VALUES = 16


@dataclass(frozen=True, eq=False)
class Examples:
    """The inputs and labels of one split, with a row for each example.

    Attributes:
        inputs: An array [examples, ...], or a dict of such arrays. A memory map will do, and so
            will an object with `__len__` and `__getitem__`. Each image is [height, width,
            channels]. Texts are a list of strings.
        labels: An optional array [examples, ...] of class indices, one-hot or multi-hot rows,
            amounts or masks.
        names: A name for each example in reports, such as its file's path.
        split_keys: A text for each example, which alone decides the example's split. Examples with
            equal keys stay together.
        groups: An array [examples]. Examples with equal values stay in one split.
        times: An array [examples] of numbers or dates. The earliest examples are for training, and
            the latest for testing.
        fingerprint: A text that changes whenever the examples do, such as their version. It stands
            for their hash, so they are never read whole.
        weights: An array [examples] that says how much each example counts in the loss and in the
            scores. Only the ratios matter.

    Example:
        >>> len(ropeway.Examples({"ids": np.zeros((6, 20), int), "mask": np.ones((6, 20), bool)}))
        6
    """

    inputs: Any
    labels: Any = None
    names: Sequence[str] | None = None
    split_keys: Sequence[str] | None = None
    groups: np.ndarray | None = None
    times: np.ndarray | None = None
    fingerprint: str | None = None  # it is empty in a dry run, which needs no hash
    _: KW_ONLY
    weights: np.ndarray | None = None
    raw: "Examples | None" = None  # the values that these were encoded from, if they differ
    # Returns an example as the user has it: a table's cells by name, or a mask at its own size.
    original: Callable[[int], Any] | None = None
    lengths: np.ndarray | None = None  # each example's tokens without padding, if it has a text
    # The outputs [examples, features] of frozen layers, by their paths, if they are computed once.
    known: Mapping[str, np.ndarray] = field(default_factory=dict)
    is_random: bool = False  # whether a dataset's own transforms give each step other examples
    are_tensors: bool = False  # whether a dataset gives the inputs as PyTorch's tensors

    def __len__(self) -> int:
        return next(iter(fields_of(self.inputs).values())).shape[0]

    def name(self, row: int) -> str:
        return self.names[row] if self.names else f"row {row + 1}"

    @property
    def is_unread(self) -> bool:
        """Whether only those examples are read that are asked for."""
        return self.fingerprint is not None

    @property
    def has_unread_labels(self) -> bool:
        return self.is_unread and type(self.labels) is not np.ndarray

    def sampled(self, rows: np.ndarray) -> np.ndarray:
        """Returns those of the rows to measure on, which are all unless the examples are unread."""
        if not self.is_unread or len(rows) <= SAMPLED_EXAMPLES:
            return rows
        return rows[np.unique(np.random.RandomState(0).randint(len(rows), size=SAMPLED_EXAMPLES))]

    @cached_property
    def sample(self) -> "Examples":
        """The examples by which to judge the labels: these, or some of them if they are unread."""
        if not self.has_unread_labels:
            return self
        rows = self.sampled(np.arange(len(self)))
        labels = None if self.labels is None else View(self.labels, rows=rows)
        return Examples(
            map_fields(lambda x: View(x, rows=rows), self.inputs),
            whole(labels) if labels is not None and len(labels.shape) < 3 else labels,
            list(map(self.name, rows)),
            fingerprint=self.fingerprint,
        )

    @cached_property
    def classes(self) -> np.ndarray:
        """Each example's class index, where the labels are class indices or one-hot rows."""
        return classes_of(whole(self.labels))

    @property
    def texts(self) -> np.ndarray:
        """The strings [examples, columns] as they were read. Without a text, it has no column."""
        found = (x for x in fields_of((self.raw or self).inputs).values() if x.dtype == object)
        return next(found, np.empty((len(self), 0), object))

    @cached_property
    def digests(self) -> np.ndarray:
        """The SHA-256 of each input, as bytes [examples]. A text's letter case does not count."""
        if self.raw is not None:
            return self.raw.digests
        by_field = list(map(row_digests, fields_of(self.inputs).values()))
        return by_field[0] if len(by_field) == 1 else row_digests(np.stack(by_field, axis=1))


def classes_of(labels: np.ndarray) -> np.ndarray:
    """Returns the class indices [examples] of labels that are indices or one-hot rows."""
    return labels.argmax(axis=1) if labels.ndim == 2 else labels.astype(np.int64)


def row_digests(values: Indexable, rows: np.ndarray | None = None) -> np.ndarray:
    """Returns the SHA-256 of each row's bytes, or what an array has as its `known_digests`."""
    if isinstance(values, View) and not values.function and values.rows is not None:
        return row_digests(values.values, values.rows if rows is None else values.rows[rows])
    if (known := getattr(values, "known_digests", None)) is not None:
        return known if rows is None else known[rows]
    found = (digests_of(values[block]) for block in blocks(values, rows))
    return np.concatenate([np.zeros(0, "S32"), *found])


@dataclass(frozen=True, eq=False)
class Source:
    """A dataset as its reader found it. A dataset's `_target_` returns one.

    Attributes:
        train: The training examples, as `Examples` or as a dataset whose items are pairs of an
            input and a label. Only this is required.
        class_names: The classes, if the labels or the pixels of masks are class indices.
        val: The validation examples. By default, Ropeway cuts them from `train`.
        test: The test examples. By default, Ropeway cuts them from `train`.
        max_value: The stored input value that is scaled to 1, such as 255 for 8-bit images. For a
            dict of inputs, it may be a dict too.
        origin: Where the data came from, for the run's record.
        notes: Sentences about what the reader decided, which the run prints.
        task: The built-in task that `task=auto` should take, such as "regression".
        input_kind: "image", "features" or "tokens", which decides the preprocessing. For a dict of
            inputs, it is a dict too.
        label_names: The names of the labels' columns, if the labels are not classes.
        ignore_label: The value of the pixels in a mask that do not count.
        vocabulary: The number of token ids, if the labels are the tokens that follow the inputs.

    Example:
        >>> points = np.random.default_rng(0).normal(size=(100, 2))
        >>> examples = ropeway.Examples(points, (points[:, 0] > 0).astype(int))
        >>> len(ropeway.Source(train=examples, class_names=("left", "right")).train)
        100
    """

    train: Examples
    class_names: tuple[str, ...] = ()
    val: Examples | None = None
    test: Examples | None = None
    max_value: float | Mapping[str, float] = 1.0
    origin: str = "code"
    _: KW_ONLY
    notes: tuple[str, ...] = ()
    task: str | None = None
    input_kind: InputKind | Mapping[str, InputKind] | None = None
    label_names: tuple[str, ...] = ()
    ignore_label: int | None = None
    vocabulary: int | None = None
    unreadable: dict[str, str] = field(default_factory=dict)  # files left out, and why
    # The fields that a reader proposes. `checks` adds the others from the attributes above.
    schema: Schema = field(default_factory=Schema)
    inferred_order: str = ""  # what the groups or times do, if the user did not ask for them
    # The reader's settings that it filled in from the clock, which a later job must repeat.
    settled: dict[str, str] = field(default_factory=dict)
    raw: "Source | None" = None  # the source as it was read, before its schema was fitted

    @property
    def description(self) -> dict[str, str]:
        """The attributes that a trained model depends on, other than the examples, as text."""
        aside = ("train", "val", "test", "origin", "notes", "raw")
        return {x.name: repr(getattr(self, x.name)) for x in fields(self) if x.name not in aside}

    @property
    def columns(self) -> tuple[str, ...]:
        """The headings of a table's inputs."""
        return self.schema.headings

    @property
    def parts(self) -> dict[str, Examples]:
        """The splits that the reader gave, by name."""
        splits = {"train": self.train, "val": self.val, "test": self.test}
        return {name: split for name, split in splits.items() if split is not None}

    def with_parts(self, splits: Mapping[str, Examples]) -> "Source":
        """Returns the same source with other examples in its splits."""
        return replace(self, train=splits["train"], val=splits.get("val"), test=splits.get("test"))

    @property
    def sample(self) -> "Source":
        """The source with only a sample of any examples whose labels are unread."""
        samples = {name: examples.sample for name, examples in self.parts.items()}
        return self if samples == self.parts else self.with_parts(samples)

    @cached_property
    def has_one_class_each(self) -> bool:
        """Whether every example belongs to one class, given as an index or as a one-hot row."""
        if not self.class_names or (labels := self.train.labels) is None:
            return False
        if len(labels.shape) == 2 and labels.shape[1] == len(self.class_names):
            return are_one_hot(self.train.sample.labels)
        return len(labels.shape) == 1

    def label_text(self, examples: Examples, row: int) -> str:
        """Returns an example's label as text for a report, or its hash if it has many values."""
        if self.has_one_class_each:
            return self.class_names[examples.classes[row]]
        if examples.labels is None:
            return ""
        values = examples.labels[np.array([row])].ravel()
        if len(values) > _SHOWN_VALUES:
            return sha256(values.tobytes())[:8]
        return " ".join(f"{x:g}" for x in values)

    @property
    def nbytes(self) -> int:
        """The memory that its arrays take, leaving out what is mapped from files."""
        splits = (self.raw or self).parts.values()
        arrays = [x for split in splits for x in (*fields_of(split.inputs).values(), split.labels)]
        return sum(x.nbytes for x in arrays if type(x) is np.ndarray)

    @cached_property
    def part_hashes(self) -> dict[str, str]:
        """A hash for each component of the decoded data, so that a message can name what changed.

        The format of the files makes no difference.
        """
        if self.raw:
            return self.raw.part_hashes
        meanings: dict[str, object] = {"class names": self.class_names}
        for each in self.schema.inputs:
            meanings |= each.meaning
        if self.label_names or self.ignore_label is not None:
            meanings["label names"] = self.label_names, self.ignore_label
        hashes = {name: digest(meaning) for name, meaning in meanings.items()}
        for name, split in self.parts.items():
            shapes = map_fields(lambda x: f"{x.shape} {x.dtype.name}", split.inputs)
            layout = f"{shapes} {map_fields(lambda x: f'{x:g}', self.max_value)}".encode()
            content = repr(split.fingerprint).encode() if split.is_unread else split.digests
            spelling = "\0".join(split.texts.flat).encode()
            hashes[f"{name} inputs"] = sha256(layout + bytes(content) + spelling)
            if split.labels is not None and not split.has_unread_labels:
                hashes[f"{name} labels"] = _label_hash(split.labels)
            if split.weights is not None:
                hashes[f"{name} weights"] = _label_hash(split.weights)
        return hashes

    @property
    def sha256(self) -> str:
        return sha256(json.dumps(self.part_hashes).encode())


def are_one_hot(labels: np.ndarray) -> bool:
    """Returns whether each row of labels is a distribution over two or more classes."""
    is_positive = labels.dtype.kind in "buif" and labels.shape[1] > 1 and (labels >= 0).all()
    return bool(is_positive and np.allclose(labels.sum(axis=1), 1, atol=1e-3))


def _label_hash(labels: Indexable) -> str:
    """Hashes labels as float64, so that their type does not matter. Masks are too large for it."""
    running, is_mask = hashlib.sha256(), len(labels.shape) > 2
    for rows in blocks(labels):
        running.update(labels[rows].astype(labels.dtype if is_mask else "<f8").tobytes())
    return running.hexdigest()
