"""A training step that shows everything it computes."""

import itertools
import math
from dataclasses import dataclass

import jax
import numpy as np

from ropeway.devices.runtime import on_host
from ropeway.devices.target import Target, Tree
from ropeway.pipelines.training.setup import Setup
from ropeway.pipelines.training.state import Arrays, Clock, TrainState

# Of one layer's output for one example. All of ResNet-50's would be 5 GB for a batch of 32.
_MOST_VALUES = 2**14


@dataclass(frozen=True)
class Observation:
    activations: Arrays  # for the global batch, thinned, in the order of computation
    logits: np.ndarray
    loss: np.ndarray
    gradients: Arrays
    state: TrainState  # after the step


class Probe:
    def __init__(self, setup: Setup, target: Target) -> None:
        self._setup, self.step = setup, setup.step_for(target)
        self._layers: list[str] = []
        self._update = jax.jit(self.step.update)
        shapes = self.step.state_shapes()
        self._loss_scale = shapes.loss_scale
        self.program = target.load(self._observed_step, setup.feed.signature(shapes, max_steps=1))

    def _observed_step(
        self, state: TrainState, clock: Clock, batch: Tree
    ) -> tuple[TrainState, Tree]:
        gradients, (forward, outputs) = self.step.gradients(state, clock, batch)
        self._layers = list(forward.activations)
        activations = map(thinned, forward.activations.values())
        by_row = [x.astype(np.float32) for x in (*activations, forward.logits)]
        state, _ = self.step.update(state, clock, gradients, forward.statistics)
        return state, (by_row, outputs["loss"], gradients)

    def exact_update(self, state: TrainState, step: int, gradients: Arrays) -> Arrays:
        """The parameters that these gradients lead to, by JAX on the host."""
        clock = jax.tree.map(lambda x: x[0], self._setup.feed.chunk(range(step, step + 1))[0])
        with on_host():
            after, _ = self._update(
                state._replace(loss_scale=None), clock, gradients, state.weights.statistics
            )
        return jax.device_get(after.weights.params)

    def observe(self, state: TrainState, step: int) -> Observation:
        """One step from a state, which may come from another device or precision."""
        while True:
            self.program.write(state._replace(loss_scale=self._loss_scale))
            outputs = self.program.run(*self._setup.feed.chunk(range(step, step + 1)))
            before, after = self._loss_scale, self.program.read()
            self._loss_scale = after.loss_scale
            # An overflow in fp16 is no mismatch: training would go on with a smaller scale too.
            if before is None or after.loss_scale.value >= before.value:
                break
        by_row, losses, gradients = jax.tree.map(lambda x: x[0], outputs)
        *activations, logits = (x.reshape(-1, *x.shape[2:]) for x in by_row)
        first_replicas = {name: x[0] for name, x in gradients.items()}
        by_layer = dict(zip(self._layers, activations, strict=True))
        return Observation(by_layer, logits, losses.mean(), first_replicas, after)


def thinned(output: jax.Array) -> jax.Array:
    """Every nth value of each example. With no factor of the size, n favours no channel or edge."""
    size = math.prod(output.shape[1:])
    if size <= _MOST_VALUES:
        return output
    stride = next(n for n in itertools.count(-(-size // _MOST_VALUES)) if math.gcd(n, size) == 1)
    return jax.lax.slice_in_dim(output.reshape(-1, size), 0, size, stride, axis=1)
