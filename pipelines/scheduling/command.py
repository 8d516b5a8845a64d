"""The entry to the scheduler: it plans a command's graph, and then shows the plan or runs it."""

from contextlib import closing, suppress
from dataclasses import replace

from ropeway.conf.credentials import redacted
from ropeway.errors import Interrupted, RunFailed, UserError
from ropeway.pipelines.reports import terminal
from ropeway.pipelines.scheduling import ranking
from ropeway.pipelines.scheduling.decision import Action, decide, slurm_tags
from ropeway.pipelines.scheduling.display import alert_to_fallback, show_progress, show_states
from ropeway.pipelines.scheduling.graph import Trial
from ropeway.pipelines.scheduling.parents import Parents
from ropeway.pipelines.scheduling.planning import Plan
from ropeway.pipelines.scheduling.reports import leaderboard
from ropeway.pipelines.scheduling.scheduler import Scheduler
from ropeway.pipelines.scheduling.search.space import Space
from ropeway.pipelines.scheduling.workers.pool import WorkerPool
from ropeway.pipelines.tracking.provenance import variables
from ropeway.pipelines.tracking.run import Run, RunSpec
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.tracking.stored import ID_TAG, StoredRun
from ropeway.pipelines.tracking.sweeps import last_used_tag


class Command:
    """A command's jobs, and the spec of its outermost run: a parent, or the single job's run."""

    def __init__(self, space: Space, spec: RunSpec) -> None:
        self.space, self.spec = space, spec
        self.sweep_id: str | None = None  # the id of the sweep's parent, once trials are ranked
        self.ranked: list[Trial] = []  # the sweep's trials, the best first

    @property
    def has_workers(self) -> bool:
        """Whether the jobs run in other processes, as all but a single run's do."""
        return self.space.is_sweep or bool(self.space.known[()].stages)

    def run(self) -> None:
        """Runs the command's jobs, or for a dry run prints what would happen to each."""
        if not self.has_workers:
            self._run_here(Trial((), self.space.known[()]))
            return
        try:
            with closing(WorkerPool(self.space.config)) as pool:
                plan = Plan(self.space, pool)
                if self.space.config.pipeline.dry_run:
                    self._show(plan)
                elif plan.earlier and plan.has_nothing_new:
                    self._repeat_conclusion(plan, plan.earlier)
                else:
                    self._run_with_workers(plan)
        except Interrupted as error:
            proviso = " without sweep.rerun" if self.space.config.sweep.rerun else ""
            error.add_note(f"The same command{proviso} goes on from here.")
            raise

    def _show(self, plan: Plan) -> None:
        show_states(list(plan.trials.values()), self.space.is_sweep)
        if undrawn := self.space.search.total - len(plan.trials):
            terminal.say(f"The search would draw {undrawn:,} more trials.")

    def _repeat_conclusion(self, plan: Plan, earlier: StoredRun) -> None:
        terminal.say(f"Nothing is new since {earlier}. sweep.rerun=true runs it all again.")
        user_tags = redacted(self.space.config.tracking.run_tags)
        with suppress(UserError):  # the user may have read-only access
            plan.store.set_tags(earlier, last_used_tag() | user_tags)
        self._conclude_sweep(list(plan.trials.values()), earlier.tags[ID_TAG], None)

    def _run_here(self, trial: Trial) -> None:
        """Runs a single job in this process, so that its errors reach the user unchanged."""
        from ropeway.pipelines.scheduling.runner import dry_run, run_job

        node, job, store = trial.scored, trial.job, Store(trial.job.config.tracking)
        if self.spec.resumes:  # the `resume` command has decided already
            variables.require_unchanged(self.spec.resumes, job)
        else:
            node.decision = decision = decide(job, None, store)
            if job.config.pipeline.dry_run:
                dry_run(job)
                node.end_as_decided()
                return show_states([trial], False)
            if decision.action is Action.REUSE:
                return terminal.say(
                    f"This job finished {decision.earlier} before Slurm requeued it."
                )
            self.spec = replace(self.spec, tags=self.spec.tags | slurm_tags(job))
            if earlier := decision.earlier:
                self.spec = replace(self.spec, name=earlier.name, resumes=earlier)
        return run_job(job, self.spec)

    def _run_with_workers(self, plan: Plan) -> None:
        parents = Parents(plan, self.spec)
        with parents.sweep() as sweep:
            self._announce(plan, parents.spec)
            try:
                with show_progress(self.space.search.total, self.space.is_sweep) as display:
                    (scheduler := Scheduler(plan, parents, display)).run()
            finally:
                if sweep is None:
                    show_states(list(plan.trials.values()), False)
            plan.pool.close()
            if edited := scheduler.edited_modules():
                terminal.warn(
                    f"The code changed while this ran ({', '.join(edited)}), so some results are "
                    "from before the change. The same command runs those again."
                )
            if sweep:
                try:
                    self._conclude_sweep(scheduler.trials, parents.spec.run_id, sweep)
                finally:
                    alert_to_fallback(plan.placements)
            elif failure := scheduler.trials[0].failure:
                if isinstance(error := failure.described_error, RunFailed):
                    error.add_note("The same command continues the pipeline from that stage.")
                raise error

    def _announce(self, plan: Plan, spec: RunSpec) -> None:
        if not self.space.is_sweep:
            stages = ", ".join(self.space.known[()].stages)
            return terminal.show_facts({"Pipeline": spec.name, "Stages": stages})
        pool = plan.pool
        pace = f"{self.space.search.total:,}, {pool.trials_at_once} at a time"
        if pool.allotment.threads and not self.space.config.device.threads:
            pace += f", each with device.threads={pool.allotment.threads}"
        facts = {"Sweep": f"{spec.name} (continued)" if spec.resumes else spec.name, "Trials": pace}
        terminal.show_facts(facts | ({"Note": pool.allotment.note} if pool.allotment.note else {}))
        return alert_to_fallback(plan.placements)

    def _conclude_sweep(self, trials: list[Trial], run_id: str, sweep: Run | None) -> None:
        self.sweep_id, self.ranked = run_id, ranking.ranked(trials)
        if self.space.search.is_exhausted:
            terminal.say(f"The space has only {len(trials):,} distinct points, and all were tried.")
        leaderboard.conclude(trials, sweep)
        if failures := [trial.failure for trial in trials if trial.failure]:
            lines = [f"{node.trial.label}: {node.described_error}" for node in failures]
            raise RunFailed("\n  ".join([f"{len(lines)} of {len(trials)} trials failed.", *lines]))
