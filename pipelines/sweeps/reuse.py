"""Whether a trial has to run, and why."""

from collections import defaultdict

from ropeway.pipelines.identity import Identity
from ropeway.pipelines.sweeps.trial import State, Trial
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.tracking.stored import StoredRun


def look_up(store: Store, trial: Trial, parent: StoredRun | None) -> None:
    """Settle a trial from the store if that holds its result. Else say why it runs."""
    alike = list(store.runs(f"tags.`identity.settings` = '{trial.identity.settings}'"))
    same = [run for run in alike if _is_same(run, trial.identity) and _counts_for(run, parent)]
    run = next((run for run in same if run.status == "FINISHED"), same[0] if same else None)
    if run is None:
        changed = Identity.of(alike[0].tags).changes(trial.identity) if alike else []
        trial.reason = f"{' and '.join(changed)} changed" if changed else "new"
        return
    trial.earlier, trial.tags = run, dict(run.tags)
    curves = [name for name in run.metrics if name.startswith("val/") or name == "train/loss"]
    wanted = [n for n in curves if n.endswith(("/loss", f"/{trial.job.config.train.monitor}"))]
    trial.history = defaultdict(
        dict, {name: {0: x} for name, x in run.metrics.items()} | store.history(run, wanted)
    )
    if run.status == "FINISHED":
        trial.state = State.PRUNED if "pruned_at" in run.tags else State.FINISHED
        trial.reason = "done before"
    elif "diverged_at" in run.tags:  # it would do the same again
        trial.state, trial.reason, trial.error = (
            State.FAILED,
            "diverged before",
            run.tags.get("error", "It diverged."),
        )
    else:
        trial.reason = "resumed after " + (
            "a failure" if run.status == "FAILED" else "an interruption"
        )


def _is_same(run: StoredRun, identity: Identity) -> bool:
    """A resume may have moved a run to another device since it was given its identity."""
    places = run.tags.get("device.history", identity.device).split("; ")
    return Identity.of(run.tags) == identity and {x.partition(" from")[0] for x in places} == {
        identity.device
    }


def _counts_for(run: StoredRun, parent: StoredRun | None) -> bool:
    """A pruned run is an answer only within the search that pruned it."""
    return "pruned_at" not in run.tags or (
        parent is not None and run.tags.get("mlflow.parentRunId") == parent.id
    )
