"""What a sweep will do: its trials composed, checked in the workers, and looked up in the store."""

import json
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass

from ropeway.conf.build import build
from ropeway.conf.job import Job
from ropeway.conf.overrides import first_point, is_sweep, key_of
from ropeway.errors import UserError
from ropeway.pipelines import identity
from ropeway.pipelines.staging.pipeline import Pipeline, Shared
from ropeway.pipelines.sweeps.search import Point, Search
from ropeway.pipelines.sweeps.trial import State, Trial
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.tracking.stored import StoredRun
from ropeway.pipelines.workers import reuse, work
from ropeway.pipelines.workers.crew import Crew

_ROUNDS_OF_A_SEARCH = 4
_ONE_FOR_THE_SWEEP = ("tracking", "sweep", "launcher", "train.monitor", "pipeline.dry_run")


@dataclass
class Space:
    """A sweep's points and their jobs. Making it needs no worker and no store."""

    compose: Callable[[Sequence[str]], Job]
    overrides: Sequence[str]

    def __post_init__(self) -> None:
        self.fixed = [line for line in self.overrides if not is_sweep(line)]
        self.swept = [key_of(line) for line in self.overrides if is_sweep(line)]
        for key in self.swept:
            if any(f"{key}.".startswith(f"{single}.") for single in _ONE_FOR_THE_SWEEP):
                raise UserError(f"{key} holds for the whole sweep. Give it one value.")
        first = self.compose(first_point(self.overrides))
        self.config, self.choices = first.config, first.choices  # for what all trials share
        goal = {"monitor": self.config.train.monitor, "direction": self.config.monitor_direction}
        self.search: Search = build(self.config.sweep, "sweep", overrides=self.overrides, **goal)
        self.known = {point: self.job(point) for point in self.search.known}

    def job(self, point: Point) -> Job:
        try:
            return self.compose([*self.fixed, *point])
        except UserError as error:
            raise _mistake_in(point, error) from error


def _mistake_in(point: Point, error: UserError) -> UserError:
    return UserError(f"In the trial with {' '.join(point)}: {error}" if point else str(error))


class Plan:
    def __init__(self, space: Space, crew: Crew) -> None:
        self._space, self._crew = space, crew
        self._store, self._shared = Store(space.config.tracking), Shared()
        self._inspections: dict[Point, work.Inspection] = {}
        self.pipelines: dict[Point, Pipeline] = {}  # of the trials that have several stages
        self._allot([])
        self._inspect(space.known)
        found = self._inspections.values()
        if space.search.adapts and not all(each.has_validation for each in found):
            raise UserError("A search is judged on validation data. Raise dataset.val_fraction.")
        self.placements = {each.placement for each in found}
        self.placements.update(*(each.placements for each in self.pipelines.values()))
        self._allot(self.placements)

        how = space.config.sweep.model_dump(exclude={"workers", "rerun", "trials"})
        origins = (
            [each.identity.tags for each in found],
            [x.origin for x in self.pipelines.values()],
        )
        self.key = identity.digest([how, origins, list(space.known)])
        self.earlier = self._earlier_start()
        self.trials = {
            number: self._trial(number, point) for number, point in self._points().items()
        }
        for trial in self.trials.values():
            self._look_up(trial)
        self._check()

    @property
    def has_nothing_new(self) -> bool:
        settled = [trial for trial in self.trials.values() if trial.state is not State.WAITING]
        was_concluded = self.earlier is not None and self.earlier.status != "KILLED"
        return was_concluded and len(settled) == self._space.search.total

    def drawn_trial(self, number: int, point: Point) -> Trial:
        """For a point that a search has just chosen. It needs a free worker."""
        trial = self._trial(number, point)
        with suppress(UserError):  # a store that has gone away does not stop the sweep
            self._look_up(trial)
        return trial

    def _allot(self, placements: Collection[work.Placement]) -> None:
        search = self._space.search
        at_once = search.total
        if search.adapts and self._space.config.sweep.workers is None:
            at_once = max(1, at_once // _ROUNDS_OF_A_SEARCH)  # or it has no results to learn from
        threads = max(job.config.device.threads or 0 for job in self._space.known.values())
        self._crew.allot(at_once, placements, threads or None)

    def _inspect(self, jobs: dict[Point, Job]) -> None:
        meanwhile = self._store.bring_up_to_date
        plain = {point: job for point, job in jobs.items() if not job.stages}
        found = self._crew.ask(work.inspect, list(plain.values()), meanwhile)
        self._inspections.update(zip(plain, found, strict=True))
        for point in filter(lambda point: point not in plain, jobs):
            try:
                self.pipelines[point] = Pipeline(jobs[point], self._crew, self._shared, meanwhile)
                self.pipelines[point].check()
            except UserError as error:
                raise _mistake_in(point, error) from error

    def _earlier_start(self) -> StoredRun | None:
        """The parent run that the same command made, on the same data, code and devices."""
        if self._space.config.sweep.rerun:
            return None
        if earlier := next(self._store.runs(f"tags.`sweep.key` = '{self.key}'"), None):
            self._store.require_dead(earlier)
        return earlier

    def _points(self) -> dict[int, Point]:
        """All of a grid's. Of a search's, those that an earlier start has drawn."""
        search = self._space.search
        if not search.adapts:
            return dict(enumerate(search.known))
        if self.earlier is None:
            return {}
        children = self._store.runs(f"tags.`mlflow.parentRunId` = '{self.earlier.id}'")
        drawn = {int(run.tags["sweep.number"]): run.tags["sweep.point"] for run in children}
        return {n: tuple(json.loads(drawn[n])) for n in sorted(drawn) if n < search.total}

    def _trial(self, number: int, point: Point) -> Trial:
        job = self._space.known.get(point) or self._space.job(point)
        if point not in self._inspections and point not in self.pipelines:
            self._inspect({point: job})
        inspection = self._inspections.get(point)
        if inspection is None:
            return Trial(number, point, job, None, reason="each stage that is new")
        return Trial(number, point, job, inspection.identity, reason="new")

    def _look_up(self, trial: Trial) -> None:
        def counts(run: StoredRun) -> bool:
            """A pruned run is an answer only within the search that pruned it."""
            parent = self.earlier and self.earlier.id
            return "pruned_at" not in run.tags or run.tags.get("mlflow.parentRunId") == parent

        if trial.identity:
            rerun, store = self._space.config.sweep.rerun, self._store
            trial.settle(
                reuse.FORCED if rerun else reuse.look_up(store, trial.identity, counts), store
            )

    def _check(self) -> None:
        """Only what may run, so that a sweep with nothing new traces no model."""
        jobs = {t.point: t.job for t in self.trials.values() if t.state is State.WAITING}
        if len(self.trials) < self._space.search.total:
            jobs |= self._space.known
        jobs = {point: job for point, job in jobs.items() if not job.stages}
        for point, mistake in zip(
            jobs, self._crew.ask(work.check, list(jobs.values())), strict=True
        ):
            if mistake:
                raise _mistake_in(point, mistake)
