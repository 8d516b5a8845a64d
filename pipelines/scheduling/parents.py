"""The parents of a graph's runs: one for the sweep, and one for each trial that has stages."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from ropeway.errors import UserError
from ropeway.pipelines.scheduling.decision import STABLE_NAME_TAG, SWEEP_TAG
from ropeway.pipelines.scheduling.graph import Node, Trial
from ropeway.pipelines.scheduling.planning import Plan
from ropeway.pipelines.scheduling.reports import lineage
from ropeway.pipelines.tracking.journal import Journal
from ropeway.pipelines.tracking.provenance import recording
from ropeway.pipelines.tracking.run import Run, RunSpec, run_name, start_run
from ropeway.pipelines.tracking.stored import WEIGHTS_TAG
from ropeway.pipelines.tracking.sweeps import last_used_tag
from ropeway.pipelines.tracking.ui import route


class Parents:
    """Opens and closes a command's parents, and puts each job's run under the right one.

    `spec` describes the outermost parent: that of the sweep, or else that of the single pipeline.
    """

    def __init__(self, plan: Plan, spec: RunSpec) -> None:
        self._plan, self._tracking, self.spec = plan, plan.space.config.tracking, spec
        self.journal = spec.journal
        self._open: dict[Trial, tuple[Run, ExitStack]] = {}
        self._journals: dict[Trial, Journal] = {}

    @contextmanager
    def sweep(self) -> Iterator[Run | None]:
        """Yields the sweep's parent, or None without a sweep. An earlier one is continued."""
        plan = self._plan
        if not plan.space.is_sweep:
            yield None
            return
        self.spec = new = replace(self.spec, tags={"sweep.key": plan.key})
        with ExitStack() as stack:
            try:
                if earlier := plan.earlier:
                    self.spec = replace(new, name=earlier.name, resumes=earlier)
                run = stack.enter_context(start_run(self._tracking, self.spec))
            except UserError:
                if self.spec is new:
                    raise
                self.spec = new  # another command has just continued the earlier sweep
                run = stack.enter_context(start_run(self._tracking, new))
            recording.record_sweep(run, plan.space.overrides, plan.space.known.values())
            run.tags(last_used_tag())
            yield run

    def open(self, trial: Trial) -> None:
        """Starts a trial's parent. The winner's parent is opened a second time, to publish."""
        if not trial.is_staged:
            return
        spec, store = self.spec, self._plan.store
        if self._plan.space.is_sweep:
            store.delivered(self.journal)  # a parent must be in the store before its children
            earlier = store.delivered(self._journals[trial]) if trial in self._journals else None
            spec = replace(self._trial_spec(trial), resumes=earlier)
        stack = ExitStack()
        run = stack.enter_context(start_run(self._tracking, spec))
        self._open[trial], self._journals[trial] = (run, stack), spec.journal
        trial.parent_id = spec.run_id
        if not spec.resumes:
            recording.record_pipeline(run, trial.job)

    def close(self, trial: Trial, error: BaseException | None = None) -> None:
        """Ends a trial's parent, with the command's `error` or a failed stage's, if any."""
        if trial not in self._open:
            return
        run, stack = self._open.pop(trial)
        try:
            lineage.record(run, trial)
        finally:
            error = error or (trial.failure.described_error if trial.failure else None)
            stack.__exit__(type(error) if error else None, error, None)

    def spec_for(self, node: Node) -> RunSpec:
        """Returns the spec of the run that a node is about to start or resume."""
        trial, earlier = node.trial, node.decision.earlier if node.decision else None
        tags = {STABLE_NAME_TAG: node.stable_name}
        if self._plan.space.is_sweep:
            tags[SWEEP_TAG] = self.spec.run_id
        if trial.is_staged:
            spec = self._stage_spec(node)
            tags |= {f"input.{key}": uri for key, uri in node.job.inputs.items()}
            # This also moves a resumed run under its new parent.
            tags["mlflow.parentRunId"] = self._plan.store.delivered(self._journals[trial]).id
        else:
            spec = self._trial_spec(trial)
            # A resumed run stays under its first parent, and keeps its number there.
            spec = replace(spec, tags={}) if earlier else spec
        name = earlier.name if earlier else spec.name
        return replace(spec, name=name, resumes=earlier, tags=spec.tags | tags)

    def link_reused(self, node: Node) -> None:
        """Gives a reused stage a child run that has no results, and links to the reused run."""
        if not (node.trial.is_staged and node.run):
            return
        spec, link = self._stage_spec(node), route(node.run.experiment_id, node.run.id)
        with start_run(self._tracking, replace(spec, name=f"{spec.name}-reused")) as run:
            note = f"Not run again. Its results are in [{node.run.id}]({link})."
            run.tags({"stage.reused": node.run.id, "mlflow.note.content": note})
            if node.run.has_weights:
                run.tags({WEIGHTS_TAG: node.run.id})

    def _trial_spec(self, trial: Trial) -> RunSpec:
        journal = Journal.new(self._tracking.dir)
        name = run_name([], trial.point, trial.job.choices, journal.id)
        tags = {"sweep.number": str(trial.number), "sweep.point": json.dumps(trial.point)}
        return RunSpec(journal, name, self.spec.run_id, tags=tags)

    def _stage_spec(self, node: Node) -> RunSpec:
        journal = Journal.new(self._tracking.dir)
        name = run_name([node.name], [], {}, journal.id)
        return RunSpec(journal, name, node.trial.parent_id, tags={"stage.name": node.name})
