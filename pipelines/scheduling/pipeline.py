"""Leading one pipeline: each stage in turn is reused or run."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from ropeway.conf.job import Job
from ropeway.errors import RopewayError, RunFailed, UserError
from ropeway.pipelines import terminal
from ropeway.pipelines.identity import Identity, differences
from ropeway.pipelines.scheduling import inputs, record
from ropeway.pipelines.scheduling.record import Outcome
from ropeway.pipelines.tracking import provenance
from ropeway.pipelines.tracking.journal import Journal
from ropeway.pipelines.tracking.liveness import DIED
from ropeway.pipelines.tracking.names import run_name
from ropeway.pipelines.tracking.run import RunSpec, start_run
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.tracking.stored import StoredRun
from ropeway.pipelines.workers import preflight, reuse
from ropeway.pipelines.workers.placement import Placement
from ropeway.pipelines.workers.pool import WorkerPool
from ropeway.pipelines.workers.reuse import Verdict

_CHANGES_SHOWN = 3


@dataclass
class Shared:
    """The state that a sweep's pipelines share, so that a stage they have in common runs once."""

    locks: dict[Identity, threading.Lock] = field(
        default_factory=lambda: defaultdict(threading.Lock)
    )
    done: dict[Identity, StoredRun] = field(default_factory=dict)


class Pipeline:
    """A pipeline of several stages, each of which is reused or run in a worker, in order."""

    def __init__(
        self,
        job: Job,
        pool: WorkerPool,
        shared: Shared,
        meanwhile: Callable[[], object] = lambda: None,
    ) -> None:
        """Makes every check that needs no stage's output."""
        self._job, self._pool, self._shared = job, pool, shared
        self._store, stages = Store(job.config.tracking), job.stages
        self._outputs: dict[str, dict[str, str]] = {}
        self.placements: set[Placement] = set()
        declared = pool.ask(preflight.declare, [stage.job for stage in stages.values()], meanwhile)
        for name, answer in zip(stages, declared, strict=True):
            if isinstance(answer, UserError):
                raise answer.within(f"stage {name}")
            self._outputs[name] = answer.outputs
            self.placements.add(answer.placement)
        inputs.check(stages, self._outputs)

        self._given = job.config.pipeline.from_run_replaces if job.config.from_run else None
        sources = [name for name, x in stages.items() if not x.inputs and name != self._given]
        found = pool.ask(preflight.inspect, [stages[name].job for name in sources])
        self._inspections = dict(zip(sources, found, strict=True))

    @property
    def origin(self) -> list[dict[str, str]]:
        """The identities of the stages that have no inputs."""
        return [inspection.identity.tags for inspection in self._inspections.values()]

    def check(self) -> None:
        """Builds those of them that will run, which finds the mistakes that need the data."""
        due = [name for name, x in self._inspections.items() if not self._verdict(name, x).is_done]
        mistakes = self._pool.ask(preflight.check, [self._job.stages[name].job for name in due])
        for name, mistake in zip(due, mistakes, strict=True):
            if mistake:
                raise mistake.within(f"stage {name}")

    def foresee(self) -> dict[str, Outcome]:
        outcomes: dict[str, Outcome] = {}
        for name, stage in self._job.stages.items():
            unmade = [".".join(x) for x in stage.inputs.values() if not outcomes[x[0]].run]
            if name == self._given:
                outcomes[name] = self._stand_in(name)
            elif unmade:
                outcomes[name] = Outcome("would run", f"{' and '.join(unmade)} will be new")
            else:
                verdict = self._verdict(name, self._prepared(name, outcomes)[1])
                state, run = ("reused", verdict.earlier) if verdict.is_done else ("would run", None)
                outcomes[name] = Outcome(state, verdict.reason, run, self._outputs[name])
        return outcomes

    def run(self, spec: RunSpec, log: Path | None = None) -> None:
        """With a `log`, the stages print there, and this prints nothing."""
        tracking = self._job.config.tracking
        outcomes = {
            name: Outcome("not run", "an earlier stage stopped", None, outputs)
            for name, outputs in self._outputs.items()
        }
        with start_run(tracking, spec) as parent:
            provenance.record_settings(parent, self._job)
            provenance.record_environment(parent, git_diff=tracking.git_diff)
            try:
                for name in self._job.stages:
                    with _blamed(name, outcomes):
                        outcomes[name] = self._settle(name, outcomes, spec, log)
            finally:
                record.conclude(parent, self._job.stages, outcomes)
                if log is None:
                    terminal.say()
                    record.show(outcomes)

    def _settle(
        self, name: str, outcomes: dict[str, Outcome], parent: RunSpec, log: Path | None
    ) -> Outcome:
        self._store.refresh()
        if name == self._given:
            return self._pointed_to(name, self._stand_in(name), parent)
        job, inspection = self._prepared(name, outcomes)
        with self._shared.locks[inspection.identity]:
            self._store.refresh()  # another trial may just have failed at this stage
            verdict = self._verdict(name, inspection)
            if verdict.is_done:
                reused = Outcome("reused", verdict.reason, verdict.earlier, self._outputs[name])
                return self._pointed_to(name, reused, parent)
            if log is None:
                terminal.heading(f"Stage {name}: {verdict.reason}")
            spec = self._child(name, job, parent, verdict.earlier)
            run = self._shared.done[inspection.identity] = self._execute(job, spec, verdict, log)
        return Outcome("ran", verdict.reason, run, self._outputs[name])

    def _child(self, name: str, job: Job, parent: RunSpec, earlier: StoredRun | None) -> RunSpec:
        journal = Journal.new(job.config.tracking.dir)
        tags = {"stage.name": name, "stage.place": self._place(name)}
        tags |= {f"input.{key}": uri for key, uri in job.inputs.items()}
        if earlier:  # which moves under this start's parent
            tags["mlflow.parentRunId"] = self._store.find(parent.run_id).id
        own_name = earlier.name if earlier else run_name([name], [], {}, journal.id)
        return RunSpec(journal, own_name, parent.run_id, earlier, tags)

    def _pointed_to(self, name: str, outcome: Outcome, parent: RunSpec) -> Outcome:
        tracking = self._job.config.tracking
        journal = Journal.new(tracking.dir)
        own_name = f"{run_name([name], [], {}, journal.id)}-reused"
        spec = RunSpec(journal, own_name, parent.run_id, tags={"stage.name": name})
        record.point_to(tracking, spec, outcome)
        return outcome

    def _execute(self, job: Job, spec: RunSpec, verdict: Verdict, log: Path | None) -> StoredRun:
        if verdict.earlier and verdict.is_hopeless:
            raise RunFailed(f"As in {verdict.earlier}: {verdict.earlier.tags.get('error')}")
        try:
            error = self._pool.start(job, spec, None, log).result()
        except BrokenExecutor as death:
            raise RunFailed(DIED) from death
        except KeyboardInterrupt:
            if log is None:  # a sweep closes its own pool
                self._pool.close()  # so that the child ends before its parent
            raise
        if error:
            raise error
        self._store.refresh()
        return self._store.find(spec.run_id)

    def _prepared(
        self, name: str, outcomes: dict[str, Outcome]
    ) -> tuple[Job, preflight.Inspection]:
        job = inputs.filled(self._job.stages[name], outcomes, self._store)
        return job, self._inspections.get(name) or self._pool.ask(preflight.inspect, [job])[0]

    def _stand_in(self, name: str) -> Outcome:
        run = self._store.find_weights(str(self._job.config.from_run))
        return Outcome("given", "from_run stands in", run, self._outputs[name])

    def _verdict(self, name: str, inspection: preflight.Inspection) -> Verdict:
        if run := self._shared.done.get(inspection.identity):
            return Verdict("done for another trial", run)
        if self._job.config.sweep.rerun:
            return reuse.FORCED
        verdict = reuse.look_up(self._store, inspection.identity)
        if verdict is reuse.NEW and (changes := self._changes(name, inspection)):
            return Verdict("; ".join(changes[:_CHANGES_SHOWN]))
        return verdict

    def _changes(self, name: str, inspection: preflight.Inspection) -> list[str]:
        """How its settings differ from those that it last ran with in this pipeline."""
        last = next(self._store.runs(f"tags.`stage.place` = '{self._place(name)}'"), None)
        if last is None:
            return []
        now = {key: str(x) for key, x in inspection.settings.items() if key in last.params}
        changes = differences({key: last.params[key] for key in now}, now)
        is_another_experiment = bool(changes.keys() & {"dataset._target_", "model._target_"})
        return [] if is_another_experiment else list(changes.values())

    def _place(self, name: str) -> str:
        return run_name([self._job.choices.get("pipeline", ""), name], [], {}, "")


@contextmanager
def _blamed(name: str, outcomes: dict[str, Outcome]) -> Iterator[None]:
    outcomes[name] = replace(outcomes[name], state="stopped", reason="")
    try:
        yield
    except RopewayError as error:
        outcomes[name] = replace(outcomes[name], state="FAILED")
        raise error.within(f"stage {name}") from error
