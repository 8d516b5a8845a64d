"""Whether the variables that a run's settings refer to still have the values that it ran with."""

from collections.abc import Mapping

from ropeway.conf.credentials import REFERENCE
from ropeway.conf.job import Job
from ropeway.errors import UserError
from ropeway.pipelines.tracking.identity import experiment_settings
from ropeway.pipelines.tracking.provenance.concealing import are_comparable, keyed_hash
from ropeway.pipelines.tracking.stored import StoredRun

PREFIX = "variable."  # of the tags that hold a hash of each variable's value


def tags_of(job: Job) -> dict[str, str]:
    """Returns a tag for each variable that the experiment refers to, unless it holds a secret."""
    referred = {*REFERENCE.findall(str(experiment_settings(job.config)))}
    return {
        PREFIX + name: keyed_hash(value, job.config.tracking)
        for name, value in job.hidden.variables.items()
        if name in referred and value not in job.hidden.secrets
    }


def changed_since(tags: Mapping[str, str], job: Job, *, if_in_doubt: bool = False) -> list[str]:
    """Returns the variables that give the job other settings than the run with these tags had.

    `if_in_doubt` includes those that cannot be compared, as the run had another `tracking.dir`.
    """
    pairs = {key: (tags[key], x) for key, x in tags_of(job).items() if key in tags}
    return [
        key.removeprefix(PREFIX)
        for key, (old, new) in pairs.items()
        if old != new and (if_in_doubt or are_comparable(old, new))
    ]


def require_unchanged(run: StoredRun, job: Job) -> None:
    """Refuses to resume a run whose settings the environment has changed."""
    if "edits" not in job.config.tracking.trust and (names := changed_since(run.tags, job)):
        raise UserError(
            f"The settings of {run} read {' and '.join(names)} from the environment, which had "
            "another value when it began. Set that value again, or add tracking.trust=edits."
        )
