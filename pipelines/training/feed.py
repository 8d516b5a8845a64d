"""What each training step is given."""

from dataclasses import dataclass

import jax
import numpy as np

from ropeway.conf.schema import OptimizerConfig, TrainConfig
from ropeway.devices.target import Signature, Tree
from ropeway.errors import UserError
from ropeway.pipelines.data.augmentation import Augmentation
from ropeway.pipelines.data.order import AUGMENTATION, balanced_positions, batch_positions
from ropeway.pipelines.data.splits import Batch, Split
from ropeway.pipelines.training.state import Clock


@dataclass(frozen=True)
class Feed:
    split: Split
    seed: int
    train: TrainConfig
    optimizer: OptimizerConfig
    augment: Augmentation

    def check(self, replicas: int) -> None:
        size = self.train.batch_size
        if size % replicas:
            below = size - size % replicas
            nearest = " or ".join(str(n) for n in (below, below + replicas) if n)
            raise UserError(
                f"train.batch_size={size} does not divide among parallel.devices={replicas}. "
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
        """Clocks [steps] and batches [steps, batch, ...]. Steps count from 0."""
        clock = Clock(
            step=np.array(steps, np.int32),
            seed=np.full(len(steps), self.seed, np.uint32),
            lr=np.full(len(steps), self.optimizer.lr, np.float32),
            weight_decay=np.full(len(steps), self.optimizer.weight_decay, np.float32),
            label_smoothing=np.full(len(steps), self.train.label_smoothing, np.float32),
        )
        if self.train.sampling == "balanced":
            positions = balanced_positions(
                self.split.classes, self.train.batch_size, self.seed, steps
            )
        else:
            positions = batch_positions(len(self.split), self.train.batch_size, self.seed, steps)
        if not self.augment:
            return clock, self.split.take(positions)
        batches = [
            self.augment(
                self.split.take(own), np.random.RandomState([self.seed, step, AUGMENTATION])
            )
            for step, own in zip(steps, positions, strict=True)
        ]
        return clock, {name: np.stack([batch[name] for batch in batches]) for name in batches[0]}

    def signature(self, state: Tree, max_steps: int | None = None) -> Signature:
        clock, batch = jax.tree.map(lambda x: x[0], self.chunk(range(1)))
        return Signature.of(state, clock, batch, max_steps)
