"""What a sweep will do: its trials checked in the workers, and looked up in the store."""

import json
from collections.abc import Collection
from contextlib import suppress

from ropeway.conf.job import Job
from ropeway.errors import UserError
from ropeway.pipelines import identity
from ropeway.pipelines.scheduling.pipeline import Pipeline, Shared
from ropeway.pipelines.sweeps.search import Point
from ropeway.pipelines.sweeps.space import Space, in_trial
from ropeway.pipelines.sweeps.trial import State, Trial
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.tracking.stored import StoredRun
from ropeway.pipelines.workers import preflight, reuse
from ropeway.pipelines.workers.placement import Placement
from ropeway.pipelines.workers.pool import WorkerPool

_ROUNDS_OF_A_SEARCH = 4


class Plan:
    """A sweep's trials before any runs: checked, and matched with earlier runs in the store."""

    def __init__(self, space: Space, pool: WorkerPool) -> None:
        self._space, self._pool = space, pool
        self._store, self._shared = Store(space.config.tracking), Shared()
        self._inspections: dict[Point, preflight.Inspection] = {}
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
        if space.search.adapts:
            self._require_one_goal()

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

    def _allot(self, placements: Collection[Placement]) -> None:
        search = self._space.search
        at_once = search.total
        if search.adapts and self._space.config.sweep.workers is None:
            at_once = max(1, at_once // _ROUNDS_OF_A_SEARCH)  # or it has no results to learn from
        threads = max(job.config.device.threads or 0 for job in self._space.known.values())
        self._pool.allot(at_once, placements, threads or None)

    def _inspect(self, jobs: dict[Point, Job]) -> None:
        meanwhile = self._store.bring_up_to_date
        plain = {point: job for point, job in jobs.items() if not job.stages}
        found = self._pool.ask(preflight.inspect, list(plain.values()), meanwhile)
        self._inspections.update(zip(plain, found, strict=True))
        for point in filter(lambda point: point not in plain, jobs):
            try:
                self.pipelines[point] = Pipeline(jobs[point], self._pool, self._shared, meanwhile)
                self.pipelines[point].check()
            except UserError as error:
                raise in_trial(point, error) from error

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
            return not run.was_pruned or run.tags.get("mlflow.parentRunId") == parent

        if trial.identity is None:  # its stages are looked up one by one, as they come
            return
        store, rerun = self._store, self._space.config.sweep.rerun
        verdict = reuse.FORCED if rerun else reuse.look_up(store, trial.identity, counts)
        if verdict is reuse.NEW and reuse.ran_with_other_code(store, trial.identity, trial.job):
            verdict = reuse.Verdict("code changed")
        trial.settle(verdict, store)

    def _require_one_goal(self) -> None:
        plain = [job for job in self._space.known.values() if not job.stages]
        monitors = sorted({goal.monitor for goal in self._pool.ask(preflight.goal, plain)})
        if len(monitors) > 1:
            raise UserError(
                f"A search needs one metric, and these trials have {' and '.join(monitors)}. "
                "Search each task alone."
            )

    def _check(self) -> None:
        """Only what may run, so that a sweep with nothing new traces no model."""
        jobs = {t.point: t.job for t in self.trials.values() if t.state is State.WAITING}
        if len(self.trials) < self._space.search.total:
            jobs |= self._space.known
        jobs = {point: job for point, job in jobs.items() if not job.stages}
        mistakes = self._pool.ask(preflight.check, list(jobs.values()))
        for point, mistake in zip(jobs, mistakes, strict=True):
            if mistake:
                raise in_trial(point, mistake)
