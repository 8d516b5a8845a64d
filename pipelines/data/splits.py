"""A source's examples as training, validation and test splits."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from ropeway.errors import UserError
from ropeway.pipelines.data.fields.values import device_type, fields_of, map_fields
from ropeway.pipelines.data.source import Examples, Source, classes_of
from ropeway.pipelines.system.hashes import sha256

# "inputs", which are an array or a dict of them, and any "labels", "weights" and "known".
Batch = dict[str, Any]


@dataclass(frozen=True)
class HostRows:
    """The rows of each batch that go to this host's replicas."""

    own: range = range(1)
    replicas: int = 1
    microbatches: int = 1  # a batch is cut into microbatches, and each of those among the replicas

    @property
    def is_whole(self) -> bool:
        return len(self.own) == self.replicas

    def of(self, batch_size: int) -> np.ndarray:
        """Returns the positions of this host's rows in a batch of this size."""
        places = np.arange(batch_size).reshape(self.microbatches, self.replicas, -1)
        return places[:, self.own].ravel()


def spread(batch: Batch, columns: np.ndarray, shape: tuple[int, ...]) -> Batch:
    """Returns a batch with leading axes of `shape`: these rows at `columns`, and zeros elsewhere.

    `columns` indexes the last axis of `shape`.
    """

    def among_zeros(values: np.ndarray) -> np.ndarray:
        whole = np.zeros(shape + values.shape[len(shape) :], values.dtype)
        whole[(slice(None),) * (len(shape) - 1) + (columns,)] = values
        return whole

    return jax.tree.map(among_zeros, batch)


def for_devices(values: np.ndarray) -> np.ndarray:
    """Returns the same values as float32, int32, uint8 or bool, which every device holds."""
    narrow = values.astype(device_type(values.dtype), copy=False)
    if narrow is not values and narrow.dtype.kind == "i" and len(lost := values[narrow != values]):
        raise UserError(
            f"The data holds the integer {lost[0]}, and devices compute with 32 bits. "
            "Number the values from 0, or store them as floats."
        )
    return narrow


@dataclass(frozen=True, eq=False)
class Split:
    """Some rows of a source's examples. No data is copied until `take` asks for it.

    Attributes:
        examples: The examples that the rows are from.
        rows: The numbers of the rows.

    Example:
        >>> batch = data.train.take(np.arange(4))
        >>> batch["inputs"].shape, batch["labels"].shape
        ((4, 8, 8, 1), (4,))
    """

    examples: Examples
    rows: np.ndarray
    as_floats: bool = True  # whether a single array of inputs is going to be standardised

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def classes(self) -> np.ndarray:
        return classes_of(self.labels)

    @property
    def labels(self) -> np.ndarray:
        """The labels of all rows, in their stored type."""
        return self.examples.labels[self.rows]

    @property
    def weights(self) -> np.ndarray:
        """How much each row counts. Without row weights, they are all 1."""
        given = self.examples.weights
        return np.ones(len(self), np.int64) if given is None else given[self.rows]

    @cached_property
    def lengths(self) -> np.ndarray:
        """Each example's number of tokens without padding, if the examples are texts."""
        assert self.examples.lengths is not None
        return self.examples.lengths[self.rows]

    @property
    def texts(self) -> np.ndarray:
        return self.examples.texts[self.rows]

    @property
    def digests(self) -> np.ndarray:
        return self.examples.digests[self.rows]

    @cached_property
    def sample(self) -> "Split":
        """The rows to measure on, which are all unless the examples have a fingerprint."""
        return replace(self, rows=self.examples.sampled(self.rows))

    def at_most(self, count: int) -> "Split":
        """Returns a random choice of its rows, in their order. It is the same every time."""
        if len(self) <= count:
            return self
        return self.select(np.sort(np.random.RandomState(0).permutation(len(self))[:count]))

    def some_inputs(self, name: str, most_values: int) -> np.ndarray:
        """Returns one of the inputs' arrays, for as many rows as hold so many values."""
        values = fields_of(self.examples.inputs)[name]
        rows = self.at_most(max(1, most_values // math.prod(values.shape[1:]))).rows
        return for_devices(values[rows])

    def select(self, positions: np.ndarray | slice) -> "Split":
        """Returns a smaller split, of the rows at these positions."""
        return Split(self.examples, self.rows[positions], self.as_floats)

    def take(self, positions: np.ndarray, share: HostRows | None = None) -> Batch:
        """Returns a batch of the examples at `positions`, an integer array of any shape.

        Their types are those that every device supports. In a job on several hosts, `share` names
        this host's rows along the last axis. Only those are read, and the others are zeros.
        """
        if share and not share.is_whole:
            columns = share.of(positions.shape[-1])
            return spread(self.take(positions[..., columns]), columns, positions.shape)
        rows = self.rows[positions].ravel()
        inputs = map_fields(lambda x: x[rows], self.examples.inputs)
        if self.as_floats and not isinstance(inputs, dict) and inputs.dtype != np.uint8:
            inputs = inputs.astype(np.float32, copy=False)
        batch = {"inputs": inputs}
        if self.examples.known:
            batch["known"] = {path: x[rows] for path, x in self.examples.known.items()}
        if self.examples.weights is not None:
            batch["weights"] = self.examples.weights[rows]
        if self.examples.labels is not None:
            labels = self.examples.labels[rows]
            # Masks stay in 8 bits. Other integers are widened, so that sums cannot overflow.
            is_narrow = labels.dtype == np.uint8 and labels.ndim < 3
            batch["labels"] = labels.astype(np.int32) if is_narrow else labels
        return jax.tree.map(lambda x: for_devices(x).reshape(positions.shape + x.shape[1:]), batch)


@dataclass(frozen=True, eq=False)
class Dataset:
    """A source with its training, validation and test splits.

    Attributes:
        source: What the reader returned.
        train: The training split.
        val: The validation split, which is empty if none was asked for.
        test: The test split, which is empty if none was asked for.
        folded: The name of the split that is the fold of a cross-validation, if one is.
        note: What Ropeway has decided about the splits, for the user.

    Example:
        >>> sum(len(split) for split in data.splits.values()), len(data.source.class_names)
        (1797, 10)
    """

    source: Source
    train: Split
    val: Split
    test: Split
    folded: str | None = None
    note: str = ""

    @property
    def splits(self) -> dict[str, Split]:
        return {"train": self.train, "val": self.val, "test": self.test}

    def with_splits(self, splits: Mapping[str, Split]) -> "Dataset":
        """Returns a copy with some of its splits replaced."""
        changed: dict[str, Any] = dict(splits)
        return replace(self, **changed)

    @cached_property
    def sample(self) -> "Dataset":
        """The data by which to judge the labels: this, or some of it if they are unread."""
        if (source := self.source.sample) is self.source:
            return self
        splits = {name: split.sample for name, split in self.splits.items()}
        return replace(self, source=source).with_splits(splits)

    @property
    def example_shape(self) -> Any:
        """The shape of one stored input, or a dict of them."""
        return map_fields(lambda x: x.shape[1:], self.source.train.inputs)

    @cached_property
    def part_hashes(self) -> dict[str, str]:
        """The source's hashes, and a hash of the splits' rows, which renamed files can change."""
        rows = b"/".join(split.rows.astype("<i8").tobytes() for split in self.splits.values())
        return self.source.part_hashes | {"splits": sha256(rows)}

    def plan(self) -> dict[str, str]:
        """Returns the lines that a run prints about the dataset, by heading."""
        source, schema = self.source, self.source.schema
        sizes = ", ".join(
            f"{len(split):,} {name}{' (the fold)' if name == self.folded else ''}"
            for name, split in self.splits.items()
        )
        about = schema.label.describe() if schema.label else "no labels"
        lines = {
            "dataset": f"{sizes}; {schema.extent}; {about}",
            "reading": " ".join(source.notes),
            "splits": self.note,
        }
        return {heading: text for heading, text in lines.items() if text} | schema.column_plan()
