"""Leading a sweep: what is new runs under a parent run, and then comes the leaderboard."""

import json
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, ThreadPoolExecutor, wait
from contextlib import closing

from ropeway.errors import Interrupted, RopewayError
from ropeway.pipelines import terminal
from ropeway.pipelines.stages.stage import Pruner
from ropeway.pipelines.sweeps import leaderboard
from ropeway.pipelines.sweeps.board import show_board
from ropeway.pipelines.sweeps.plan import Plan
from ropeway.pipelines.sweeps.space import Space
from ropeway.pipelines.sweeps.trial import State, Trial
from ropeway.pipelines.tracking import provenance
from ropeway.pipelines.tracking.journal import Journal
from ropeway.pipelines.tracking.liveness import DIED
from ropeway.pipelines.tracking.names import run_name
from ropeway.pipelines.tracking.run import Run, RunSpec, start_run
from ropeway.pipelines.tracking.stored import ID_TAG, PRUNED_TAG
from ropeway.pipelines.workers.pool import WorkerPool

_POLL_SECONDS = 0.25


class Sweep:
    """The leader of a sweep, which runs the new trials in workers and then ranks them all."""

    def __init__(self, space: Space) -> None:
        self._space, self._config = space, space.config
        self._pool = WorkerPool(space.config)
        self._running: dict[Future[RopewayError | None], Trial] = {}
        self.journal = Journal.new(space.config.tracking.dir)
        self.concluded: str | None = None  # the parent run's id, once there are results

    def run(self) -> None:
        try:
            with closing(self._pool):
                plan = Plan(self._space, self._pool)
                if self._config.pipeline.dry_run:
                    self._foresee(plan)
                elif plan.has_nothing_new:
                    terminal.say(
                        f"Nothing is new since {plan.earlier}. sweep.rerun=true runs it all again."
                    )
                    self._conclude(plan, list(plan.trials.values()), None)
                else:
                    self._lead(plan)
        except Interrupted as error:
            proviso = " without sweep.rerun" if self._config.sweep.rerun else ""
            error.add_note(f"The same command{proviso} goes on from here.")
            raise

    def _foresee(self, plan: Plan) -> None:
        rows: list[tuple[str, ...]] = []
        for trial in plan.trials.values():
            if pipeline := plan.pipelines.get(trial.point):
                outcomes = pipeline.foresee().items()
                rows += [(trial.label, name, x.state, x.reason) for name, x in outcomes]
            else:
                state = "would run" if trial.state is State.WAITING else "reused"
                rows.append((trial.label, *trial.job.config.pipeline.stages, state, trial.reason))
        terminal.show_table(("Trial", "Stage", "State", "Why"), rows)
        if undrawn := self._space.search.total - len(plan.trials):
            terminal.say(f"The search would draw {undrawn:,} more trials.")

    def _lead(self, plan: Plan) -> None:
        spec = RunSpec(self.journal, self._name(plan), None, plan.earlier, {"sweep.key": plan.key})
        pace = f"{self._space.search.total:,}, {self._pool.allotment.workers} at a time"
        if self._pool.allotment.threads and not self._config.device.threads:
            pace += f", each with device.threads={self._pool.allotment.threads}"
        name = f"{spec.name} (continued)" if plan.earlier else spec.name
        terminal.show_facts({"Sweep": name, "Trials": pace})
        leaderboard.alert_to_fallback(plan.placements)
        with start_run(self._config.tracking, spec) as parent:
            provenance.record_sweep(parent, self._space.overrides, self._config)
            # In this order, so that children end before their parents.
            with (
                ThreadPoolExecutor(self._pool.allotment.workers) as self._leaders,
                closing(self._pool),
            ):
                trials = self._run_trials(plan)
            try:
                self._conclude(plan, trials, parent)
            finally:
                leaderboard.alert_to_fallback(plan.placements)

    def _name(self, plan: Plan) -> str:
        if plan.earlier:
            return plan.earlier.name
        space = self._space
        words = ["sweep", *(key.rpartition(".")[2] for key in space.swept)]
        own = run_name(words, space.fixed, space.choices, self.journal.id)
        return self._config.tracking.run_name or own

    def _parent_id(self, plan: Plan) -> str:
        return plan.earlier.tags[ID_TAG] if plan.earlier else self.journal.id

    def _conclude(self, plan: Plan, trials: Sequence[Trial], parent: Run | None) -> None:
        self.concluded = self._parent_id(plan)
        leaderboard.conclude(trials, parent)

    def _run_trials(self, plan: Plan) -> list[Trial]:
        search = self._space.search
        trials: list[Trial] = []
        first_at: dict[tuple[str, ...], Trial] = {}
        with show_board(search.total) as show:

            def end(trial: Trial) -> None:
                search.tell(trial)
                show(trial)

            for number in range(search.total):
                while len(self._running) == self._pool.allotment.workers:
                    self._follow(end)
                planned = plan.trials.get(number)
                point, pruner = search.ask(number, planned.point if planned else None)
                if twin := first_at.get(point):  # a search over few choices comes back to them
                    while twin.state is State.RUNNING:
                        self._follow(end)
                    trial = twin.repeated(number)
                else:
                    trial = first_at[point] = planned or plan.drawn_trial(number, point)
                trials.append(trial)
                if trial.state is State.WAITING:
                    self._start(plan, trial, pruner)
                    show(trial)
                else:
                    end(trial)
            while self._running:
                self._follow(end)
        return trials

    def _start(self, plan: Plan, trial: Trial, pruner: Pruner | None) -> None:
        journal = trial.journal = Journal.new(self._config.tracking.dir)
        new_name = run_name([], trial.point, trial.job.choices, journal.id)
        name = trial.earlier.name if trial.earlier else new_name
        tags = {"sweep.number": str(trial.number), "sweep.point": json.dumps(trial.point)}
        spec = RunSpec(journal, name, self._parent_id(plan), trial.earlier, tags)
        trial.state, trial.log = State.RUNNING, self.journal.folder / "logs" / f"{name}.log"
        if pipeline := plan.pipelines.get(trial.point):
            self._running[self._leaders.submit(pipeline.run, spec, trial.log)] = trial
        else:
            self._running[self._pool.start(trial.job, spec, pruner, trial.log, trial.retry)] = trial

    def _follow(self, end: Callable[[Trial], None]) -> None:
        """Wait a moment for the running trials, and read what they have logged."""
        done, _ = wait(self._running, _POLL_SECONDS, FIRST_COMPLETED)
        for trial in self._running.values():
            trial.follow()
        for call in done:
            trial = self._running.pop(call)
            try:
                trial.error = str(call.result() or "")
            except RopewayError as error:
                trial.error = str(error)
            except (BrokenExecutor, Interrupted):
                trial.error = f"{DIED} See {trial.log}"
            unharmed = State.PRUNED if PRUNED_TAG in trial.tags else State.FINISHED
            trial.state = State.FAILED if trial.error else unharmed
            end(trial)
