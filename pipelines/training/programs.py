"""The two programs that a training run needs, which one trial of a sweep passes on to the next."""

import time

from ropeway.devices.target import Target
from ropeway.pipelines.keeping import kept
from ropeway.pipelines.training.setup import Setup


class Programs:
    def __init__(self, setup: Setup, target: Target) -> None:
        self.step = setup.step_for(target)
        self.train = target.load(self.step, setup.feed.signature(self.step.state_shapes()))
        self.evaluate = setup.evaluator_on(target)
        self._is_compiled = False

    @classmethod
    def shared(cls, setup: Setup, target: Target) -> "Programs":
        return kept("programs", setup.program_key, lambda: cls(setup, target))

    def compile(self) -> float:
        """Returns the seconds that it took."""
        if self._is_compiled:
            return 0.0
        started = time.perf_counter()
        self.train.compile()
        self.evaluate.program.compile()
        self._is_compiled = True
        return time.perf_counter() - started
