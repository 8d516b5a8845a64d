"""Composing a job that builds on a stored run."""

from collections.abc import Sequence

from ropeway.conf.composer import Composer, Inherited
from ropeway.conf.overrides import key_of, quoted
from ropeway.conf.schema import Experiment, Job, TrackingConfig
from ropeway.errors import UserError
from ropeway.pipelines import terminal
from ropeway.pipelines.tracking.store import Store, StoredRun

_KEPT_WITH_THE_WEIGHTS = ("model", "dataset.image_size", "dataset.mean", "dataset.std")


class JobMaker:
    """Composes jobs. With `from_run`, that run's settings take the place of the defaults."""

    def __init__(self, composer: Composer) -> None:
        self._composer = composer
        self._found: dict[str, tuple[StoredRun, Inherited]] = {}

    def __call__(self, overrides: Sequence[str]) -> Job:
        # The other overrides may name keys that only the stored config has.
        locating = [line for line in overrides if _locates_the_run(line)]
        reference = self._composer.setting("from_run", locating)
        if reference is None:
            return self._composer.job(overrides)
        for key in map(key_of, overrides):
            if any(f"{key}.".startswith(f"{kept}.") for kept in _KEPT_WITH_THE_WEIGHTS):
                raise UserError(f"from_run brings its own model and preprocessing. Remove {key}.")
        if reference not in self._found:
            self._found[reference] = _look_up(str(reference), self._composer.tracking(locating))
        run, inherited = self._found[reference]
        pinned = [line for line in overrides if key_of(line) != "from_run"]
        return self._composer.job([*pinned, f"from_run={quoted(run.id)}"], inherited)


def _locates_the_run(line: str) -> bool:
    return key_of(line).split(".")[0] in ("from_run", "tracking", "experiment", "pipeline", "hydra")


def _look_up(reference: str, tracking: TrackingConfig) -> tuple[StoredRun, Inherited]:
    store = Store(tracking)
    run = store.find(reference, latest_with={"weights.step": "%"})
    if "weights.step" not in run.tags or "weights.sha256" not in run.tags:
        raise UserError(f"from_run={run} holds no weights. Choose a finished training run.")
    if reference == "latest":
        terminal.say(f"The latest run with weights is {run}.")
    return run, inherited_from(store, run, list(Experiment.model_fields))


def inherited_from(store: Store, run: StoredRun, sections: Sequence[str]) -> Inherited:
    stored = store.config(run)
    return Inherited(
        sections={name: stored[name] for name in sections if name in stored},
        choices={
            name: run.params[name]
            for name in sections
            if f"{name}._target_" in run.params and name in run.params
        },
    )
