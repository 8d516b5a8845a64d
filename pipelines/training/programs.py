"""Steps that are loaded on a target, and that one trial of a sweep can pass on to the next."""

import time

import jax
import numpy as np

from ropeway.devices.target import Program, Signature, Target
from ropeway.pipelines.training.batches import Batches
from ropeway.pipelines.training.state import TrainState
from ropeway.pipelines.training.step import TrainStep


class Loaded:
    """A traced program, which is compiled at most once."""

    def __init__(self, program: Program) -> None:
        self.program, self.is_compiled = program, False

    def compile(self) -> float:
        """Returns the seconds that it took."""
        if self.is_compiled:
            return 0.0
        started = time.perf_counter()
        self.program.compile()
        self.is_compiled = True
        return time.perf_counter() - started


class Trainer(Loaded):
    """A training step on a target, for batches of one shape."""

    def __init__(
        self, target: Target, step: TrainStep, batches: Batches, max_steps: int | None = None
    ) -> None:
        self.step, (now, batch) = step, batches.first()
        shapes = step.with_accumulators(step.state_shapes(), now, batch)
        signature = Signature.of(shapes, now, batch, max_steps, batches.microbatches)
        self._accumulators = signature.state.gradients
        super().__init__(target.load(step, signature))

    def start(self, state: TrainState) -> None:
        """Gives the target a state to go on from."""
        self.compile()
        zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), self._accumulators)
        self.program.write(state._replace(gradients=zeros))

    def read(self) -> TrainState:
        """A copy of the state between two steps, when no gradients are waiting."""
        return self.program.read()._replace(gradients=None)
