"""The values that a training step takes: the state that it carries, and its run-time inputs."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ropeway.devices.target import Tree

Arrays = dict[str, Tree]  # by the path in the model, such as "conv1.kernel"

_GROWTH_INTERVAL = 2000  # finite steps in a row, after which the loss scale doubles


class Weights(NamedTuple):
    """A model's parameters and statistics, each by its path in the model."""

    params: Arrays
    statistics: Arrays  # what the model updates by itself, such as batch norm's running moments

    @property
    def arrays(self) -> Arrays:
        """The parameters and the statistics in one dict."""
        return self.params | self.statistics

    def are_finite(self) -> bool:
        """Returns whether every value is finite."""
        return all(np.isfinite(x).all() for x in self.arrays.values())

    def with_values(self, arrays: Arrays) -> "Weights":
        """Returns weights with the same names as these, and with the values from `arrays`."""
        return Weights(*({name: arrays[name] for name in group} for group in self))


class LossScale(NamedTuple):
    """The dynamic factor on the loss that keeps fp16 gradients in range."""

    value: Tree = np.float32(2**15)
    good_steps: Tree = np.int32(0)

    def adjusted(self, finite: jax.Array) -> "LossScale":
        """Returns the next scale: halved on overflow, and doubled after enough finite steps."""
        good_steps = jnp.where(finite, self.good_steps + 1, 0)
        grow = good_steps == _GROWTH_INTERVAL
        value = self.value * jnp.where(finite, jnp.where(grow, 2.0, 1.0), 0.5)
        return LossScale(jnp.clip(value, 1.0, 2.0**24), jnp.where(grow, 0, good_steps))


class TrainState(NamedTuple):
    """The arrays that one step hands to the next. They stay on the target."""

    weights: Weights
    optimizer: Tree  # the Optax state
    loss_scale: LossScale | None  # only in fp16
    average: Weights | None  # the moving average of the weights, with `train.ema`
    gradients: Tree = None  # accumulated over this batch's microbatches, with `train.accumulate`
    teachers: Tree = None  # the arrays that each teacher holds. No checkpoint has them


class StepInputs(NamedTuple):
    """The scalars that a step takes at run time.

    None of them is compiled into the program, so one program serves a whole sweep.
    """

    step: Tree  # the number of steps taken before this one
    microbatch: Tree  # the microbatch's index within the step's batch
    seed: Tree
    lr: Tree  # before the schedule is applied
    weight_decay: Tree
    label_smoothing: Tree
    total_steps: Tree

    def key(self) -> jax.Array:
        """Returns the step's random key, which depends only on the seed and the step."""
        return jax.random.fold_in(jax.random.key(self.seed), self.step)
