"""Stop a pipeline unless its weights are good enough, on validation data."""

from ropeway.conf.schema import Experiment, Name
from ropeway.devices.target import Target
from ropeway.errors import RunFailed, UserError, suggest
from ropeway.pipelines import terminal
from ropeway.pipelines.stages.loading import load_setup, required
from ropeway.pipelines.stages.reports.inputs import describe_data
from ropeway.pipelines.tracking import registry
from ropeway.pipelines.tracking.run import Run
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.training import weights_file
from ropeway.pipelines.training.metrics import Scorer
from ropeway.pipelines.training.setup import Setup
from ropeway.ranges import SIGNS


class Gate:
    def __init__(
        self,
        *,
        metric: str | None,
        threshold: float | None,
        name: Name,
        beats: registry.Alias | None,
        experiment: Experiment,
        from_run: str | None,
        target: Target,
        store: Store,
    ) -> None:
        from_run = required(from_run)
        self.precheck(experiment, metric, threshold, beats)
        self.metric = metric or experiment.train.monitor
        self.sign = SIGNS[experiment.directions[self.metric]]
        self.threshold, self.name, self.beats, self.target = threshold, name, beats, target
        self.score = Scorer(experiment.metrics)
        self.setup = load_setup(experiment, store, from_run)
        if not self.setup.data.val:
            raise UserError("A gate judges on validation data. Raise dataset.val_fraction.")
        self.holder = registry.holder(store, name, beats) if beats else None
        self.rival = self._rival(experiment, store) if self.holder else None
        self.plan = self.setup.data.plan() | {"weights": str(store.find(from_run))}
        if beats:
            version = f"version {self.holder.number}" if self.holder else "held by no version yet"
            self.plan["to beat"] = f"{name}@{beats}: {version}"

    @staticmethod
    def precheck(
        experiment: Experiment,
        metric: str | None,
        threshold: float | None,
        beats: str | None,
        **_: object,
    ) -> None:
        if threshold is None and beats is None:
            raise UserError(
                "This gate would pass anything. Set its threshold, or the alias that it beats."
            )
        if metric and metric not in experiment.directions:
            raise UserError(
                f"pipeline.metric={metric} is not a metric. "
                f"{suggest(metric, experiment.directions)}"
            )

    def _rival(self, experiment: Experiment, store: Store) -> Setup:
        assert self.holder
        try:
            source = store.find_weights(self.holder.run_id or "(none)")
            rival = load_setup(experiment, store, source.id)
        except UserError as error:
            raise UserError(
                f"{self.name}@{self.beats} cannot be scored on this data: {error} "
                "Or give the alias to another version."
            ) from error
        if source.tags_under("data.part.") != rival.data.part_hashes:
            terminal.warn(
                f"{self.name}@{self.beats} was trained on other data or splits. "
                "If it has seen these validation examples, its score flatters it."
            )
        return rival

    def run(self, run: Run) -> dict[str, float]:
        describe_data(run, self.setup.data)
        score = self._score(self.setup)
        results, shortfalls = {f"gate/{self.metric}": score}, []
        if self.threshold is not None and not self.sign * (score - self.threshold) >= 0:
            shortfalls.append(f"misses the threshold of {self.threshold:g}")
        if self.rival:
            bar = results[f"gate/holder/{self.metric}"] = self._score(self.rival)
            hashes = {weights_file.sha256(setup.weights()) for setup in (self.setup, self.rival)}
            if len(hashes) > 1 and not self.sign * (score - bar) > 0:
                shortfalls.append(f"does not beat the {bar:.4f} of {self.name}@{self.beats}")
        run.metrics(results)
        run.tags({"gate.verdict": "closed" if shortfalls else "open"})
        if self.beats:
            run.tags(registry.seen(self.name, self.beats, self.holder))
        if shortfalls:
            raise RunFailed(
                f"The gate is closed: val/{self.metric} {score:.4f} {' and '.join(shortfalls)}."
            )
        terminal.say("The gate is open.")
        return results

    def _score(self, setup: Setup) -> float:
        evaluate = setup.evaluator_on(self.target)
        evaluate.program.compile()
        return self.score(evaluate(setup.weights(), setup.data.val))[self.metric]
