"""Composing a job that builds on a stored run."""

import shlex
from collections.abc import Collection, Sequence

from ropeway.conf.composer import Composer, selects
from ropeway.conf.credentials import restored
from ropeway.conf.inherited import (
    INHERITED_WITH_WEIGHTS,
    Inherited,
    refuse_changes_to_stored_model,
)
from ropeway.conf.job import Job
from ropeway.conf.nested import flattened
from ropeway.conf.overrides import key_of, quoted
from ropeway.conf.paths import kind_of_source
from ropeway.conf.scheduler import job_variable
from ropeway.conf.schema import AVERAGE, INITIAL, Config, TrackingConfig
from ropeway.errors import UserError
from ropeway.pipelines.reports import terminal
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.tracking.stored import StoredRun
from ropeway.pipelines.tracking.trust import require_harmless

# Other splits of the same data would test the weights on their own training examples.
_ALWAYS_INHERITED = (
    "dataset.split_seed",
    "dataset.val_fraction",
    "dataset.test_fraction",
    "dataset.infer_splits",
    "dataset.folds",
    "dataset.fold",
    "tracking.git_diff",
)


class JobMaker:
    """A composer of jobs in which the settings of any `from_run` replace the defaults."""

    def __init__(self, composer: Composer) -> None:
        self._composer = composer
        self._found: dict[str, tuple[StoredRun, Inherited]] = {}

    def __call__(self, overrides: Sequence[str]) -> Job:
        store_overrides = locating(overrides, "from_run", "experiment", "pipeline")
        # With the job's own options included, Hydra need not read the files a second time.
        early = [x for x in overrides if x in store_overrides or selects(x, self._composer.groups)]
        reference = self._composer.setting("from_run", early)
        if reference is None:
            return self._runs_pinned(self._composer.job(overrides))
        refuse_changes_to_stored_model(overrides)
        run, inherited = self._stored(str(reference), self._composer.tracking(store_overrides))
        pinned = [line for line in overrides if key_of(line) != "from_run"]
        return self._composer.job([*pinned, f"from_run={quoted(run.id)}"], inherited)

    def _runs_pinned(self, job: Job) -> Job:
        """Replaces the runs that give weights by their ids, as `latest` or a name is not stable."""
        config, pinned = job.config, {}
        sources = {
            f"teachers.{k}": x for k, x in config.teachers.items() if x not in (INITIAL, AVERAGE)
        }
        for key, source in (sources | {"model.pretrained": config.model.source}).items():
            if source and kind_of_source(source) == "run":
                try:
                    pinned[key] = self._stored(source, config.tracking)[0].id
                except UserError as error:
                    raise UserError(f"{key}: {error}") from error
        others = [line for line in job.overrides if key_of(line) not in pinned]
        lines = [f"{key}={quoted(run_id)}" for key, run_id in pinned.items()]
        return self._composer.job([*others, *lines]) if pinned else job

    def _stored(self, reference: str, tracking: TrackingConfig) -> tuple[StoredRun, Inherited]:
        if reference not in self._found:
            self._found[reference] = _look_up(reference, tracking)
        return self._found[reference]


def locating(overrides: Sequence[str], *more: str) -> list[str]:
    """Returns the overrides that say where the store is, and those of the sections in `more`.

    The other overrides must wait, as they may name keys that only a stored config has.
    """
    return [
        line
        for line in overrides
        if key_of(line).split(".")[0] in ("tracking", "hydra", "vars", *more)
    ]


def _look_up(reference: str, tracking: TrackingConfig) -> tuple[StoredRun, Inherited]:
    store = Store(tracking)
    run = store.find_weights(reference)
    if reference == "latest":
        terminal.say(f"The latest run with weights is {run}.")
    return run, _inherited_from(store, run, INHERITED_WITH_WEIGHTS)


def _inherited_from(store: Store, run: StoredRun, sections: Collection[str]) -> Inherited:
    """Returns these sections of a stored run's config, for a new job to inherit."""
    config = store.config(run)
    stored = {name: value for name, value in config.items() if name in sections}
    if not store.started_here(run):
        require_harmless(restored(stored), str(run), store.tracking)
    groups = [name for name, value in stored.items() if isinstance(value, dict) and value]
    choices = {name: option for name in groups if (option := run.choice(name))}
    return Inherited(
        stored, choices, {key: flattened(config).get(key) for key in _ALWAYS_INHERITED}
    )


def whole_config(store: Store, run: StoredRun) -> Inherited:
    """Returns a stored run's config for a job that resumes or repeats it.

    It leaves out `tracking`, `sweep`, `launcher` and the hosts' rendezvous settings. Inside a
    scheduled job, it also drops a fallback that the run's own overrides did not ask for.
    """
    sections = Config.model_fields.keys() - {"tracking", "sweep", "launcher"}
    inherited = _inherited_from(store, run, sections)
    parallel = inherited.sections["parallel"]
    parallel |= {
        "hosts": 1 if parallel["devices"] == 1 else None,
        "host_index": None,
        "coordinator": None,
    }
    asked_for_fallback = "device.fallback" in map(
        key_of, shlex.split(run.tags.get("overrides", ""))
    )
    if job_variable() and not asked_for_fallback:
        inherited.sections["device"]["fallback"] = None
    return inherited
