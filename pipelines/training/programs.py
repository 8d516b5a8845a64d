"""Steps that are loaded on a target, and that one trial of a sweep can pass on to the next."""

import time
from functools import cached_property

import jax
import numpy as np

from ropeway.devices.sharding.layout import Resident
from ropeway.devices.target import Program, Signature, Target, state_in_place
from ropeway.pipelines.training.batches import Batches
from ropeway.pipelines.training.state import Arrays, TrainState, Weights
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
        self.shapes: TrainState = signature.state
        self._frozen: Arrays = {}  # on the host, once they have been asked for
        super().__init__(target.load(step, signature))

    def start(self, state: TrainState) -> None:
        """Gives the target a state to go on from."""
        self.compile()
        zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), self.shapes.gradients)
        self._frozen = {}
        self.program.write(state._replace(gradients=zeros))

    def read(self) -> TrainState:
        """A copy of the state between two steps, when no gradients are waiting."""
        return self.program.read()._replace(gradients=None)

    def eval_weights(self) -> Weights:
        """The weights to validate, left on the target. They are valid until the next step."""
        state = state_in_place(self.program)._replace(gradients=None)
        if self._computes_eval_weights:
            state = jax.tree.map(lambda x: x.fetch() if isinstance(x, Resident) else x, state)
        return self.step.eval_weights(state)

    def fetched(self, weights: Weights) -> Weights:
        """A lasting copy of `eval_weights` on the host. What is frozen is fetched only once."""
        frozen = self.step.trainable.frozen
        if not self._frozen:
            self._frozen = {k: np.asarray(x) for k, x in weights.arrays.items() if k in frozen}
        changing = jax.tree.map(np.array, self.step.trainable.of(weights.arrays))
        return weights.filled(self._frozen | changing)

    @cached_property
    def _computes_eval_weights(self) -> bool:
        """As a schedule-free optimizer does. Other optimizers' are arrays of the state."""
        jaxpr = jax.make_jaxpr(self.step.eval_weights)(self.shapes)
        return bool(jaxpr.eqns)
