"""What a step carries over, and what it is told."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ropeway.devices.target import Tree

Arrays = dict[str, Tree]  # by the path in the model, such as "conv1.kernel"

_GROWTH_INTERVAL = 2000


class Weights(NamedTuple):
    """A model's arrays, by their paths in it."""

    params: Arrays
    statistics: Arrays  # what the model updates by itself, such as batch norm's running moments

    @property
    def arrays(self) -> Arrays:
        return self.params | self.statistics

    def filled(self, arrays: Arrays) -> "Weights":
        """These names, with those values."""
        return Weights(*({name: arrays[name] for name in group} for group in self))


class LossScale(NamedTuple):
    """Keeps fp16 gradients in range: halves on overflow, and doubles after a run of good steps."""

    value: Tree = np.float32(2**15)
    good_steps: Tree = np.int32(0)

    def adjusted(self, finite: jax.Array) -> "LossScale":
        good_steps = jnp.where(finite, self.good_steps + 1, 0)
        grow = good_steps == _GROWTH_INTERVAL
        value = self.value * jnp.where(finite, jnp.where(grow, 2.0, 1.0), 0.5)
        return LossScale(jnp.clip(value, 1.0, 2.0**24), jnp.where(grow, 0, good_steps))


class TrainState(NamedTuple):
    """All that one step hands to the next."""

    weights: Weights
    optimizer: Tree
    loss_scale: LossScale | None
    average: Weights | None  # the moving average of the weights, with `train.ema`
    gradients: Tree = None  # of this batch's microbatches so far, with `train.accumulate`


class StepInputs(NamedTuple):
    """A step's run-time values. As none is compiled in, one program serves a whole sweep."""

    step: Tree  # steps taken before this one
    microbatch: Tree  # its number within this step's batch
    seed: Tree
    lr: Tree
    weight_decay: Tree
    label_smoothing: Tree

    def key(self) -> jax.Array:
        return jax.random.fold_in(jax.random.key(self.seed), self.step)
