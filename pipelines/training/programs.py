"""Steps that are loaded on a target. A sweep's trials reuse them, and so compile only once."""

import time
from functools import cached_property, partial

import jax
import numpy as np

from ropeway.devices.shapes import ForAnyShape
from ropeway.devices.sharding.layout import Resident
from ropeway.devices.target import Program, Signature, Target, state_in_place
from ropeway.pipelines.system import array_files
from ropeway.pipelines.system.array_files import IN_MEMORY, Staging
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
    """A `TrainStep` that is loaded on a target."""

    def __init__(
        self, target: Target, step: TrainStep, batches: Batches, max_steps: int | None = None
    ) -> None:
        self.step = step
        step_inputs, batch = batches.first(batches.largest())
        shapes = step.with_accumulators(step.state_shapes(), step_inputs, batch)
        signature = Signature.of(shapes, step_inputs, batch, max_steps, batches.microbatches)
        self.shapes: TrainState = signature.state
        self._frozen: Arrays = {}  # as they were given, so that they need never be copied back
        self.staging = IN_MEMORY
        load = partial(ForAnyShape, target) if batches.shaping else target.load
        super().__init__(load(step, signature))

    def compile_for(self, batches: Batches, start: int) -> float:
        """Compiles the step for the batches from `start` on, and returns the seconds taken."""
        seconds, started = self.compile(), time.perf_counter()
        if not isinstance(self.program, ForAnyShape):
            return seconds
        for step in batches.one_of_each_shape(start):
            self.program.compile_for(batches.first(step)[1])
        return seconds + time.perf_counter() - started

    def start(self, state: TrainState, staging: Staging = IN_MEMORY) -> None:
        """Compiles the program, and writes the state to train from to the target.

        Copies of the state that come back to the host are kept in `staging`.
        """
        self.compile()
        zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), self.shapes.gradients)
        self._frozen = {
            k: x for k, x in state.weights.arrays.items() if k in self.step.trainable.frozen
        }
        self.staging, held = staging, held_arrays(self.step.teachers)
        self.program.write(state._replace(gradients=zeros, teachers=held))
        array_files.release()

    def read(self) -> TrainState:
        """Returns a host copy of the state. Accumulators are zero between steps, and left out."""
        if not (self._frozen or self.staging.folder):
            return self.program.read()._replace(gradients=None)
        state = state_in_place(self.program)
        optimizer, loss_scale = self.staging.copied((state.optimizer, state.loss_scale))
        average, held = (
            state.average and self.to_host(state.average),
            held_arrays(self.step.teachers),
        )
        return TrainState(self.to_host(state.weights), optimizer, loss_scale, average, None, held)

    def eval_weights(self) -> Weights:
        """Returns the weights to validate. They stay on the target, valid until the next step."""
        state = state_in_place(self.program)._replace(gradients=None)
        if self._computes_eval_weights:
            state = jax.tree.map(lambda x: x.fetch() if isinstance(x, Resident) else x, state)
        return self.step.eval_weights(state)

    def to_host(self, weights: Weights) -> Weights:
        """Copies the result of `eval_weights` to the host, apart from the frozen arrays."""
        array_files.require_unchanged(self._frozen.values())
        changing = {name: x for name, x in weights.arrays.items() if name not in self._frozen}
        return weights.with_values(self._frozen | self.staging.copied(changing))

    @cached_property
    def _computes_eval_weights(self) -> bool:
        """Whether the evaluation weights need arithmetic, as a schedule-free optimizer's do.

        With other optimizers, they are arrays that the state already holds.
        """
        jaxpr = jax.make_jaxpr(self.step.eval_weights)(self.shapes)
        return bool(jaxpr.eqns)
