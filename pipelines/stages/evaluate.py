"""`pipeline=evaluate`, which scores a stored run's model, or a published language model."""

from functools import partial
from typing import Literal

from ropeway.conf.schema import Experiment
from ropeway.devices.hosts.rendezvous import Hosts
from ropeway.devices.target import Target
from ropeway.errors import UserError
from ropeway.pipelines.assembly.programs import Programs
from ropeway.pipelines.stages import reports
from ropeway.pipelines.stages.edits import require_same_scores
from ropeway.pipelines.stages.loading import assemble, require_from_run
from ropeway.pipelines.stages.reports.inputs import warn_of_the_text
from ropeway.pipelines.system.cache import Cache
from ropeway.pipelines.tracking.run import Run
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.trained.base import sha256


class Evaluate:
    """The stage that scores stored weights on one split, and logs the task's reports."""

    def __init__(
        self,
        *,
        split: Literal["train", "val", "test"],
        experiment: Experiment,
        from_run: str | None,
        target: Target,
        store: Store,
        cache: Cache,
        hosts: Hosts,
    ) -> None:
        if not experiment.model.source:
            require_from_run(from_run)
        self.assembly, self.split = assemble(experiment, store, cache, from_run), split
        hosts.require_alike("data", self.assembly.data.part_hashes)
        self.assembly.held_out.require_unseen(split)
        if not self.assembly.data.splits[split]:
            raise UserError(
                f"pipeline.split={split} has no examples. Choose another split, or train with "
                "dataset.val_fraction and dataset.test_fraction above 0."
            )
        self.scorer = Programs(self.assembly, target).scorer()
        self.plan = reports.plan_of(self.assembly)
        if from_run:
            self._check_run(store, from_run)
        elif not (self.assembly.blueprint.schema.language and self.assembly.start.given_weights):
            raise UserError(
                "Without from_run=RUN, pipeline=evaluate scores only a pretrained language model, "
                "as any other has the classes of its own data. Add from_run."
            )

    def _check_run(self, store: Store, from_run: str) -> None:
        score = partial(self.scorer, self.assembly.weights())
        require_same_scores(self.assembly, score, store, store.find_weights(from_run))
        source = store.find(from_run)
        self.plan["weights"] = str(source)
        if self.assembly.data.source.sha256 != source.tags.get("data.sha256"):
            self.plan["weights"] += ". The data has changed since, or is other data."

    def run(self, run: Run) -> dict[str, float]:
        data, weights = self.assembly.data, self.assembly.weights()
        reports.describe_inputs(run, self.assembly)
        warn_of_the_text(data, self.split)
        if self.assembly.trained:
            run.tags({"weights.sha256": sha256(weights)})
        self.scorer.evaluator.compile()
        reports.describe_program(run, self.scorer.evaluator.program)
        results = reports.report_split(run, self.split, data, self.scorer, weights)
        results |= reports.baselines(self.scorer.task, data, self.split)
        run.metrics(results)
        return results
