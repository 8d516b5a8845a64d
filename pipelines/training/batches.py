"""What each training step is given."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from ropeway.devices.target import size_in_bytes
from ropeway.pipelines.data.augmentation import Augmentation, RowsOf
from ropeway.pipelines.data.order import AUGMENTATION, balanced_positions, batch_positions
from ropeway.pipelines.data.splits import Batch, HostRows, Split, spread
from ropeway.pipelines.processes import usable_cores
from ropeway.pipelines.training.state import StepInputs

_SLICE_BYTES, _MOST_THREADS = 2**20, 8  # with less for each, or more, they wait for Python's lock


@dataclass(frozen=True, eq=False)
class Batches:
    """A run's batches and run-time values, as a function of the seed and the step."""

    split: Split
    batch_size: int
    total_steps: int
    seed: int = 0
    microbatches: int = 1
    lr: float = 1.0
    weight_decay: float = 0.0
    label_smoothing: float = 0.0
    strata: np.ndarray | None = None  # of the examples: each stratum is then drawn as often
    augment: Augmentation = field(default_factory=Augmentation)
    host_rows: HostRows = field(default_factory=HostRows)

    @property
    def steps_per_epoch(self) -> int:
        return len(self.split) // self.batch_size

    def chunk(self, steps: range) -> tuple[StepInputs, Batch]:
        """Values [calls] and batches [calls, rows, ...], with a call for each microbatch.

        Steps count from 0.
        """
        count, size = self.microbatches, self.batch_size
        calls = len(steps) * count
        inputs = StepInputs(
            step=np.repeat(np.array(steps, np.int32), count),
            microbatch=np.arange(calls, dtype=np.int32) % count,
            seed=np.full(calls, self.seed, np.uint32),
            lr=np.full(calls, self.lr, np.float32),
            weight_decay=np.full(calls, self.weight_decay, np.float32),
            label_smoothing=np.full(calls, self.label_smoothing, np.float32),
        )
        if self.strata is None:
            positions = batch_positions(len(self.split), size, self.seed, steps)
        else:
            positions = balanced_positions(self.strata, size, self.seed, steps)
        if self.augment:
            batches = self._augmented(steps, positions)
        else:
            batches = self.split.take(positions, self.host_rows)
        return inputs, jax.tree.map(lambda x: x.reshape(calls, -1, *x.shape[2:]), batches)

    def first(self, step: int = 0) -> tuple[StepInputs, Batch]:
        """What a step's first call is given."""
        return jax.tree.map(lambda x: x[0], self.chunk(range(step, step + 1)))

    def _augmented(self, steps: range, positions: np.ndarray) -> Batch:
        """[steps, batch, ...]. A large batch is changed on several threads, a slice on each."""
        size = self.batch_size
        if self.augment.mixes_examples:
            changed = map(self.augment, map(self.split.take, positions), map(self._random, steps))
            return jax.tree.map(lambda *x: np.stack(x), *changed)
        rows = self.host_rows.of(size)
        batches = self.split.take(positions[:, rows])
        count = size_in_bytes(batches) // len(steps) // _SLICE_BYTES
        most = _MOST_THREADS if self.augment.gains_from_threads else 1
        count = max(1, min(count, len(rows), usable_cores(), most))

        def changed_slice(index: int, own: np.ndarray) -> Batch:
            draws: Any = RowsOf(self._random(steps[index]), rows[own], size)
            return self.augment(
                jax.tree.map(lambda x: x[index, own[0] : own[-1] + 1], batches), draws
            )

        slices = itertools.product(range(len(steps)), np.array_split(np.arange(len(rows)), count))
        with ThreadPoolExecutor(count) as threads:
            parts = list(
                (threads.map if count > 1 else map)(changed_slice, *zip(*slices, strict=True))
            )
        joined = jax.tree.map(_joined, batches, *parts)
        return joined if self.host_rows.is_whole else spread(joined, rows, positions.shape)

    def _random(self, step: int) -> np.random.RandomState:
        return np.random.RandomState([self.seed, step, AUGMENTATION])


def _joined(given: np.ndarray, *slices: np.ndarray) -> np.ndarray:
    """The changed slices of [steps, rows, ...] as one array, which they may be already."""
    if all(np.may_share_memory(given, x) for x in slices):
        return given
    return np.concatenate(slices).reshape(given.shape)
