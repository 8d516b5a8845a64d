"""Loads an experiment's training step, evaluation and prediction on a target."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from ropeway.devices.replicas import Replicas
from ropeway.devices.target import Target, require_precision
from ropeway.pipelines.assembly.batching import (
    make_batches,
    make_trimming,
    packs,
)
from ropeway.pipelines.assembly.division import needs_whole_batches, require_exact
from ropeway.pipelines.assembly.experiment import Assembly
from ropeway.pipelines.assembly.factories import (
    make_metrics,
    make_schedule,
)
from ropeway.pipelines.assembly.footprint import Footprint
from ropeway.pipelines.assembly.steps import make_step
from ropeway.pipelines.data.packing import PackedSplit
from ropeway.pipelines.training.batches import Batches
from ropeway.pipelines.training.evaluation import Evaluator, Predictor, Scorer
from ropeway.pipelines.training.programs import Trainer
from ropeway.pipelines.training.state import Arrays, TrainState
from ropeway.pipelines.training.step import TrainStep

Loadable = TypeVar("Loadable")


@dataclass(frozen=True, eq=False)
class Programs:
    """An experiment on a target. A program is traced once for all the trials that can share it."""

    assembly: Assembly
    target: Target

    def batches(self) -> Batches:
        """Returns the training batches, which read only this host's rows."""
        return make_batches(self.assembly, self.target)

    def step(self) -> TrainStep:
        """Returns the training step, for the target's replicas and kernels."""
        assembly, info = self.assembly, self.target.info
        experiment = assembly.experiment
        schedule = make_schedule(experiment.schedule, self.batches().total_steps)
        replicas = Replicas(
            info.replicas, experiment.train.accumulate, are_sharded=bool(info.sharding)
        )
        step = make_step(assembly, schedule, replicas, info.rewrite)
        check = partial(require_exact, assembly, info.replicas)
        assembly.cached("networks", ("exact", info.replicas), check)
        return step

    def footprint(self) -> Footprint:
        """Estimates the memory for training from shapes alone, without compiling anything."""
        assembly = self.assembly

        def shapes() -> tuple[TrainState, Arrays]:
            step = self.step()
            return step.state_shapes(), step.trainable.select(assembly.network.shapes.params)

        return self._footprint(*assembly.cached("networks", "state shapes", shapes))

    def trainer(self, max_steps: int | None = None) -> Trainer:
        """Returns the training step as a program."""
        batches = self.batches()

        def load() -> Trainer:
            self.footprint().require_room()
            return Trainer(self.target, self.step(), batches, max_steps)

        return self.loaded(("train", max_steps), load)

    def evaluator(self) -> Evaluator:
        """Returns the program that computes the task's losses for a split."""
        assembly, replicas = self.assembly, self.target.info.replicas

        def load() -> Evaluator:
            split, size = assembly.data.train, assembly.experiment.train.microbatch_size
            is_whole, length = needs_whole_batches(assembly, replicas), None
            if packs(assembly) and not is_whole:
                own = math.ceil(size / replicas)
                length = PackedSplit.length_for(split, own)
                size = replicas * max(1, int(own * split.lengths.mean() / length))
            return Evaluator(
                assembly.task,
                self.target,
                assembly.network,
                split,
                size,
                lesson=assembly.lesson,
                is_whole=is_whole,
                packed_length=length,
                trimming=make_trimming(assembly),
            )

        return self.loaded(("evaluate", json.dumps(assembly.calibration)), load)

    def predictor(self, max_steps: int | None = None) -> Predictor:
        """Returns the program that computes the task's predictions for a split."""
        assembly, size = self.assembly, self.assembly.experiment.train.microbatch_size

        def load() -> Predictor:
            given = assembly.task, self.target, assembly.network, assembly.data.train, size
            return Predictor(*given, max_steps, trimming=make_trimming(assembly))

        return self.loaded(("predict", max_steps, json.dumps(assembly.calibration)), load)

    def scorer(self) -> Scorer:
        """Returns the function that scores weights with the task's metrics and the user's."""
        own = make_metrics(self.assembly.experiment, self.assembly.data.source)
        scorer = Scorer(self.assembly.task, self.evaluator(), self.predictor, own)
        if own:
            self.predictor()  # so that a task which cannot predict is refused before it trains
        return scorer

    def loaded(self, name: object, load: Callable[[], Loadable]) -> Loadable:
        """Calls `load` to put a program on the target, after checking that the weights fit.

        An earlier job's program is reused if that job differs only in run-time values.
        """
        assembly = self.assembly
        require_precision(self.target, assembly.experiment.train.precision)
        self._footprint(TrainState(assembly.network.shapes, (), None, None)).require_room()
        key = name, id(self.target), *assembly.data.train.examples.known
        return assembly.cached("programs", key, load)

    def _footprint(self, state: TrainState, *gradients: Arrays) -> Footprint:
        # Making the summary explains a mistake in the shapes better than a program's trace would.
        experiment, summary = self.assembly.experiment, self.assembly.summary
        return Footprint.from_shapes(experiment, self.target.info, summary, state, *gradients)
