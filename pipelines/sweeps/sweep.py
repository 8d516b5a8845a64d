"""Leading a sweep: preflight, then what is new under a parent run, then the leaderboard."""

import json
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from contextlib import suppress
from typing import Any

from ropeway.conf.build import build
from ropeway.conf.overrides import is_sweep, key_of
from ropeway.conf.schema import Job
from ropeway.errors import Interrupted, UserError
from ropeway.pipelines import identity, terminal
from ropeway.pipelines.sweeps import leaderboard, preflight, reuse, work
from ropeway.pipelines.sweeps.board import show_board
from ropeway.pipelines.sweeps.launcher import Allotment, Launcher
from ropeway.pipelines.sweeps.search import Point, Search
from ropeway.pipelines.sweeps.trial import State, Trial
from ropeway.pipelines.tracking import provenance
from ropeway.pipelines.tracking.journal import Journal
from ropeway.pipelines.tracking.names import run_name
from ropeway.pipelines.tracking.run import Run, RunSpec, start_run
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.tracking.stored import ID_TAG, StoredRun

_POLL_SECONDS = 0.25
_ROUNDS_OF_A_SEARCH = 4
_ONE_FOR_THE_SWEEP = ("tracking", "sweep", "launcher", "train.monitor")


class Sweep:
    def __init__(
        self, compose: Callable[[Sequence[str]], Job], overrides: Sequence[str], first: Job
    ) -> None:
        """Composes every known point. `first` is any one of them, for the sweep's own settings."""
        self._compose, self._overrides, self.config = compose, overrides, first.config
        self._fixed = [line for line in overrides if not is_sweep(line)]
        swept = [key_of(line) for line in overrides if is_sweep(line)]
        for key in swept:
            if any(f"{key}.".startswith(f"{single}.") for single in _ONE_FOR_THE_SWEEP):
                raise UserError(f"{key} holds for the whole sweep. Give it one value.")
        goal = {"monitor": self.config.train.monitor, "direction": self.config.monitor_direction}
        self._search: Search = build(self.config.sweep, "sweep", overrides=overrides, **goal)
        self._jobs = {
            point: preflight.compose_point(compose, self._fixed, point)
            for point in self._search.known
        }
        self._launcher: Launcher = build(self.config.launcher, "launcher")
        self._store = Store(self.config.tracking)
        self.journal = Journal.new(self.config.tracking.dir)
        self.reference: str | None = None  # the parent run, once there are results
        words = ["sweep", *(key.rpartition(".")[2] for key in swept)]
        self._name = self.config.tracking.run_name or run_name(
            words, self._fixed, first.choices, self.journal.id
        )

    def run(self) -> None:
        try:
            self._preflight()
            trials = list(self._planned.values())
            is_done = len(trials) == self._search.total and all(
                t.state is not State.WAITING for t in trials
            )
            if is_done and self._earlier and self._earlier.status != "KILLED":
                terminal.say(
                    f"Nothing is new since {self._earlier}. sweep.rerun=true runs it all again."
                )
                self._conclude(trials, None)
            else:
                self._lead()
        except Interrupted as error:
            error.add_note(
                f"The same command{' without sweep.rerun' * self.config.sweep.rerun} goes on from "
                "here."
            )
            raise
        finally:
            self._launcher.close()

    def _preflight(self) -> None:
        settings, search, jobs = self.config.sweep, self._search, list(self._jobs.values())
        self._allotment = self._allot([])
        found = self._in_workers(work.inspect, jobs, self._store.bring_up_to_date)
        self._inspections = dict(zip(self._jobs, found, strict=True))
        if search.adapts and not all(each.has_validation for each in found):
            raise UserError("A search is judged on validation data. Raise dataset.val_fraction.")
        self._placements = {each.placement for each in found}
        self._allotment = self._allot(self._placements)

        how = {
            k: v
            for k, v in settings.model_dump().items()
            if k not in ("workers", "rerun", "trials")
        }
        self._key = identity.digest([how, [each.identity.tags for each in found], list(self._jobs)])
        self._earlier: StoredRun | None = None
        if not settings.rerun:
            self._earlier = next(self._store.runs(f"tags.`sweep.key` = '{self._key}'"), None)
        if self._earlier:
            self._store.require_dead(self._earlier)
        points = self._earlier_points() if search.adapts else dict(enumerate(search.known))
        self._planned = {
            n: self._trial(n, point, strict=True)
            for n, point in sorted(points.items())
            if n < search.total
        }

        waiting = [trial.point for trial in self._planned.values() if trial.state is State.WAITING]
        to_check = search.known if len(self._planned) < search.total else waiting
        mistakes = self._in_workers(work.check, [self._jobs[point] for point in to_check])
        for point, mistake in zip(to_check, mistakes, strict=True):
            if mistake:
                raise preflight.mistake_in(point, mistake)

    def _allot(self, placements: Collection[work.Placement]) -> Allotment:
        workers, at_once = self.config.sweep.workers, self._search.total
        if self._search.adapts and workers is None:  # or it would have no results to learn from
            at_once = max(1, at_once // _ROUNDS_OF_A_SEARCH)
        threads = max(job.config.device.threads or 0 for job in self._jobs.values())
        return self._launcher.allot(workers, at_once, placements, threads or None)

    def _in_workers(self, *arguments: Any) -> list[Any]:
        return preflight.for_each_job(self._launcher, self._allotment, *arguments)

    def _earlier_points(self) -> dict[int, Point]:
        children = (
            self._store.runs(f"tags.`mlflow.parentRunId` = '{self._earlier.id}'")
            if self._earlier
            else ()
        )
        return {
            int(run.tags["sweep.number"]): tuple(json.loads(run.tags["sweep.point"]))
            for run in children
        }

    def _trial(self, number: int, point: Point, *, strict: bool) -> Trial:
        """Not `strict`, it needs a free worker, and does without a store that has gone away."""
        if point not in self._jobs:
            self._jobs[point] = preflight.compose_point(self._compose, self._fixed, point)
        if point not in self._inspections:
            (self._inspections[point],) = self._in_workers(work.inspect, [self._jobs[point]])
        trial = Trial(
            number, point, self._jobs[point], self._inspections[point].identity, reason="new"
        )
        if self.config.sweep.rerun:
            trial.reason = "sweep.rerun is set"
        else:
            with suppress(*[] if strict else [UserError]):
                reuse.look_up(self._store, trial, self._earlier)
        return trial

    def _lead(self) -> None:
        earlier, allotment = self._earlier, self._allotment
        spec = RunSpec(
            self.journal,
            earlier.name if earlier else self._name,
            resumes=earlier,
            tags={"sweep.key": self._key},
        )
        threads = f", each with device.threads={allotment.threads}" * bool(
            allotment.threads and not self.config.device.threads
        )
        facts = {"Sweep": spec.name + " (continued)" * bool(earlier)}
        terminal.show_facts(
            facts | {"Trials": f"{self._search.total:,}, {allotment.workers} at a time{threads}"}
        )
        leaderboard.alert_to_fallback(self._placements)
        with start_run(self.config.tracking, spec) as parent:
            provenance.record_sweep(parent, self._overrides, self.config)
            try:
                trials = self._run_trials(parent)
            finally:
                self._launcher.close()  # before the parent ends, so that its children have ended
            try:
                self._conclude(trials, parent)
            finally:
                leaderboard.alert_to_fallback(self._placements)

    def _conclude(self, trials: Sequence[Trial], parent: Run | None) -> None:
        self.reference = self._earlier.tags[ID_TAG] if self._earlier else self.journal.id
        leaderboard.conclude(trials, self.config, parent)

    def _run_trials(self, parent: Run) -> list[Trial]:
        search = self._search
        trials: list[Trial] = []
        running: dict[Future[str], Trial] = {}
        with show_board(search.total, self.config.train.monitor) as show:

            def end(trial: Trial) -> None:
                search.tell(trial)
                show(trial)

            while len(trials) < search.total or running:
                while len(trials) < search.total and len(running) < self._allotment.workers:
                    number, planned = len(trials), self._planned.get(len(trials))
                    point, pruner = search.ask(number, planned.point if planned else None)
                    twin = (
                        next((t for t in trials if t.point == point), None)
                        if search.adapts
                        else None
                    )
                    trials.append(trial := planned or self._trial(number, point, strict=False))
                    if twin:  # a search over few choices comes back to them
                        self._collect(running, end, until=twin)
                        trials[-1] = trial = twin.repeated(number)
                    if trial.state is State.WAITING:
                        running[self._start(trial, parent, pruner)] = trial
                        show(trial)
                    else:
                        end(trial)
                self._collect(running, end)
        return trials

    def _start(self, trial: Trial, parent: Run, pruner: Any) -> Future[str]:
        journal = trial.journal = Journal.new(self.config.tracking.dir)
        name = (
            trial.earlier.name
            if trial.earlier
            else run_name([], trial.point, trial.job.choices, journal.id)
        )
        parent_id = self._earlier.tags[ID_TAG] if self._earlier else parent.journal.id
        tags = {"sweep.number": str(trial.number), "sweep.point": json.dumps(trial.point)}
        trial.state, trial.log = State.RUNNING, parent.journal.folder / "logs" / f"{name}.log"
        threads = self._allotment.threads
        spec = RunSpec(journal, name, parent_id, trial.earlier, tags)
        settings = work.process_settings(trial.job.with_threads(threads))
        return self._launcher.submit(
            settings, work.run, trial.job, threads, spec, pruner, trial.log
        )

    def _collect(
        self,
        running: dict[Future[str], Trial],
        end: Callable[[Trial], None],
        until: Trial | None = None,
    ) -> None:
        """Follow the running trials for a moment, or `until` that one has ended."""
        while True:
            done, _ = wait(running, _POLL_SECONDS, FIRST_COMPLETED)
            for trial in running.values():
                trial.follow()
            for call in done:
                trial = running.pop(call)
                try:
                    trial.error = call.result()
                except (BrokenExecutor, Interrupted):
                    trial.error = f"Its process died. See {trial.log}"
                pruned = "pruned_at" in trial.tags
                trial.state = (
                    State.FAILED if trial.error else State.PRUNED if pruned else State.FINISHED
                )
                end(trial)
            if until is None or until.state is not State.RUNNING:
                return
