"""Score a stored run's weights, with that run's own model and preprocessing."""

from collections.abc import Mapping
from typing import Literal

from ropeway.conf.build import bind
from ropeway.conf.schema import Component, DatasetConfig, MetricConfig, TrainConfig
from ropeway.devices.target import Target, require
from ropeway.errors import UserError
from ropeway.pipelines.data.splits import load_dataset
from ropeway.pipelines.stages import reports
from ropeway.pipelines.stages.stored_weights import check_fit, load_trained
from ropeway.pipelines.tracking.run import Run
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.training import weights_file
from ropeway.pipelines.training.evaluation import Evaluator
from ropeway.pipelines.training.metrics import Scorer


class Evaluate:
    def __init__(
        self,
        *,
        split: Literal["train", "val", "test"],
        from_run: str | None,
        train: TrainConfig,
        dataset: DatasetConfig,
        objective: Component,
        metrics: Mapping[str, MetricConfig],
        target: Target,
        store: Store,
    ) -> None:
        if from_run is None:
            raise UserError(
                "pipeline=evaluate needs weights. Add from_run=RUN, or from_run=latest."
            )
        require(target, train.precision, f"train.precision={train.precision}")
        source = store.find(from_run)
        self.trained = load_trained(store, source, train.precision)
        self.data, self.split = load_dataset(dataset), split
        check_fit(self.trained.network, self.data)
        if not (examples := self.data.splits[split]):
            raise UserError(f"pipeline.split={split} has no examples. Choose another split.")
        loss = bind(objective, "objective")
        self.evaluate = Evaluator(target, self.trained.network, loss, examples, train.batch_size)
        self.score = Scorer(metrics)
        self.plan = {
            "dataset": self.data.describe(),
            "model": f"{self.trained.network.parameter_count:,} parameters, {train.precision}",
            "weights": str(source),
        }
        if self.data.source.sha256 != source.tags.get("data.sha256"):
            self.plan["note"] = "This is not the data that the weights were trained on."

    def run(self, run: Run) -> dict[str, float]:
        reports.describe_inputs(run, self.data, self.trained.network)
        run.tags({"weights.sha256": weights_file.sha256(self.trained.weights)})
        self.evaluate.program.compile()
        reports.describe_program(run, self.evaluate.program)
        predictions = self.evaluate(self.trained.weights, self.data.splits[self.split])
        results = reports.report_split(
            run, self.split, self.data, predictions, self.score(predictions)
        )
        run.metrics(results)
        return results
