"""Steps that are loaded on a target. A sweep's trials reuse them, and so compile only once."""

import time
from functools import cached_property

import jax
import numpy as np

from ropeway.devices.sharding.layout import Resident
from ropeway.devices.target import Program, Signature, Target, state_in_place
from ropeway.pipelines.training.batches import Batches
from ropeway.pipelines.training.state import Arrays, TrainState, Weights
from ropeway.pipelines.training.step import TrainStep
from ropeway.pipelines.training.teachers import held_arrays


class LoadedProgram:
    """The base of the classes that own a traced program. It compiles the program at most once."""

    def __init__(self, program: Program) -> None:
        self.program, self.is_compiled = program, False

    def compile(self) -> float:
        """Compiles the program unless it is compiled already, and returns the seconds taken."""
        if self.is_compiled:
            return 0.0
        started = time.perf_counter()
        self.program.compile()
        self.is_compiled = True
        return time.perf_counter() - started


class Trainer(LoadedProgram):
    """A `TrainStep` that is loaded on a target, for batches of one shape."""

    def __init__(
        self, target: Target, step: TrainStep, batches: Batches, max_steps: int | None = None
    ) -> None:
        self.step = step
        step_inputs, batch = batches.first()
        shapes = step.with_accumulators(step.state_shapes(), step_inputs, batch)
        signature = Signature.of(shapes, step_inputs, batch, max_steps, batches.microbatches)
        self.shapes: TrainState = signature.state
        self._frozen: Arrays = {}  # host copies of the frozen arrays, which `to_host` caches
        super().__init__(target.load(step, signature))

    def start(self, state: TrainState) -> None:
        """Compiles the program, and writes the state to train from to the target."""
        self.compile()
        zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), self.shapes.gradients)
        self._frozen = {}
        self.program.write(
            state._replace(gradients=zeros, teachers=held_arrays(self.step.teachers))
        )

    def read(self) -> TrainState:
        """Returns a host copy of the state. Accumulators are zero between steps, and left out."""
        return self.program.read()._replace(gradients=None)

    def eval_weights(self) -> Weights:
        """Returns the weights to validate. They stay on the target, valid until the next step."""
        state = state_in_place(self.program)._replace(gradients=None)
        if self._computes_eval_weights:
            state = jax.tree.map(lambda x: x.fetch() if isinstance(x, Resident) else x, state)
        return self.step.eval_weights(state)

    def to_host(self, weights: Weights) -> Weights:
        """Copies the result of `eval_weights` to the host. Frozen arrays are copied only once."""
        frozen = self.step.trainable.frozen
        if not self._frozen:
            self._frozen = {k: np.asarray(x) for k, x in weights.arrays.items() if k in frozen}
        changing = jax.tree.map(np.array, self.step.trainable.select(weights.arrays))
        return weights.with_values(self._frozen | changing)

    @cached_property
    def _computes_eval_weights(self) -> bool:
        """Whether the evaluation weights need arithmetic, as a schedule-free optimizer's do.

        With other optimizers, they are arrays that the state already holds.
        """
        jaxpr = jax.make_jaxpr(self.step.eval_weights)(self.shapes)
        return bool(jaxpr.eqns)
