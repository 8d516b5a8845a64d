"""From a dataset's config to stratified training, validation and test splits."""

from dataclasses import dataclass
from functools import cached_property

import jax
import numpy as np

from ropeway.conf.build import build
from ropeway.conf.schema import DatasetConfig
from ropeway.errors import UserError
from ropeway.pipelines.data.source import Examples, Source
from ropeway.pipelines.keeping import kept
from ropeway.pipelines.terminal import shape_text

Batch = dict[str, np.ndarray]  # "inputs" and "labels"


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

    def take(self, positions: np.ndarray) -> Batch:
        """The examples at `positions`, which may have any shape, in types that devices hold."""
        rows = self.rows[positions].ravel()
        inputs, labels = self.examples.inputs[rows], self.examples.labels[rows]
        batch = {
            "inputs": inputs.astype(jax.dtypes.canonicalize_dtype(inputs.dtype), copy=False),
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

    def describe(self) -> str:
        sizes = ", ".join(f"{len(split):,} {name}" for name, split in self.splits.items())
        return (
            f"{sizes}; {shape_text(self.example_shape)}; {len(self.source.class_names):,} classes"
        )


def load_dataset(config: DatasetConfig) -> Dataset:
    key = repr((config.target, config.options, config.split_seed))
    source = kept("data", key, lambda: build(config, "dataset", split_seed=config.split_seed))
    _check(source, config.target)
    pool = np.arange(len(source.train))
    held_out = {}
    for name, fraction in ("test", config.test_fraction), ("val", config.val_fraction):
        if (given := source.parts.get(name)) is not None:
            held_out[name] = Split(given, np.arange(len(given)))
            continue
        count = max(1, round(fraction * len(pool))) if fraction else 0
        if count >= len(pool):
            raise UserError(
                f"dataset.{name}_fraction={fraction} leaves none of {len(pool)} examples "
                "to train on. Lower it."
            )
        chosen, pool = _stratified(source.train.classes, pool, count, config.split_seed)
        held_out[name] = Split(source.train, chosen)
    if config.limit:
        pool, _ = _stratified(source.train.classes, pool, config.limit, config.split_seed)
    return Dataset(source, Split(source.train, pool), **held_out)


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


def _check(source: object, target: str) -> None:
    if not isinstance(source, Source):
        raise UserError(f"{target} returned {type(source).__name__}. It must return a Source.")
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
