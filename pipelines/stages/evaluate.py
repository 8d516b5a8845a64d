"""Score a stored run's weights, with that run's own model and preprocessing."""

from typing import Literal

from ropeway.conf.schema import Experiment
from ropeway.devices.hosts.roll import Hosts
from ropeway.devices.target import Target
from ropeway.errors import UserError
from ropeway.pipelines import terminal
from ropeway.pipelines.stages import reports
from ropeway.pipelines.stages.loading import load_setup, required
from ropeway.pipelines.tracking.run import Run
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.training import weights_file
from ropeway.pipelines.training.metrics import Scorer


class Evaluate:
    def __init__(
        self,
        *,
        split: Literal["train", "val", "test"],
        experiment: Experiment,
        from_run: str | None,
        target: Target,
        store: Store,
        hosts: Hosts,
    ) -> None:
        from_run = required(from_run)
        self.setup, self.split = load_setup(experiment, store, from_run), split
        hosts.require_alike("data", self.setup.data.part_hashes)
        if not self.setup.data.splits[split]:
            raise UserError(f"pipeline.split={split} has no examples. Choose another split.")
        self.evaluate, self.score = self.setup.evaluator_on(target), Scorer(experiment.metrics)
        source = store.find(from_run)
        self.plan = self.setup.describe() | {"weights": str(source)}
        if self.setup.data.source.sha256 != source.tags.get("data.sha256"):
            self.plan["note"] = "This is not the data that the weights were trained on."
        elif self.setup.data.part_hashes != source.tags_under("data.part."):
            terminal.warn(
                "The splits are not those of from_run, so its training examples may be scored."
            )

    def run(self, run: Run) -> dict[str, float]:
        data, weights = self.setup.data, self.setup.weights()
        reports.describe_inputs(run, self.setup)
        run.tags({"weights.sha256": weights_file.sha256(weights)})
        self.evaluate.program.compile()
        reports.describe_program(run, self.evaluate.program)
        predictions = self.evaluate(weights, data.splits[self.split])
        results = reports.report_split(run, self.split, data, predictions, self.score(predictions))
        run.metrics(results)
        return results
