"""Predictions for a whole split, on the target, with every example counted once."""

import math

import jax
import numpy as np

from ropeway.devices.target import Signature, Target, Tree
from ropeway.pipelines.data.splits import Share, Split
from ropeway.pipelines.training.metrics import Predictions
from ropeway.pipelines.training.network import Network
from ropeway.pipelines.training.state import Arrays, Weights
from ropeway.pipelines.training.step import Objective, targets_of


class Evaluator:
    def __init__(
        self,
        target: Target,
        network: Network,
        objective: Objective,
        like: Split,
        batch_size: int,
        max_steps: int | None,
    ) -> None:
        def step(weights: Weights, _shared: Tree, batch: Tree) -> tuple[Weights, Arrays]:
            logits = target.info.rewrite(lambda: network.apply(weights, batch["inputs"]).logits)
            with jax.named_scope("loss"):
                losses = objective(logits, targets_of(batch["labels"], logits.shape[1]))
            return weights, {"logits": logits, "losses": losses}

        replicas = target.info.replicas
        self._share = Share(target.info.own_replicas, replicas)
        self._batch_size = math.ceil(batch_size / replicas) * replicas
        batch = like.take(np.zeros(self._batch_size, int))
        self.program = target.load(step, Signature.of(network.shapes, (), batch, max_steps))

    def __call__(self, weights: Weights, split: Split) -> Predictions:
        self.program.write(weights)
        # The last batch is filled up with repeats, whose results are cut off below.
        batches = math.ceil(len(split) / self._batch_size)
        positions = np.resize(np.arange(len(split)), (batches, self._batch_size))
        chunks = [
            self.program.run(
                (), split.take(positions[start : start + self.program.capacity], self._share)
            )
            for start in range(0, batches, self.program.capacity)
        ]

        def by_example(*parts: np.ndarray) -> np.ndarray:
            return np.concatenate(parts).reshape(-1, *parts[0].shape[3:])[: len(split)]

        return Predictions(split.classes, **jax.tree.map(by_example, *chunks))
