"""The stage that compares a score with a threshold and with the registered model's."""

from dataclasses import dataclass
from typing import Literal

from ropeway.conf.schema import Experiment, Name
from ropeway.devices.target import Target
from ropeway.errors import RunFailed, UserError
from ropeway.pipelines.assembly.experiment import Assembly
from ropeway.pipelines.assembly.programs import Programs
from ropeway.pipelines.data.splits import Split
from ropeway.pipelines.reports import terminal
from ropeway.pipelines.stages.edits import require_same_scores
from ropeway.pipelines.stages.gate.incumbent import Incumbent
from ropeway.pipelines.stages.loading import assemble, require_from_run
from ropeway.pipelines.stages.reports.inputs import describe_data
from ropeway.pipelines.system.cache import Cache
from ropeway.pipelines.tracking import registry
from ropeway.pipelines.tracking.goal import check_metric
from ropeway.pipelines.tracking.run import Run
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.trained.base import sha256
from ropeway.ranges import SIGNS

_ROUNDING = 1e-5  # by which a model's score may differ from that of the same guess on the host


@dataclass(frozen=True)
class _Baseline:
    """A trivial guess's validation score, which a model must beat."""

    metric: str
    sign: int
    score: float

    def is_beaten_by(self, scores: dict[str, float]) -> bool:
        return self.sign * (scores[self.metric] - self.score) > _ROUNDING * abs(self.score)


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
        from_run = require_from_run(from_run)
        self.assembly = assemble(experiment, store, cache, from_run)
        self.assembly.held_out.require_unseen("val")
        criterion = _criterion(self.assembly, metric, threshold, beats)
        self.metric, self.sign, self.threshold, self.baseline = criterion
        self.name, self.beats, self.target = name, beats, target
        require_same_scores(self.assembly, self._scores, store, store.find_weights(from_run))
        self.holder = registry.holder(store, name, beats) if beats else None
        self.incumbent = self._open_incumbent(experiment, store) if self.holder else None
        least = "at least" if self.sign > 0 else "at most"
        bar = "with no threshold" if self.threshold is None else f"{least} {self.threshold:g}"
        self.plan = self.assembly.data.plan() | {
            "weights": str(store.find(from_run)),
            "gate": f"val/{self.metric} {bar}",
        }
        if guess := self.baseline:
            self.plan["baseline"] = f"val/{guess.metric} must beat a guess's {guess.score:.4f}"
        if beats:
            version = f"version {self.holder.number}" if self.holder else "held by no version yet"
            notes = self.incumbent.notes if self.incumbent else ()
            self.plan["to beat"] = "; ".join([f"{name}@{beats}: {version}", *notes])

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
        """Refuses a gate's bad settings before the stages ahead of it have run."""
        try:
            assembly = assemble(experiment, store, cache)
            assert assembly.goal  # builds the task and traces the model, which may fail too
        except UserError:  # the data or the weights may be an earlier stage's output
            _require_a_criterion(threshold, beats)
        else:
            _criterion(assembly, metric, threshold, beats)

    def _open_incumbent(self, experiment: Experiment, store: Store) -> Incumbent:
        """Returns the registered version to beat, ready to be scored on this experiment's data."""
        assert self.holder
        try:
            source = store.find_weights(self.holder.run_id or "(none)")
            incumbent = Incumbent(
                source, self.assembly, self.metric, experiment, self.target, store
            )
            check_metric("pipeline.metric", self.metric, incumbent.directions)
        except UserError as error:
            raise UserError(
                f"{self.name}@{self.beats} cannot be scored on this data: {error} "
                "Or give the alias to another version."
            ) from error
        return incumbent

    def run(self, run: Run) -> dict[str, float]:
        describe_data(run, self.assembly.data)
        scores = self._scores(self.assembly.data.val)
        score = scores[self.metric]
        results, shortfalls = {f"gate/{self.metric}": score}, []
        # The comparisons are negated, so that a score of NaN closes the gate.
        if self.threshold is not None and not self.sign * (score - self.threshold) >= 0:
            shortfalls.append(f"misses the threshold of {self.threshold:g}")
        if (guess := self.baseline) and not guess.is_beaten_by(scores):
            shortfalls.append(
                f"is no better than a trivial guess, whose {guess.metric} is {guess.score:.4f} "
                "(pipeline.metric and pipeline.threshold set another bar)"
            )
        if incumbent := self.incumbent:
            to_beat = results[f"gate/holder/{self.metric}"] = incumbent.scores()[self.metric]
            beside = score
            if len(incumbent.challengers_split) < len(self.assembly.data.val):
                beside = self._scores(incumbent.challengers_split)[self.metric]
                results[f"gate/shared/{self.metric}"] = beside
            is_same_model = sha256(self.assembly.weights()) == incumbent.trained.sha256
            if not is_same_model and not self.sign * (beside - to_beat) > 0:
                where = "" if beside is score else f"is {beside:.4f} on the shared examples, which "
                holder = f"{self.name}@{self.beats}"
                shortfalls.append(f"{where}does not beat the {to_beat:.4f} of {holder}")
        run.metrics(results)
        run.tags({"gate.verdict": "closed" if shortfalls else "open"})
        if self.beats:
            run.tags(registry.alias_tag(self.name, self.beats, self.holder))
        if shortfalls:
            raise RunFailed(
                f"The gate is closed: val/{self.metric} {score:.4f} {' and '.join(shortfalls)}."
            )
        if self.threshold is None and not (self.baseline or self.incumbent):
            terminal.say(
                "The gate is open, with nothing to judge by. pipeline.threshold sets a bar."
            )
        else:
            terminal.say("The gate is open.")
        return results

    def _scores(self, split: Split) -> dict[str, float]:
        return Programs(self.assembly, self.target).scorer()(self.assembly.weights(), split)


def _criterion(
    assembly: Assembly,
    metric: str | None,
    threshold: float | Literal["auto"] | None,
    beats: str | None,
) -> tuple[str, int, float | None, _Baseline | None]:
    """Returns the metric, its sign, its threshold and the baseline to beat.

    A threshold of `auto` takes the task's `release_bar` and its baseline.
    """
    goal = assembly.goal
    usual_metric, usual_threshold = assembly.task.release_bar or (goal.monitor, None)
    metric = usual_metric if metric == "auto" else metric or goal.monitor
    baseline = _baseline(assembly, metric) if threshold == "auto" else None
    bar = usual_threshold if threshold == "auto" else threshold
    _require_a_criterion(baseline or bar, beats)
    sign = SIGNS[check_metric("pipeline.metric", metric, goal.directions)]
    if not assembly.data.val:
        raise UserError("A gate judges on validation data. Raise dataset.val_fraction.")
    if threshold == "auto" and assembly.experiment.debug.quick:  # a few steps beat nothing
        return metric, sign, None, None
    return metric, sign, bar, baseline


def _baseline(assembly: Assembly, metric: str) -> _Baseline | None:
    """Returns the task's baseline by this metric, or else by the first metric that has one."""
    data, directions = assembly.data, assembly.goal.directions
    scores = assembly.task.baseline(data.sample.train, data.val) if data.train and data.val else {}
    for name in metric, assembly.goal.headline, *scores:
        if name in scores and (direction := directions.get(name)):
            return _Baseline(name, SIGNS[direction], float(scores[name]))
    return None


def _require_a_criterion(threshold: object, beats: str | None) -> None:
    if threshold is None and beats is None:
        raise UserError(
            "This gate would pass anything. Set its threshold, or the alias that it beats."
        )
