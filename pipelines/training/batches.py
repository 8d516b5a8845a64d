"""The batches and the run-time inputs of a run's training steps."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from ropeway.devices.target import size_in_bytes
from ropeway.pipelines.data.augmentation import Augmentation, RandomForRows
from ropeway.pipelines.data.order import AUGMENTATION, balanced_positions, batch_positions
from ropeway.pipelines.data.splits import Batch, HostRows, Split, spread
from ropeway.pipelines.processes import usable_cores
from ropeway.pipelines.training.state import StepInputs

# With smaller slices or more threads, the augmentation threads only wait for the GIL.
_SLICE_BYTES, _MAX_THREADS = 2**20, 8


@dataclass(frozen=True, eq=False)
class Batches:
    """A run's batches and `StepInputs`, as a function of the seed and the step."""

    split: Split
    batch_size: int
    total_steps: int
    seed: int = 0
    microbatches: int = 1
    lr: float = 1.0
    weight_decay: float = 0.0
    label_smoothing: float = 0.0
    strata: np.ndarray | None = None  # [examples]; if given, all strata are drawn equally often
    augment: Augmentation = field(default_factory=Augmentation)
    host_rows: HostRows = field(default_factory=HostRows)

    @property
    def steps_per_epoch(self) -> int:
        return len(self.split) // self.batch_size

    def chunk(self, steps: range) -> tuple[StepInputs, Batch]:
        """Returns the `StepInputs` [calls] and the batches [calls, microbatch size, ...] of steps.

        A step calls the `TrainStep` once for each of its microbatches. Steps count from 0.
        """
        microbatches, size = self.microbatches, self.batch_size
        calls = len(steps) * microbatches
        step_inputs = StepInputs(
            step=np.repeat(np.array(steps, np.int32), microbatches),
            microbatch=np.arange(calls, dtype=np.int32) % microbatches,
            seed=np.full(calls, self.seed, np.uint32),
            lr=np.full(calls, self.lr, np.float32),
            weight_decay=np.full(calls, self.weight_decay, np.float32),
            label_smoothing=np.full(calls, self.label_smoothing, np.float32),
            total_steps=np.full(calls, self.total_steps, np.int32),
        )
        if self.strata is None:
            positions = batch_positions(len(self.split), size, self.seed, steps)
        else:
            positions = balanced_positions(self.strata, size, self.seed, steps)
        if self.augment:
            batches = self._augmented(steps, positions)
        else:
            batches = self.split.take(positions, self.host_rows)
        return step_inputs, jax.tree.map(lambda x: x.reshape(calls, -1, *x.shape[2:]), batches)

    def first(self, step: int = 0) -> tuple[StepInputs, Batch]:
        """Returns the scalar inputs and the examples of a step's first microbatch."""
        return jax.tree.map(lambda x: x[0], self.chunk(range(step, step + 1)))

    def _augmented(self, steps: range, positions: np.ndarray) -> Batch:
        """Returns the augmented examples at `positions` [steps, batch], as [steps, batch, ...].

        A large batch is cut into slices, which are augmented on several threads.
        """
        size = self.batch_size
        if self.augment.mixes_examples:  # then every host needs the whole batch
            augmented = map(self.augment, map(self.split.take, positions), map(self._random, steps))
            return jax.tree.map(lambda *x: np.stack(x), *augmented)
        rows = self.host_rows.of(size)
        batches = self.split.take(positions[:, rows])
        full_slices = size_in_bytes(batches) // len(steps) // _SLICE_BYTES
        max_threads = _MAX_THREADS if self.augment.gains_from_threads else 1
        threads = max(1, min(full_slices, len(rows), usable_cores(), max_threads))

        def augment_slice(index: int, slice_rows: np.ndarray) -> Batch:
            random: Any = RandomForRows(self._random(steps[index]), rows[slice_rows], size)
            start, stop = slice_rows[0], slice_rows[-1] + 1
            return self.augment(jax.tree.map(lambda x: x[index, start:stop], batches), random)

        rows_by_slice = np.array_split(np.arange(len(rows)), threads)
        arguments = itertools.product(range(len(steps)), rows_by_slice)
        with ThreadPoolExecutor(threads) as executor:
            map_slices = executor.map if threads > 1 else map
            slices = list(map_slices(augment_slice, *zip(*arguments, strict=True)))
        joined = jax.tree.map(_join_slices, batches, *slices)
        return joined if self.host_rows.is_whole else spread(joined, rows, positions.shape)

    def _random(self, step: int) -> np.random.RandomState:
        return np.random.RandomState([self.seed, step, AUGMENTATION])


def _join_slices(original: np.ndarray, *slices: np.ndarray) -> np.ndarray:
    """Joins augmented slices into the shape of `original`, without a copy if they are its views."""
    if all(np.may_share_memory(original, x) for x in slices):
        return original
    return np.concatenate(slices).reshape(original.shape)
