"""Whether a job has to run, and why."""

import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass

from ropeway.conf.credentials import redacted
from ropeway.conf.job import Job
from ropeway.pipelines.identity import Identity
from ropeway.pipelines.tracking import registry
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.tracking.stored import StoredRun


@dataclass(frozen=True)
class Verdict:
    """The decision whether a job runs anew, resumes a run or reuses one, with the reason."""

    reason: str
    earlier: StoredRun | None = None  # the run that holds the result, or that is to be resumed

    @property
    def is_done(self) -> bool:
        return self.earlier is not None and self.earlier.status == "FINISHED"

    @property
    def is_hopeless(self) -> bool:
        return self.earlier is not None and "diverged_at" in self.earlier.tags


NEW, FORCED = Verdict("new"), Verdict("sweep.rerun is set")


def look_up(
    store: Store,
    identity: Identity,
    counts: Callable[[StoredRun], bool] = lambda run: not run.was_pruned,
) -> Verdict:
    """Searches the store for runs of this identity, and decides whether the job has to run."""
    alike = list(store.runs(f"tags.`identity.settings` = '{identity.settings}'"))
    same = [run for run in alike if _is_same(run, identity) and counts(run)]
    if any(run.tags.get("reusable") == "false" for run in same):
        return Verdict("it writes outside its run")
    if not same:
        changed = Identity.of(alike[0].tags).changes(identity) if alike else []
        return Verdict(f"{' and '.join(changed)} changed") if changed else NEW
    if finished := [run for run in same if run.status == "FINISHED"]:
        valid = next((run for run in finished if registry.is_as_seen_by(store, run)), None)
        return Verdict("done before", valid) if valid else Verdict("the alias moved")
    run = same[0]
    if "diverged_at" in run.tags:  # it would do the same again
        return Verdict("diverged before", run)
    cause = "a failure" if run.status == "FAILED" else "an interruption"
    if run.metrics and "resumable" not in run.tags:  # MLflow cannot replace those
        return Verdict(f"again after {cause}")
    return Verdict(f"resumed after {cause}", run)


def ran_with_other_code(store: Store, identity: Identity, job: Job) -> bool:
    """Returns whether a job's overrides have run before, with other code.

    Another release has other keys, so its runs never have this job's settings.
    """
    overrides = shlex.join(redacted(job.overrides))
    pattern = re.sub(r"[^\w=. ]", "_", overrides, flags=re.ASCII)  # a filter cannot escape quotes
    return any(
        run.tags["overrides"] == overrides and Identity.of(run.tags).code not in ("", identity.code)
        for run in store.runs(f"tags.overrides LIKE '{pattern}'")
    )


def _is_same(run: StoredRun, identity: Identity) -> bool:
    """A resume may have moved a run to another device since it was given its identity."""
    return Identity.of(run.tags) == identity and run.devices <= {identity.device}
