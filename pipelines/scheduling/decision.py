"""The decision whether a job runs, resumes or is reused, and the reason for it.

A run is reused only if running the job would give the same result. In any doubt, the job runs.
"""

import enum
from dataclasses import dataclass

from ropeway.conf.credentials import redacted
from ropeway.conf.job import Job
from ropeway.conf.scheduler import slurm_job, slurm_restarts
from ropeway.pipelines.scheduling.workers.preflight import Inspection
from ropeway.pipelines.tracking import identity, registry
from ropeway.pipelines.tracking.identity import Identity
from ropeway.pipelines.tracking.provenance import code, dependencies
from ropeway.pipelines.tracking.provenance.concealing import private_digest
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.tracking.stored import MIXED_TAG, StoredRun

STABLE_NAME_TAG = "stage.place"  # see `Node.stable_name`
SWEEP_TAG = "sweep.run"  # on a job's run: the id of the sweep that started it
_CHANGES_SHOWN = 3


class Action(enum.Enum):
    """What becomes of a job."""

    RUN = enum.auto()
    RESUME = enum.auto()
    REUSE = enum.auto()
    WAIT = enum.auto()  # another command has claimed the job, or is running it
    SKIP = enum.auto()  # an earlier stage stopped, or another trial is the best


@dataclass(frozen=True)
class Decision:
    """An action, the reason for it, and the earlier run that it reuses or resumes."""

    action: Action
    reason: str
    earlier: StoredRun | None = None
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.reason}: {self.detail}" if self.detail else self.reason


def decide(
    job: Job,
    inspection: Inspection | None,
    store: Store,
    stable_name: str = "",
    sweep: str | None = None,
) -> Decision:
    """Looks at a job's identity and the store, and decides whether the job has to run.

    A single run has no `inspection`. `stable_name` finds the last run of the same node, so that the
    reason can say what changed. `sweep` is the id of the sweep being continued: a pruned run is
    reused only if that sweep pruned it.
    """
    if inspection is None:
        return _for_a_single_run(job, store)
    if job.config.sweep.rerun:
        return Decision(Action.RUN, "sweep.rerun is set")
    unfinished, objections = [], []
    for run in store.runs(f"tags.`identity.settings` = '{inspection.identity.settings}'"):
        if run.status == "RUNNING" and not run.is_alive():
            run = store.settled(run)
        if objection := _objection(run, inspection, store, sweep):
            objections.append(objection)
        elif run.status == "FINISHED":
            return Decision(Action.REUSE, "done before", run)
        else:
            unfinished.append(run)
    if alive := next(filter(StoredRun.is_alive, unfinished), None):
        return Decision(Action.WAIT, "another command is running it", detail=str(alive))
    if unfinished:
        return _for_an_unfinished_run(unfinished[0])
    return objections[0] if objections else _for_new_settings(job, inspection, store, stable_name)


def slurm_tags(job: Job) -> dict[str, str]:
    """Returns the tag by which a single run finds itself again after Slurm has requeued it."""
    if not slurm_job():
        return {}
    command = identity.settings(job.config) | {"job": slurm_job(), "overrides": job.overrides}
    return {"slurm.command": private_digest(command, job.config.tracking)}


def _for_a_single_run(job: Job, store: Store) -> Decision:
    conditions = [f"tags.`{key}` = '{value}'" for key, value in slurm_tags(job).items()]
    earlier = next(store.runs(*conditions), None) if conditions and slurm_restarts() else None
    if earlier and earlier.status == "FINISHED":
        return Decision(Action.REUSE, "finished before Slurm requeued the job", earlier)
    if earlier and "resumable" in earlier.tags:
        return Decision(Action.RESUME, "Slurm requeued the job", earlier)
    return Decision(Action.RUN, "a single run always runs")


def _objection(
    run: StoredRun, inspection: Inspection, store: Store, sweep: str | None
) -> Decision | None:
    """Returns a decision to run again if a run with the job's settings cannot be used."""

    def rerun(reason: str, *details: str) -> Decision:
        return Decision(Action.RUN, reason, detail=_shortened_list(list(details), ", "))

    changed = Identity.of(run.tags).changes(inspection.identity)
    if modules := code.changed_since(run.tags, inspection.modules):
        changed = list(dict.fromkeys([*changed, "code"]))
    if changed:
        return rerun(f"{' and '.join(changed)} changed", *modules)
    if names := dependencies.changed_since(run.tags, store.tracking):
        return rerun("what its code reads changed", *names)
    if MIXED_TAG in run.tags:
        return rerun(f"its run was resumed with other {run.tags[MIXED_TAG]}")
    if not run.devices <= {inspection.identity.device}:
        return rerun("its run was resumed on another device")
    if run.was_pruned and run.tags.get(SWEEP_TAG) != sweep:
        return rerun("another search pruned it")
    if run.tags.get("reusable") == "false":
        return rerun("it writes outside its run")
    if run.status == "FINISHED" and not registry.alias_is_unchanged(store, run):
        return rerun("the alias moved")
    if run.status == "FINISHED" and (lost := store.lost_artifacts(run)):
        return rerun("its artifacts were deleted", *lost)
    return None


def _for_an_unfinished_run(run: StoredRun) -> Decision:
    if "diverged_at" in run.tags:  # the job would only diverge again
        return Decision(Action.REUSE, "diverged before", run)
    cause = "a failure" if run.status == "FAILED" else "an interruption"
    if run.metrics and "resumable" not in run.tags:  # no checkpoint, and MLflow keeps the metrics
        return Decision(Action.RUN, f"again after {cause}")
    return Decision(Action.RESUME, f"resumed after {cause}", run)


def _for_new_settings(job: Job, inspection: Inspection, store: Store, stable_name: str) -> Decision:
    """Decides that the job runs, and says how it differs from the node's last run."""
    same_name = store.runs(f"tags.`{STABLE_NAME_TAG}` = '{stable_name}'")
    last = next(same_name, None)
    if last is None or last.tags.get("identity.settings") == inspection.identity.settings:
        return Decision(Action.RUN, "new")
    current = {
        key: str(x) for key, x in redacted(inspection.settings).items() if key in last.params
    }
    if not job.config.device.threads:  # the run recorded the number that its worker was allotted
        current.pop("device.threads", None)
    changes = identity.differences({key: last.params[key] for key in current}, current)
    if changes.keys() & {"dataset._target_", "model._target_"}:  # another experiment altogether
        return Decision(Action.RUN, "new")
    if not changes and (modules := code.changed_since(last.tags)):  # a release may change the keys
        return Decision(Action.RUN, "code changed", detail=_shortened_list(modules, ", "))
    detail = _shortened_list([*changes.values()], "; ")
    return Decision(Action.RUN, "settings changed", detail=detail)


def _shortened_list(items: list[str], separator: str) -> str:
    more = [f"and {len(items) - _CHANGES_SHOWN} more"] if len(items) > _CHANGES_SHOWN else []
    return separator.join([*items[:_CHANGES_SHOWN], *more])
