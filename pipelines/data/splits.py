"""From a dataset's config to stratified training, validation and test splits."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ropeway.conf.build import build
from ropeway.conf.schema import DatasetConfig
from ropeway.errors import UserError, shape_text
from ropeway.pipelines.data.source import Examples, Source, sha256
from ropeway.pipelines.keeping import kept
from ropeway.pipelines.terminal import warn

Batch = dict[str, np.ndarray]  # "inputs" and "labels"


@dataclass(frozen=True)
class Share:
    """The rows of each batch that go to this host's replicas."""

    own: range = range(1)
    replicas: int = 1
    parts: int = 1  # a batch is cut into these first, and each among the replicas

    @property
    def is_whole(self) -> bool:
        return len(self.own) == self.replicas

    def of(self, batch_size: int) -> np.ndarray:
        return np.arange(batch_size).reshape(self.parts, self.replicas, -1)[:, self.own].ravel()


def spread(batch: Batch, columns: np.ndarray, shape: tuple[int, ...]) -> Batch:
    """Some columns of the last axis of `shape`, in their places among zeros."""
    whole = {k: np.zeros(shape + x.shape[len(shape) :], x.dtype) for k, x in batch.items()}
    for name, values in batch.items():
        whole[name][(slice(None),) * (len(shape) - 1) + (columns,)] = values
    return whole


@dataclass(frozen=True, eq=False)
class Split:
    """Some rows of a source's examples. Nothing is copied until it is taken."""

    examples: Examples
    rows: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def classes(self) -> np.ndarray:
        return self.examples.classes[self.rows]

    @property
    def digests(self) -> np.ndarray:
        return self.examples.digests[self.rows]

    def take(self, positions: np.ndarray, share: Share | None = None) -> Batch:
        """The examples at `positions`, which may have any shape, in types that devices hold.

        With a `share` of the last axis, only that is read, and zeros stand for the rest.
        """
        if share and not share.is_whole:
            columns = share.of(positions.shape[-1])
            return spread(self.take(positions[..., columns]), columns, positions.shape)
        rows = self.rows[positions].ravel()
        inputs, labels = self.examples.inputs[rows], self.examples.labels[rows]
        batch = {
            "inputs": inputs if inputs.dtype == np.uint8 else inputs.astype(np.float32, copy=False),
            "labels": labels.astype(np.int32 if labels.ndim == 1 else np.float32),
        }
        return {name: x.reshape(positions.shape + x.shape[1:]) for name, x in batch.items()}


@dataclass(frozen=True, eq=False)
class Dataset:
    source: Source
    train: Split
    val: Split
    test: Split

    @property
    def splits(self) -> dict[str, Split]:
        return {"train": self.train, "val": self.val, "test": self.test}

    @property
    def example_shape(self) -> tuple[int, ...]:
        return self.source.train.inputs.shape[1:]

    @cached_property
    def part_hashes(self) -> dict[str, str]:
        """The source's, and one of the splits, which the names of files can change."""
        rows = b"/".join(split.rows.astype("<i8").tobytes() for split in self.splits.values())
        return self.source.part_hashes | {"splits": sha256(rows)}

    def plan(self) -> dict[str, str]:
        sizes = ", ".join(f"{len(split):,} {name}" for name, split in self.splits.items())
        classes = f"{len(self.source.class_names):,} classes"
        notes = {"reading": " ".join(self.source.notes)} if self.source.notes else {}
        return {"dataset": f"{sizes}; {shape_text(self.example_shape)}; {classes}"} | notes


def load_dataset(config: DatasetConfig, *, keep_going: bool = False) -> Dataset:
    """With `keep_going`, unreadable files are left in `source.unreadable` without a word."""
    offered = {"split_seed": config.split_seed, "image_size": config.image_size}
    key = repr((config.target, config.options, offered))
    source = kept("data", key, lambda: build(config, "dataset", **offered))
    if not isinstance(source, Source):
        raise UserError(
            f"{config.target} returned {type(source).__name__}. It must return a Source."
        )
    if not keep_going:
        report_unreadable(source.unreadable, skip=config.skip_unreadable)
    _check(source)
    pool, keys = np.arange(len(source.train)), source.train.split_keys
    held_out = {}
    for name, fraction in ("test", config.test_fraction), ("val", config.val_fraction):
        if (given := source.parts.get(name)) is not None:
            held_out[name] = Split(given, np.arange(len(given)))
            continue
        if keys is None:
            count = max(1, round(fraction * len(pool))) if fraction else 0
            chosen, rest = _stratified(source.train.classes, pool, count, config.split_seed)
        else:
            is_held = np.array(
                [_lot(f"{config.split_seed} {name} {keys[int(row)]}") < fraction for row in pool]
            )
            chosen, rest = pool[is_held], pool[~is_held]
        if not len(rest):
            raise UserError(
                f"dataset.{name}_fraction={fraction} leaves none of {len(pool)} examples to train "
                "on. Lower it."
            )
        held_out[name], pool = Split(source.train, chosen), rest
    if config.limit:
        pool, _ = _stratified(source.train.classes, pool, config.limit, config.split_seed)
    return Dataset(source, Split(source.train, pool), **held_out)


def report_unreadable(files: Mapping[str, str], *, skip: bool) -> None:
    if files and not skip:
        lines = [f"  {file}: {why}" for file, why in files.items()]
        fix = "Replace them, or add dataset.skip_unreadable=true."
        raise UserError("\n".join(["These files cannot be read:", *lines, fix]))
    if files:
        warn(f"Files left out as unreadable: {len(files):,}, the first being {next(iter(files))}.")


def _lot(key: str) -> float:
    """In [0, 1), from the key alone: no other example can change it."""
    return int(sha256(key.encode(errors="replace"))[:13], 16) / 16**13


def _stratified(
    classes: np.ndarray, rows: np.ndarray, count: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """`count` of `rows` with every class in proportion, and the rest.

    Each class is shuffled and spread evenly over [0, 1], so every prefix of the merged order is
    stratified. Unlike scikit-learn's splitter, this accepts a class with one example.
    """
    # NumPy freezes RandomState's stream across its releases, and does not freeze Generator's.
    rows = np.random.RandomState(seed).permutation(rows)
    by_class = np.argsort(classes[rows], kind="stable")
    _, first, size = np.unique(classes[rows][by_class], return_index=True, return_counts=True)
    place = np.empty(len(rows))
    place[by_class] = (np.arange(len(rows)) - np.repeat(first, size) + 0.5) / np.repeat(size, size)
    rows = rows[np.argsort(place, kind="stable")]
    return np.sort(rows[:count]), np.sort(rows[count:])


def _check(source: Source) -> None:
    count, shape = len(source.class_names), source.train.inputs.shape[1:]
    for name, part in source.parts.items():
        where = f"The {name} data of {source.origin}"
        if part.inputs.shape[0] != len(part):
            raise UserError(f"{where} has {part.inputs.shape[0]} inputs and {len(part)} labels.")
        if part.inputs.shape[1:] != shape:
            raise UserError(
                f"{where} has examples of {shape_text(part.inputs.shape[1:])}, and the training "
                f"data of {shape_text(shape)}. They must agree."
            )
        if name == "train" and not (len(part) and shape and all(shape)):
            raise UserError(f"{where} is empty.")
        if len(wrong := part.classes[(part.classes < 0) | (part.classes >= count)]):
            raise UserError(
                f"{where} has the label {wrong[0]}, outside the classes 0 to {count - 1} "
                "that training knows."
            )
