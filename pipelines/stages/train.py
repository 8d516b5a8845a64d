"""Train, test the best weights, and keep them."""

import time
from collections.abc import Mapping

from ropeway.conf.build import bind, bind_fully, build
from ropeway.conf.schema import (
    Component,
    DatasetConfig,
    MetricConfig,
    OptimizerConfig,
    ScheduleConfig,
    TrainConfig,
)
from ropeway.devices.replicas import Replicas
from ropeway.devices.target import Target, require
from ropeway.errors import RunFailed, UserError
from ropeway.pipelines import terminal
from ropeway.pipelines.data.preprocessing import fit_preprocessing
from ropeway.pipelines.data.splits import load_dataset
from ropeway.pipelines.stages import reports
from ropeway.pipelines.stages.progress import show_progress
from ropeway.pipelines.stages.recorder import Recorder
from ropeway.pipelines.tracking.run import Run
from ropeway.pipelines.training import loop, weights_file
from ropeway.pipelines.training.evaluation import Evaluator
from ropeway.pipelines.training.events import Callback
from ropeway.pipelines.training.feed import Feed
from ropeway.pipelines.training.metrics import Scorer
from ropeway.pipelines.training.network import Network
from ropeway.pipelines.training.schedules import make_schedule
from ropeway.pipelines.training.selection import Selection
from ropeway.pipelines.training.state import Weights
from ropeway.pipelines.training.step import TrainStep


class Train:
    def __init__(
        self,
        *,
        seed: int,
        train: TrainConfig,
        dataset: DatasetConfig,
        model: Component,
        optimizer: OptimizerConfig,
        schedule: ScheduleConfig,
        objective: Component,
        metrics: Mapping[str, MetricConfig],
        callbacks: Mapping[str, Component],
        target: Target,
    ) -> None:
        require(target, train.precision, f"train.precision={train.precision}")
        self.replicas = Replicas(target.info.replicas)
        self.data = load_dataset(dataset)
        if train.patience and not self.data.val:
            raise UserError(
                "train.patience needs validation data. Set dataset.val_fraction above 0."
            )
        self.feed = Feed(self.data.train, seed, train, optimizer)
        self.feed.check(self.replicas.count)
        preprocessing = fit_preprocessing(dataset, self.data)
        self.network = Network(model, preprocessing, self.data.source.class_names, train.precision)
        loss = bind(objective, "objective")
        rates = make_schedule(schedule, self.feed.total_steps)
        self.step = TrainStep(self.network, loss, optimizer, rates, self.replicas)
        self.program = target.load(self.step, self.feed.signature(self.step.state_shapes()))
        self.evaluate = Evaluator(target, self.network, loss, self.data.train, train.batch_size)
        self.score, self.selection = Scorer(metrics), Selection(train, metrics)
        self.callbacks = callbacks
        for name, callback in callbacks.items():
            bind_fully(callback, f"callbacks.{name}", run=None)
        epochs = self.feed.total_steps / self.feed.steps_per_epoch
        self.plan = {
            "dataset": self.data.describe(),
            "model": f"{self.network.parameter_count:,} parameters, {train.precision}",
            "optimizer": f"lr {optimizer.lr:g}, batch {train.batch_size}, "
            f"{self.feed.total_steps:,} steps ({epochs:.3g} epoch{'s' * (epochs != 1)})",
        }
        if traffic := self.program.traffic:
            self.plan["each step"] = (
                "{host_bytes_per_step:,} bytes from the host; collectives: "
                "{collectives_per_step}, with {collective_bytes_per_step:,} bytes"
            ).format_map(traffic)

    def run(self, run: Run) -> dict[str, float]:
        reports.describe_inputs(run, self.data, self.network)
        started = time.perf_counter()
        self.program.compile()
        self.evaluate.program.compile()
        run.metrics({"perf/compile_seconds": time.perf_counter() - started})
        reports.describe_program(run, self.program)

        position = loop.Position()
        self.program.write(self.step.initial_state(self.network.initial_weights(self.feed.seed)))
        recorder = self._train(run, position)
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
        reports.draw_curves(run, position.best.step if position.best else None)
        return results

    def _train(self, run: Run, position: loop.Position) -> Recorder:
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
        with show_progress(self.feed, position.step) as progress:
            callbacks: list[Callback] = [recorder, progress, *own]
            for event in events:
                for callback in callbacks:
                    position.stopped |= callback(event) is True
        if position.step < self.feed.total_steps:
            terminal.say(f"Stopped early, after step {position.step:,}.")
            run.tags({"stopped_early_at": position.step})
        return recorder

    def _kept_weights(self, run: Run, position: loop.Position) -> Weights:
        last = self.program.read().weights
        if not weights_file.is_finite(last):
            raise RunFailed(f"The weights became NaN at step {position.step}. Lower optimizer.lr.")
        if self.replicas.count > 1:
            others = (
                self.program.read(replica).weights for replica in range(1, self.replicas.count)
            )
            identical = set(map(weights_file.sha256, others)) == {weights_file.sha256(last)}
            run.tags({"parallel.replicas_identical": str(identical).lower()})
            if identical:
                terminal.say(f"The {self.replicas.count} replicas hold identical weights.")
            else:
                terminal.warn("The replicas' weights differ. The first replica's are kept.")
        run.tags({"weights.step": position.best.step if position.best else position.step})
        if position.best is None:
            return last
        terminal.say(
            f"Keeping the weights of step {position.best.step:,}, "
            f"the best by val/{self.feed.train.monitor}."
        )
        return position.best.weights
