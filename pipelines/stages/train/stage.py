"""The stage that checks an experiment, and then connects its training loop to a tracked run."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import ClassVar

import numpy as np

from ropeway.arguments import parameters_of
from ropeway.conf.build import bind, bind_fully, instantiate, is_partial
from ropeway.conf.schema import Component, Experiment
from ropeway.devices.hosts.rendezvous import Hosts
from ropeway.devices.memory import bytes_text
from ropeway.devices.target import Target, peak_bytes
from ropeway.errors import Diverged, UserError, suggest
from ropeway.pipelines.assembly.factories import make_early_stopping, make_plateau
from ropeway.pipelines.assembly.fingerprint import step_fingerprint
from ropeway.pipelines.assembly.footprint import Footprint, out_of_memory_explained
from ropeway.pipelines.assembly.frozen import FrozenEncoders
from ropeway.pipelines.assembly.importing import GRAPH_FILE, GRAPH_TAG
from ropeway.pipelines.assembly.programs import Programs
from ropeway.pipelines.data.splits import Split
from ropeway.pipelines.reports import terminal
from ropeway.pipelines.serving import package
from ropeway.pipelines.stages import reports
from ropeway.pipelines.stages.edits import STEP_TAG, require_same_step
from ropeway.pipelines.stages.loading import assemble, inherited_calibration, require_same_teachers
from ropeway.pipelines.stages.reports import rivals
from ropeway.pipelines.stages.reports.inputs import (
    warn_of_giveaways,
    warn_of_the_splits,
    warn_of_the_text,
)
from ropeway.pipelines.stages.stage import Pruner
from ropeway.pipelines.stages.train import finishing
from ropeway.pipelines.stages.train.divergence import with_nans_traced
from ropeway.pipelines.stages.train.progress import show_progress
from ropeway.pipelines.stages.train.recorder import Recorder, pruning_callback
from ropeway.pipelines.stages.train.resuming import (
    check_new_length,
    checkpoint_to_resume,
    require_same_length,
)
from ropeway.pipelines.stages.train.saving import Saver, writer_for
from ropeway.pipelines.stages.train.task_guard import TaskGuard
from ropeway.pipelines.system.array_files import Staging
from ropeway.pipelines.system.cache import Cache
from ropeway.pipelines.system.interrupts import deferred
from ropeway.pipelines.tasks.calibration import fewest_examples
from ropeway.pipelines.tasks.regression import Regression
from ropeway.pipelines.tasks.task import Task
from ropeway.pipelines.tracking.run import Run
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.tracking.stored import PLACES_TAG, StoredRun
from ropeway.pipelines.trained import weights_file
from ropeway.pipelines.training import feeding, loop
from ropeway.pipelines.training.events import Callback, Event, Settled, Validated
from ropeway.pipelines.training.state import Arrays, Weights


class Train:
    """The stage that trains a model."""

    outputs: ClassVar = {"weights": weights_file.FILE_NAME, "model": package.FOLDER}

    def __init__(
        self,
        *,
        experiment: Experiment,
        callbacks: Mapping[str, Component],
        target: Target,
        store: Store,
        cache: Cache,
        hosts: Hosts,
        resumes: StoredRun | None,
        pruner: Pruner | None,
    ) -> None:
        assembly = assemble(experiment, store, cache, resumes=resumes)
        hosts.require_alike("data", assembly.data.part_hashes)
        if not experiment.debug.overfit:
            assembly.held_out.require_unseen("val", "test")
        self._frozen = FrozenEncoders.of(assembly)
        self.assembly = assembly = self._frozen.assembly
        self._target, self._callbacks, self._pruner = target, callbacks, pruner
        self._tracking = store.tracking
        self._programs = programs = Programs(assembly, target)
        self.batches, train = programs.batches(), experiment.train
        self._plateau = make_plateau(experiment.schedule, assembly.goal)
        if (train.patience or self._plateau) and not assembly.data.val:
            setting = "train.patience" if train.patience else "schedule=plateau"
            raise UserError(f"{setting} needs validation data. Raise dataset.val_fraction.")
        if train.data_on_device and (obstacle := feeding.obstacle(self.batches, target)):
            raise UserError(f"train.data_on_device=true needs {obstacle}. Unset it.")
        self._calibration = inherited_calibration(assembly, store, cache)
        if not (self._calibration or experiment.debug.quick or experiment.debug.overfit):
            _check_interval(assembly.task, assembly.data.val)
        for name, callback in callbacks.items():
            check_settings = bind if is_partial(callback) else bind_fully
            check_settings(callback, f"callbacks.{name}", run=None)
        self.plan = reports.plan_of(assembly, target.info.replicas)
        self.trainer, self.scorer = programs.trainer(), programs.scorer()
        self._checkpoint = None
        if resumes:
            require_same_teachers(assembly, resumes)
            if "edits" not in store.tracking.trust:
                require_same_step(assembly, store, resumes)
            step, total = self.trainer.step, self.batches.total_steps
            if {"step", "total_steps"} & parameters_of(assembly.task.losses).keys():
                require_same_length(resumes, total)
            self._checkpoint = checkpoint_to_resume(
                store, resumes, step.state_shapes(), assembly.start.base, assembly.data, total
            )
            self.plan |= check_new_length(resumes, experiment.schedule, step.schedule, total)
        self._first_step = self._checkpoint.progress.step if self._checkpoint else 0
        hosts.require_alike("checkpoint", {"step": self._first_step})
        self.plan |= self._plan_of_steps(is_resumed=resumes is not None)

    @cached_property
    def footprint(self) -> Footprint:
        """The memory that training takes. Asking for it may compile the step."""
        peak = peak_bytes(self.trainer.program)
        return self._programs.footprint().with_peak(peak)

    def run(self, run: Run) -> dict[str, float]:
        with rivals.fitting(self._frozen.plain) as rivals_outputs:
            self._prepare(run)
            with out_of_memory_explained(
                self.assembly.experiment, self._target.info, self.footprint
            ):
                return self._train_and_test(run, rivals_outputs)

    def _prepare(self, run: Run) -> None:
        """Records what is going to be trained, and compiles it."""
        assembly, trainer, info = self.assembly, self.trainer, self._target.info
        earlier = run.resumes and run.resumes.tags.get(PLACES_TAG)
        place = f"{info.name} ×{info.replicas} from step {self._first_step}"
        if graph := assembly.blueprint.graph:
            with run.artifact(GRAPH_FILE) as file:
                file.write_text(graph.model_dump_json(), encoding="utf-8")
            run.tags({GRAPH_TAG: graph.sha256})
        run.tags(
            {
                "resumable": "true",
                STEP_TAG: step_fingerprint(assembly),
                "train.total_steps": self.batches.total_steps,
                PLACES_TAG: f"{earlier}; {place}" if earlier else place,
            }
        )
        reports.describe_inputs(run, assembly)
        warn_of_the_splits(run, assembly)
        warn_of_giveaways(run, assembly.data)
        warn_of_the_text(assembly.data, "train", "test")
        seconds = trainer.compile_for(self.batches, self._first_step)
        run.metrics({"perf/compile_seconds": seconds + self.scorer.evaluator.compile()})
        reports.describe_program(run, trainer.program)
        terminal.show_facts({"Memory": self.footprint.describe()})
        run.metrics({"perf/state_bytes_per_device": self.footprint.state})
        self.footprint.require_room()

    def _train_and_test(self, run: Run, rivals_outputs: Callable[[], Arrays]) -> dict[str, float]:
        assembly, trainer = self.assembly, self.trainer
        start, train = self._checkpoint, assembly.experiment.train
        # A state that is too large for one device may well be too large for the host.
        staging = Staging(run.journal.folder if self._target.info.sharding else None)
        state = (
            start.state if start else trainer.step.initial_state(assembly.weights(staging), staging)
        )
        if self._frozen.paths:
            terminal.say("Running the frozen layers on every example.")
            self._frozen.compute(self._target, state.weights)
        trainer.start(state, staging)
        del state
        progress = start.progress if start else loop.Progress()
        with (
            writer_for(
                run, self._tracking, trainer, self._target.info, assembly.start.base
            ) as writer,
            Saver(writer, trainer, progress, train) as saver,
        ):
            try:
                speeds = self._train(run, progress, saver)
                given = progress, speeds, rivals_outputs, self._calibration
                return finishing.test_and_store(run, self._frozen, self._target, *given)
            except Diverged as error:
                run.tags({"diverged_at": error.step})
                raise

    def _plan_of_steps(self, *, is_resumed: bool) -> dict[str, str]:
        batches = self.batches
        epochs = batches.total_steps / batches.steps_per_epoch
        length = f"{batches.total_steps:,} steps ({epochs:.3g} epoch{'s' * (epochs != 1)})"
        plan = {"optimizer": f"lr {batches.lr:g}, batch {batches.batch_size}, {length}"}
        if batches.shaping:
            plan["batches"] = batches.shaping.describe()
        if paths := self._frozen.paths:
            plan["frozen"] = f"the output of {', '.join(paths)} is computed once for each example"
        if traffic := self.trainer.program.traffic:
            template = (
                "{host_bytes_per_step:,} bytes from the host; collectives: "
                "{collectives_per_step}, with {collective_bytes_per_step:,} bytes"
            )
            if "operators_per_step" in traffic:
                template = "{operators_per_step:,} operators; " + template
            plan["each step"] = template.format_map(traffic)
        return plan | ({"resuming": f"after step {self._first_step:,}"} if is_resumed else {})

    def _train(self, run: Run, progress: loop.Progress, saver: Saver) -> dict[str, float]:
        """Runs the loop to its end, and returns the metrics of its speed."""
        batches, train = self.batches, self.assembly.experiment.train
        goal = self.assembly.goal
        recorder = Recorder(run, batches, self.assembly.task.units)
        guard = TaskGuard(self.assembly) if self._callbacks else None
        custom = [instantiate(x, f"callbacks.{k}", run=run) for k, x in self._callbacks.items()]
        # A user's callback may stop training at any logged step, so chunks must end at those steps.
        pauses = train.checkpoint_every, train.log_every if custom else None
        traces_nans = self.assembly.experiment.debug.nans
        events = loop.train(
            self.trainer,
            batches,
            progress,
            self._validation(),
            log_every=train.log_every,
            pauses=(1,) if traces_nans else pauses,
            feed=self._feed(),
        )
        if traces_nans:
            events = with_nans_traced(
                events, self.trainer, batches, self.assembly.data.val, self.assembly.lesson
            )
        with show_progress(batches, goal, progress.step) as display, deferred() as deferral:
            preview = partial(self._preview, run)
            callbacks: list[Callback] = [recorder, display, preview, *custom]
            if guard:
                callbacks.append(guard)
            if self._pruner:
                callbacks.append(pruning_callback(run, goal.monitor, batches, self._pruner))
            for event in events:
                for callback in callbacks:
                    asks_to_stop = callback(event) == True  # noqa: E712 (NumPy has its own True)
                    progress.stopped |= bool(asks_to_stop)
                if isinstance(event, Settled):
                    saver.save_if_due(deferral.signal_number)
            saver.save()
        if progress.step < batches.total_steps:
            terminal.say(f"Stopped early, after step {progress.step:,}.")
            run.tags({"stopped_early_at": progress.step})
        if remark := recorder.remark_on_waiting():
            terminal.say(remark)
        return recorder.summary()

    def _feed(self) -> feeding.Feed:
        wish, needed = self.assembly.experiment.train.data_on_device, self.footprint.total
        feed, held = feeding.choose(self.batches, self._target, self.trainer.program, needed, wish)
        if held:
            size = bytes_text(held)
            terminal.show_facts({"Data": f"each device holds the training split, in {size} more"})
        return feed

    def _preview(self, run: Run, event: Event) -> None:
        assembly, trainer = self.assembly, self.trainer
        if isinstance(event, Validated) and type(assembly.task).preview is not Task.preview:
            model = assembly.network.bound(trainer.eval_weights(), self._target.info.jit_rewrite)
            assembly.task.preview(run, event.step, assembly.data.val, model)

    def _validation(self) -> loop.Validation | None:
        """Returns how and when the loop validates, or None without a validation split."""
        train = self.assembly.experiment.train
        goal, split = self.assembly.goal, self.assembly.data.val

        def score(weights: Weights) -> dict[str, float]:
            if goal.monitor not in (scores := self.scorer(weights, split)):
                raise UserError(
                    f"The task lists {goal.monitor} in its directions, and does not compute it. "
                    f"{suggest(goal.monitor, scores)}"
                )
            return scores

        rule = make_early_stopping(train, self.assembly.task, goal)
        every = train.validate_every or self.batches.steps_per_epoch
        given = self.assembly.pretrained
        # An earlier run's model competes too, so that further training never makes it worse.
        at_start = train.validate_first or bool(
            given and given.is_ours and not self.assembly.start.has_new_head
        )
        return loop.Validation(score, every, rule, at_start, self._plateau) if split else None


def _check_interval(task: Task, validation: Split) -> None:
    """Refuses `task.interval` if the validation split is too small to measure it on."""
    if not (isinstance(task, Regression) and task.interval):
        return
    if (count := np.count_nonzero(validation.weights)) < (fewest := fewest_examples(task.interval)):
        raise UserError(
            f"task.interval={task.interval:g} needs {fewest:,} validation examples, and there are "
            f"{count:,}. Lower it, or raise dataset.val_fraction."
        )
