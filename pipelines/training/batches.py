"""What each training step is given."""

from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from ropeway.pipelines.data.augmentation import Augmentation, RowsOf
from ropeway.pipelines.data.order import AUGMENTATION, balanced_positions, batch_positions
from ropeway.pipelines.data.splits import Batch, HostRows, Split, spread
from ropeway.pipelines.training.state import StepInputs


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
            batches = jax.tree.map(lambda *x: np.stack(x), *map(self._augmented, steps, positions))
        else:
            batches = self.split.take(positions, self.host_rows)
        return inputs, jax.tree.map(lambda x: x.reshape(calls, -1, *x.shape[2:]), batches)

    def first(self, step: int = 0) -> tuple[StepInputs, Batch]:
        """What a step's first call is given."""
        return jax.tree.map(lambda x: x[0], self.chunk(range(step, step + 1)))

    def _augmented(self, step: int, positions: np.ndarray) -> Batch:
        random = np.random.RandomState([self.seed, step, AUGMENTATION])
        if self.host_rows.is_whole or self.augment.mixes_examples:
            return self.augment(self.split.take(positions), random)
        rows = self.host_rows.of(len(positions))
        draws: Any = RowsOf(random, rows, len(positions))
        return spread(self.augment(self.split.take(positions[rows]), draws), rows, positions.shape)
