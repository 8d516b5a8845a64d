"""`Source` and `Examples`, which a dataset's reader returns."""

import hashlib
import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Literal, Protocol

import numpy as np

from ropeway.pipelines.data.tables.encoding import Encoding
from ropeway.pipelines.data.text.tokenizer import Tokenizer
from ropeway.ranges import InputKind

_BLOCK_BYTES = 4 * 2**20
_SHOWN_VALUES = 16
Fit = Literal["pad", "stretch", "crop"]


class Indexable(Protocol):
    """An array, a memory map, or any other object that can be indexed with row numbers."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def __getitem__(self, rows: np.ndarray, /) -> np.ndarray: ...


def fields_of(inputs: Any) -> dict[str, Any]:
    """Returns inputs as a dict, sorted by name. A single array becomes the field `inputs`."""
    return dict(sorted(inputs.items())) if isinstance(inputs, Mapping) else {"inputs": inputs}


def map_fields(function: Callable[[Any], Any], inputs: Any) -> Any:
    """Applies a function to a single array, or to each field of a dict."""
    if isinstance(inputs, Mapping):
        return {name: function(x) for name, x in fields_of(inputs).items()}
    return function(inputs)


@dataclass(frozen=True, eq=False)
class Examples:
    """The inputs and labels of one split, with a row for each example.

    Attributes:
        inputs: An array [examples, ...], or a dict of such arrays. A memory map will do. Each image
            is [height, width, channels].
        labels: An optional array [examples, ...] of class indices, one-hot or multi-hot rows,
            amounts or masks.
        names: A name for each example in reports, such as its file's path.
        split_keys: A text for each example, which alone decides the example's split. Examples with
            equal keys stay together.
        groups: An array [examples]. Examples with equal values stay in one split.
        times: An array [examples] of numbers or dates. The earliest examples are for training, and
            the latest for testing.

    Example:
        >>> len(ropeway.Examples({"ids": np.zeros((6, 20), int), "mask": np.ones((6, 20), bool)}))
        6
    """

    inputs: Any
    labels: Any = None
    names: Sequence[str] | None = None
    split_keys: Sequence[str] | None = None
    known_digests: np.ndarray | None = None  # from a cache, to save reading every input
    groups: np.ndarray | None = None
    times: np.ndarray | None = None
    raw: "Examples | None" = None  # the rows of a table that these were encoded from
    # Returns an example as the user has it: a table's cells by name, or a mask at its own size.
    original: Callable[[int], Any] | None = None

    def __len__(self) -> int:
        return next(iter(fields_of(self.inputs).values())).shape[0]

    def name(self, row: int) -> str:
        return self.names[row] if self.names else f"row {row + 1}"

    @cached_property
    def classes(self) -> np.ndarray:
        """Each example's class index, where the labels are class indices or one-hot rows."""
        return self.labels.argmax(axis=1) if self.labels.ndim == 2 else self.labels.astype(np.int64)

    @cached_property
    def digests(self) -> np.ndarray:
        """The SHA-256 of each input, as bytes [examples]."""
        if self.raw is not None:
            return self.raw.digests
        if self.known_digests is not None:
            return self.known_digests
        by_field = [_row_digests(x) for x in fields_of(self.inputs).values()]
        return by_field[0] if len(by_field) == 1 else _row_digests(np.stack(by_field, axis=1))


def _row_digests(values: Indexable) -> np.ndarray:
    digests, finish = [], type(hashlib.sha256()).digest  # `map` is quicker than a loop
    for rows in blocks(values):
        content = np.ascontiguousarray(values[rows]).reshape(len(rows), -1)
        examples = content.view(f"V{content[0].nbytes}").ravel().tolist()  # as bytes
        digests.append(b"".join(map(finish, map(hashlib.sha256, examples))))
    return np.frombuffer(b"".join(digests), "S32")


def digest_of(example: np.ndarray) -> bytes:
    """Returns the SHA-256 of an array's bytes."""
    return hashlib.sha256(example.tobytes()).digest()


def blocks(inputs: Indexable, rows: np.ndarray | None = None) -> list[np.ndarray]:
    """Cuts `rows`, by default all rows, into blocks whose values take a few megabytes."""
    rows = np.arange(inputs.shape[0]) if rows is None else rows
    step = max(1, _BLOCK_BYTES // max(1, math.prod(inputs.shape[1:]) * inputs.dtype.itemsize))
    return [rows[start : start + step] for start in range(0, len(rows), step)]


@dataclass(frozen=True, eq=False)
class Source:
    """A dataset as its reader found it. A dataset's `_target_` returns one.

    Attributes:
        train: The training examples. Only this is required.
        class_names: The classes, if the labels or the pixels of masks are class indices.
        val: The validation examples. By default, Ropeway cuts them from `train`.
        test: The test examples. By default, Ropeway cuts them from `train`.
        max_value: The stored input value that is scaled to 1, such as 255 for 8-bit images.
        origin: Where the data came from, for the run's record.
        notes: Sentences about what the reader decided, which the run prints.
        task: The built-in task that `task=auto` should take, such as "regression".
        input_kind: "image", "features" or "tokens", which decides the preprocessing. For a dict of
            inputs, it is a dict too.
        label_names: The names of the labels' columns, if the labels are not classes.
        ignore_label: The value of the pixels in a mask that do not count.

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
    max_value: float = 1.0
    origin: str = "code"
    fit: Fit = "pad"  # how an image file of another shape is to be read
    columns: tuple[str, ...] = ()  # the names of a table's inputs
    notes: tuple[str, ...] = ()
    unreadable: dict[str, str] = field(default_factory=dict)  # files left out, and why
    task: str | None = None
    input_kind: InputKind | Mapping[str, InputKind] | None = None
    label_names: tuple[str, ...] = ()
    ignore_label: int | None = None
    palette: tuple[tuple[int, int, int], ...] = ()  # each class's colour, in masks with a palette
    table: Encoding | None = None  # how a table's columns become inputs
    left_out: dict[str, str] = field(default_factory=dict)  # a table's other columns, and why
    raw: "Source | None" = None  # the table as it was read, before its encoding was fitted
    levels: tuple[float, float] | None = None  # the values of black and white in float images
    tokenizer: Tokenizer | None = None  # if the inputs and the labels are token ids
    has_text_labels: bool = False  # if so, a class such as "3" is not predicted as a number
    inferred_order: str = ""  # what the groups or times do, if the user did not ask for them

    @property
    def description(self) -> dict[str, Any]:
        """The fields that a trained model depends on, other than the examples, as text."""
        aside = ("train", "val", "test", "origin", "notes", "raw")
        values = {x.name: getattr(self, x.name) for x in fields(self) if x.name not in aside}
        return {name: repr(value) for name, value in values.items()}

    @property
    def parts(self) -> dict[str, Examples]:
        """The splits that the reader gave, by name."""
        splits = {"train": self.train, "val": self.val, "test": self.test}
        return {name: split for name, split in splits.items() if split is not None}

    def with_parts(self, splits: Mapping[str, Examples]) -> "Source":
        """Returns the same source with other examples in its splits."""
        return replace(self, train=splits["train"], val=splits.get("val"), test=splits.get("test"))

    @cached_property
    def has_one_class_each(self) -> bool:
        """Whether every example belongs to one class, given as an index or as a one-hot row."""
        if not self.class_names or (labels := self.train.labels) is None:
            return False
        if len(labels.shape) == 2:
            return labels.shape[1] == len(self.class_names) and are_one_hot(labels)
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
        hashes = {"class names": sha256(json.dumps(self.class_names).encode())}
        columns = self.table.columns if self.table else ()
        if any(column.kind != "number" for column in columns):
            hashes["columns"] = sha256(
                json.dumps([(x.kind, x.categories) for x in columns]).encode()
            )
        if self.label_names or self.ignore_label is not None:
            meaning = json.dumps([self.label_names, self.ignore_label])
            hashes["label names"] = sha256(meaning.encode())
        if self.tokenizer:
            hashes["tokens"] = sha256(
                json.dumps(self.tokenizer.vocabulary, sort_keys=True).encode()
            )
        for name, split in self.parts.items():
            shapes = map_fields(lambda x: f"{x.shape} {x.dtype.name}", split.inputs)
            layout = f"{shapes} {self.max_value:g}"
            hashes[f"{name} inputs"] = sha256(layout.encode() + split.digests.tobytes())
            if split.labels is not None:
                hashes[f"{name} labels"] = _label_hash(split.labels)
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
    digest, is_mask = hashlib.sha256(), len(labels.shape) > 2
    for rows in blocks(labels):
        digest.update(labels[rows].astype(labels.dtype if is_mask else "<f8").tobytes())
    return digest.hexdigest()


def sha256(content: bytes) -> str:
    """Returns the SHA-256 of some bytes, in hexadecimal."""
    return hashlib.sha256(content).hexdigest()
