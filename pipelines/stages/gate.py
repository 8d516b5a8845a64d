"""Stop a pipeline unless its weights are good enough, on validation data."""

from typing import Literal

from ropeway.conf.schema import Experiment, Name
from ropeway.devices.target import Target
from ropeway.errors import RunFailed, UserError
from ropeway.pipelines import terminal
from ropeway.pipelines.assembly import Assembly
from ropeway.pipelines.cache import Cache
from ropeway.pipelines.refusals import check_metric
from ropeway.pipelines.stages.loading import assemble, required
from ropeway.pipelines.stages.reports.inputs import describe_data
from ropeway.pipelines.tracking import registry
from ropeway.pipelines.tracking.run import Run
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.weights.base import sha256
from ropeway.ranges import SIGNS


class Gate:
    """The stage that fails unless a score reaches a threshold and beats a registered model."""

    def __init__(
        self,
        *,
        metric: str | None,
        threshold: float | Literal["auto"] | None,
        name: Name,
        beats: registry.Alias | None,
        experiment: Experiment,
        from_run: str | None,
        target: Target,
        store: Store,
        cache: Cache,
    ) -> None:
        from_run = required(from_run)
        self.assembly = assemble(experiment, store, cache, from_run)
        self.metric, self.sign, self.threshold = _bar(self.assembly, metric, threshold, beats)
        self.name, self.beats, self.target = name, beats, target
        self.holder = registry.holder(store, name, beats) if beats else None
        self.rival = self._rival(experiment, store) if self.holder else None
        least = "at least" if self.sign > 0 else "at most"
        bar = "with no threshold" if self.threshold is None else f"{least} {self.threshold:g}"
        self.plan = self.assembly.data.plan() | {
            "weights": str(store.find(from_run)),
            "gate": f"val/{self.metric} {bar}",
        }
        if beats:
            version = f"version {self.holder.number}" if self.holder else "held by no version yet"
            self.plan["to beat"] = f"{name}@{beats}: {version}"

    @staticmethod
    def precheck(
        experiment: Experiment,
        metric: str | None,
        threshold: float | Literal["auto"] | None,
        beats: str | None,
        store: Store,
        cache: Cache,
        **_: object,
    ) -> None:
        try:
            assembly = assemble(experiment, store, cache)
            assert assembly.goal
        except UserError:  # its data or weights may be an earlier stage's output
            return _require_a_bar(threshold, beats)
        _bar(assembly, metric, threshold, beats)
        return None

    def _rival(self, experiment: Experiment, store: Store) -> Assembly:
        assert self.holder
        try:
            source = store.find_weights(self.holder.run_id or "(none)")
            rival = assemble(experiment, store, self.assembly.cache, source.id)
            check_metric("pipeline.metric", self.metric, rival.goal.directions)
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
        describe_data(run, self.assembly.data)
        score = self._score(self.assembly)
        results, shortfalls = {f"gate/{self.metric}": score}, []
        if self.threshold is not None and not self.sign * (score - self.threshold) >= 0:
            shortfalls.append(f"misses the threshold of {self.threshold:g}")
        if self.rival:
            bar = results[f"gate/holder/{self.metric}"] = self._score(self.rival)
            hashes = {sha256(x.weights()) for x in (self.assembly, self.rival)}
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
        if self.threshold is None and not self.rival:
            terminal.say(
                "The gate is open, with nothing to judge by. pipeline.threshold sets a bar."
            )
        else:
            terminal.say("The gate is open.")
        return results

    def _score(self, assembly: Assembly) -> float:
        return assembly.scorer(self.target)(assembly.weights(), assembly.data.val)[self.metric]


def _bar(
    assembly: Assembly,
    metric: str | None,
    threshold: float | Literal["auto"] | None,
    beats: str | None,
) -> tuple[str, int, float | None]:
    """The metric, its sign and its threshold, with `auto` as the task has it."""
    goal = assembly.goal
    usual_metric, usual_threshold = assembly.task.release_bar or (goal.monitor, None)
    metric = usual_metric if metric == "auto" else metric or goal.monitor
    threshold = usual_threshold if threshold == "auto" else threshold
    _require_a_bar(threshold, beats)
    sign = SIGNS[check_metric("pipeline.metric", metric, goal.directions)]
    if not assembly.data.val:
        raise UserError("A gate judges on validation data. Raise dataset.val_fraction.")
    return metric, sign, threshold


def _require_a_bar(threshold: object, beats: str | None) -> None:
    if threshold is None and beats is None:
        raise UserError(
            "This gate would pass anything. Set its threshold, or the alias that it beats."
        )
