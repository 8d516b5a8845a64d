"""A training step that returns everything it computes, for comparison between devices."""

import itertools
import math
from dataclasses import dataclass

import jax
import numpy as np

from ropeway.devices.target import Signature, Target, Tree, on_host
from ropeway.pipelines.data.splits import Batch
from ropeway.pipelines.training.batches import Batches
from ropeway.pipelines.training.losses import reduce_terms
from ropeway.pipelines.training.programs import LoadedProgram
from ropeway.pipelines.training.state import Arrays, StepInputs, TrainState
from ropeway.pipelines.training.step import TrainStep, loss_gradient

# The most values kept of one layer's output for one example. All of ResNet-50's activations would
# take 5 GB for a batch of 32.
_MOST_VALUES = 2**14


@dataclass(frozen=True)
class Observation:
    """The activations, loss, gradients and new state that one step computed."""

    activations: Arrays  # [replicas, ...], thinned, in the order of computation
    rows: int  # the number of examples on each replica
    output: np.ndarray | None  # the model's output for the global batch, if it is one array
    loss: np.ndarray
    gradients: Arrays
    state: TrainState  # after the step


class Probe(LoadedProgram):
    """A step on a target that also returns its activations and gradients."""

    def __init__(self, target: Target, step: TrainStep, batches: Batches) -> None:
        self.step, self._update = step, jax.jit(step.update)
        self._layers: list[str] = []
        shapes = step.state_shapes()
        self._loss_scale = shapes.loss_scale
        signature = Signature.of(shapes, *batches.first(), max_steps=1)
        super().__init__(target.load(self._observed_step, signature))

    def _observed_step(
        self, state: TrainState, step_inputs: StepInputs, batch: Batch
    ) -> tuple[TrainState, Tree]:
        terms, forward = self.step.gradients(state, step_inputs, batch)
        gradients, leaves = loss_gradient(terms), jax.tree.leaves_with_path(forward.output)
        shown = forward.activations | {f"model{jax.tree_util.keystr(k)}": x for k, x in leaves}
        self._layers = list(shown)
        activations = [thinned(x).astype(np.float32) for x in shown.values()]
        output = forward.output if isinstance(forward.output, jax.Array) else None
        state = self.step.update(state, step_inputs, gradients, forward.statistics)
        return state, (activations, output, forward.result["loss"], gradients)

    def exact_update(self, state: TrainState, step_inputs: StepInputs, gradients: Arrays) -> Arrays:
        """Returns the parameters after an update with these gradients, computed on the host."""
        with on_host():
            unscaled = state._replace(loss_scale=None)
            after = self._update(unscaled, step_inputs, gradients, state.weights.statistics)
        return jax.device_get(after.weights.params)

    def observe(self, state: TrainState, batches: Batches, step: int) -> Observation:
        """Takes one step from a state, which may come from another device or precision."""
        while True:
            self.program.write(state._replace(loss_scale=self._loss_scale))
            outputs = self.program.run(*batches.chunk(range(step, step + 1)))
            before, after = self._loss_scale, self.program.read()
            self._loss_scale = after.loss_scale
            # An overflow in fp16 is no mismatch: training would go on with a smaller scale too.
            if before is None or after.loss_scale.value >= before.value:
                break
        activations, output, loss, gradients = jax.tree.map(lambda x: x[0], outputs)
        return Observation(
            dict(zip(self._layers, activations, strict=True)),
            len(jax.tree.leaves(batches.first(step)[1])[0]) // self.step.replicas.count,
            None if output is None else output.reshape(-1, *output.shape[2:]),
            reduce_terms(loss, 1)[0],
            {name: x[0] for name, x in gradients.items()},
            after,
        )


def thinned(output: jax.Array) -> jax.Array:
    """Returns every nth value of each example, if the output is large.

    The stride n is coprime with the example's size, so that it favours no channel or edge.
    """
    size = math.prod(output.shape[1:])
    if size <= _MOST_VALUES:
        return output
    stride = next(n for n in itertools.count(-(-size // _MOST_VALUES)) if math.gcd(n, size) == 1)
    return jax.lax.slice_in_dim(output.reshape(-1, size), 0, size, stride, axis=1)
