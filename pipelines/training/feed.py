"""What each training step is given."""

from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from ropeway.conf.schema import OptimizerConfig, TrainConfig
from ropeway.devices.target import Signature, Tree
from ropeway.errors import UserError
from ropeway.pipelines.data.augmentation import Augmentation, RowsOf
from ropeway.pipelines.data.order import AUGMENTATION, balanced_positions, batch_positions
from ropeway.pipelines.data.splits import Batch, Share, Split, spread
from ropeway.pipelines.training.state import Clock


@dataclass(frozen=True)
class Feed:
    split: Split
    seed: int
    train: TrainConfig
    optimizer: OptimizerConfig
    augment: Augmentation
    share: Share = field(default_factory=Share)

    def check(self, replicas: int) -> None:
        size, parts = self.train.batch_size, self.train.accumulate
        if size % (pieces := replicas * parts):
            below = size - size % pieces
            nearest = " or ".join(str(n) for n in (below, below + pieces) if n)
            factors = {"parallel.devices": replicas, "train.accumulate": parts}
            among = [f"{key}={count}" for key, count in factors.items() if count > 1]
            raise UserError(
                f"train.batch_size={size} does not divide among {' times '.join(among)}. "
                f"Use {nearest}."
            )
        if size > len(self.split):
            raise UserError(
                f"train.batch_size={size} exceeds the {len(self.split):,} training examples. "
                "Lower it, or train on more data."
            )

    @property
    def steps_per_epoch(self) -> int:
        return len(self.split) // self.train.batch_size

    @property
    def total_steps(self) -> int:
        return self.train.steps or self.train.epochs * self.steps_per_epoch

    def chunk(self, steps: range) -> tuple[Clock, Batch]:
        """Clocks [calls] and batches [calls, rows, ...], with a call for each part of each step.

        Steps count from 0.
        """
        parts, size = self.train.accumulate, self.train.batch_size
        calls = len(steps) * parts
        clock = Clock(
            step=np.repeat(np.array(steps, np.int32), parts),
            part=np.arange(calls, dtype=np.int32) % parts,
            seed=np.full(calls, self.seed, np.uint32),
            lr=np.full(calls, self.optimizer.lr, np.float32),
            weight_decay=np.full(calls, self.optimizer.weight_decay, np.float32),
            label_smoothing=np.full(calls, self.train.label_smoothing, np.float32),
        )
        if self.train.sampling == "balanced":
            positions = balanced_positions(self.split.classes, size, self.seed, steps)
        else:
            positions = batch_positions(len(self.split), size, self.seed, steps)
        if self.augment:
            made = list(map(self._augmented, steps, positions))
            batches = {name: np.stack([batch[name] for batch in made]) for name in made[0]}
        else:
            batches = self.split.take(positions, self.share)
        return clock, {k: x.reshape(calls, size // parts, *x.shape[2:]) for k, x in batches.items()}

    def _augmented(self, step: int, positions: np.ndarray) -> Batch:
        random = np.random.RandomState([self.seed, step, AUGMENTATION])
        if self.share.is_whole or self.augment.mixes_examples:
            return self.augment(self.split.take(positions), random)
        rows = self.share.of(len(positions))
        draws: Any = RowsOf(random, rows, len(positions))
        return spread(self.augment(self.split.take(positions[rows]), draws), rows, positions.shape)

    def signature(self, state: Tree, max_steps: int | None = None) -> Signature:
        clock, batch = jax.tree.map(lambda x: x[0], self.chunk(range(1)))
        return Signature.of(state, clock, batch, max_steps, min_steps=self.train.accumulate)
