"""Train, test the best weights, and keep them."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

from ropeway.conf.build import bind_fully, build
from ropeway.conf.schema import Component, Experiment
from ropeway.devices.hosts.roll import Hosts
from ropeway.devices.target import Target
from ropeway.errors import Diverged, UserError
from ropeway.pipelines import terminal
from ropeway.pipelines.data.duplicates import leaked
from ropeway.pipelines.interrupts import deferred
from ropeway.pipelines.serving import package
from ropeway.pipelines.stages import reports
from ropeway.pipelines.stages.loading import load_setup
from ropeway.pipelines.stages.progress import show_progress
from ropeway.pipelines.stages.recorder import Recorder, pruning
from ropeway.pipelines.stages.saving import Saver, check_same_data, newest_checkpoint
from ropeway.pipelines.stages.stage import Pruner
from ropeway.pipelines.tracking.run import Run
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.tracking.stored import PLACES_TAG, StoredRun
from ropeway.pipelines.training import loop, weights_file
from ropeway.pipelines.training.checkpoints import Checkpoint
from ropeway.pipelines.training.events import Callback, Settled
from ropeway.pipelines.training.metrics import Scorer
from ropeway.pipelines.training.programs import Programs
from ropeway.pipelines.training.selection import Selection
from ropeway.pipelines.training.state import Weights


class Train:
    outputs: ClassVar = {"weights": weights_file.FILE_NAME, "model": package.FOLDER}

    def __init__(
        self,
        *,
        experiment: Experiment,
        callbacks: Mapping[str, Component],
        target: Target,
        store: Store,
        hosts: Hosts,
        resumes: StoredRun | None,
        pruner: Pruner | None,
    ) -> None:
        train = experiment.train
        self.setup = setup = load_setup(experiment, store).sharing(target)
        hosts.require_alike("data", setup.data.part_hashes)
        self._info = target.info
        self.data, self.feed, self.replicas = setup.data, setup.feed, target.info.replicas
        if train.patience and not self.data.val:
            raise UserError("train.patience needs validation data. Raise dataset.val_fraction.")
        self._programs = programs = Programs.shared(setup, target)
        self.step, self.program, self.evaluate = programs.step, programs.train, programs.evaluate
        self.network = setup.network
        self.score, self.selection = Scorer(experiment.metrics), Selection(experiment)
        self.pruner = pruner
        self.callbacks = callbacks
        for name, callback in callbacks.items():
            bind_fully(callback, f"callbacks.{name}", run=None)
        self.checkpoint = self._checkpoint_of(store, resumes) if resumes else None
        epochs = self.feed.total_steps / self.feed.steps_per_epoch
        length = f"{self.feed.total_steps:,} steps ({epochs:.3g} epoch{'s' * (epochs != 1)})"
        self.plan = setup.describe()
        self.plan["optimizer"] = (
            f"lr {experiment.optimizer.lr:g}, batch {train.batch_size}, {length}"
        )
        if traffic := self.program.traffic:
            self.plan["each step"] = (
                "{host_bytes_per_step:,} bytes from the host; collectives: "
                "{collectives_per_step}, with {collective_bytes_per_step:,} bytes"
            ).format_map(traffic)
        self.first_step = self.checkpoint.position.step if self.checkpoint else 0
        hosts.require_alike("checkpoint", {"step": self.first_step})
        if resumes:
            self.plan["resuming"] = f"after step {self.first_step:,}"
        self._place = f"{target.info.name} ×{self.replicas} from step {self.first_step}"

    def _checkpoint_of(self, store: Store, run: StoredRun) -> Checkpoint | None:
        check_same_data(run, self.data.part_hashes)
        checkpoint = newest_checkpoint(store, run, self.step.state_shapes())
        total = self.feed.total_steps
        if checkpoint and checkpoint.position.step + (run.status == "FINISHED") > total:
            raise UserError(
                f"{run} has taken {checkpoint.position.step:,} steps, and would end at {total:,}. "
                "Raise train.epochs or train.steps."
            )
        return checkpoint

    def run(self, run: Run) -> dict[str, float]:
        places = [run.resumes.tags.get(PLACES_TAG)] if run.resumes else []
        run.tags(
            {
                "resumable": "true",
                "train.total_steps": self.feed.total_steps,
                PLACES_TAG: "; ".join(filter(None, [*places, self._place])),
            }
        )
        reports.describe_inputs(run, self.setup)
        self._warn_of_the_splits(run)
        run.metrics({"perf/compile_seconds": self._programs.compile()})
        reports.describe_program(run, self.program)

        start = self.checkpoint or Checkpoint(
            self.step.initial_state(self.setup.weights()), loop.Position()
        )
        self.program.write(start.state)
        saver = Saver(run, self.program, start.position, self.feed.train, writes=self._info.leads)
        with saver:
            try:
                recorder = self._train(run, start.position, saver)
                return self._test_and_keep(run, start.position, recorder)
            except Diverged as error:
                run.tags({"diverged_at": error.step})
                raise

    def _warn_of_the_splits(self, run: Run) -> None:
        if count := leaked(self.data, "test"):
            run.tags({"data.test_examples_in_train": count})
            terminal.warn(
                f"{count:,} of the {len(self.data.test):,} test examples also stand in the "
                "training set, which flatters the test scores. pipeline=audit lists them."
            )
        settings = self.setup.experiment.dataset
        for name, fraction in ("val", settings.val_fraction), ("test", settings.test_fraction):
            if fraction and name not in self.data.source.parts and not self.data.splits[name]:
                terminal.warn(
                    f"No example fell into the {name} split. Raise dataset.{name}_fraction."
                )

    def _test_and_keep(
        self, run: Run, position: loop.Position, recorder: Recorder
    ) -> dict[str, float]:
        weights = self._kept_weights(run, position)
        results = recorder.summary()
        if position.best:
            results |= {f"best/val/{name}": score for name, score in position.best.scores.items()}
        if self.data.test:
            predictions = self.evaluate(weights, self.data.test)
            scores = self.score(predictions)
            loop.require_finite(scores["loss"], "The test loss", position.step)
            results |= reports.report_split(run, "test", self.data, predictions, scores)
        run.metrics(results, position.step)
        with run.artifact(weights_file.FILE_NAME) as file:
            weights_file.save(file, self.network, weights)
        run.tags({"weights.sha256": weights_file.sha256(weights)})
        self._package(run, file)
        reports.draw_curves(run, position.best.step if position.best else None)
        return results

    def _package(self, run: Run, weights: Path) -> None:
        try:
            with run.artifact(package.FOLDER) as folder:
                package.write(folder, self.network, weights)
        except (ValueError, NotImplementedError) as error:  # such as a model that calls the host
            run.tags({"model.error": error})
            terminal.warn(f"JAX cannot export this model, so only its weights are kept: {error}")

    def _train(self, run: Run, position: loop.Position, saver: Saver) -> Recorder:
        def validate(weights: Weights) -> dict[str, float]:
            return self.score(self.evaluate(weights, self.data.val))

        recorder = Recorder(run, self.feed.train.batch_size)
        own = [
            build(callback, f"callbacks.{name}", run=run)
            for name, callback in self.callbacks.items()
        ]
        events = loop.train(
            self.program, self.feed, position, self.selection, validate if self.data.val else None
        )
        with show_progress(self.feed, position.step) as progress, deferred() as deferral:
            callbacks: list[Callback] = [recorder, progress, *own]
            if self.pruner:
                callbacks.append(pruning(run, self.feed, self.pruner))
            for event in events:
                for callback in callbacks:
                    position.stopped |= callback(event) in (True,)  # or NumPy's own
                if isinstance(event, Settled):
                    saver.save_if_due(deferral.signal_number)
            saver.save()
        if position.step < self.feed.total_steps:
            terminal.say(f"Stopped early, after step {position.step:,}.")
            run.tags({"stopped_early_at": position.step})
        return recorder

    def _kept_weights(self, run: Run, position: loop.Position) -> Weights:
        last = self.program.read().result
        if not weights_file.is_finite(last):
            loop.require_finite(math.nan, "A weight", position.step)
        if self.replicas > 1:
            self._compare_replicas(run)
        run.tags({"weights.step": position.best.step if position.best else position.step})
        if position.best is None:
            return last
        terminal.say(
            f"Keeping the weights of step {position.best.step:,}, "
            f"the best by val/{self.feed.train.monitor}."
        )
        return position.best.weights

    def _compare_replicas(self, run: Run) -> None:
        own = (self.program.read(index).result for index in range(len(self._info.own_replicas)))
        # As numbers, which is all that the hosts of a job can compare.
        marks = [int(weights_file.sha256(weights)[:15], 16) for weights in own]
        largest, negated_smallest = self.program.agree(max(marks), -min(marks))
        identical = largest == -negated_smallest
        run.tags({"parallel.replicas_identical": str(identical).lower()})
        if identical:
            terminal.say(f"The {self.replicas} replicas hold identical weights.")
        else:
            terminal.warn("The replicas' weights differ. The first replica's are kept.")
