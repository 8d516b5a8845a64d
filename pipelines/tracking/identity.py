"""What makes two runs the same experiment, for resume, reproduce, sweeps and reuse."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from typing import Any

from ropeway.conf.credentials import redacted
from ropeway.conf.job import Job
from ropeway.conf.nested import flattened, targets_in
from ropeway.conf.schema import INITIAL, Config, Experiment

# Prefixes of the settings that are left out of an identity. They say where a run is recorded or
# executed, or their effect already shows in other settings or in the data's hash.
INCIDENTAL = (
    "tracking.",
    "launcher.",
    "sweep.",
    "vars",
    "device.fallback",
    "parallel.host_index",
    "parallel.coordinator",
    "parallel.timeout",
    "pipeline.dry_run",
    "pipeline.allow_fallback",
    "train.checkpoint",
    "train.data_on_device",
    "dataset.path",
    "dataset.skip_unreadable",
    "dataset.reading_threads",
    "dataset.fingerprint",
)
_PLACEMENT = ("device.", "parallel.", "callbacks", "train.deterministic", "debug.nans")
REPETITIONS = ("seed", "dataset.fold")  # runs that differ only in these repeat one experiment
_RUN_TIME_VALUES = ("seed", "optimizer.lr", "train.label_smoothing")


@dataclass(frozen=True)
class Identity:
    """All that a run's result depends on: its settings, data, inputs, code and device.

    Two runs with the same identity give the same result, up to rounding.
    """

    settings: str
    data: str
    inputs: str  # other runs' outputs, pretrained weights, and what is to be predicted
    code: str  # Ropeway's only; the user's is known once the job has run: see `provenance`
    device: str  # the device that is really used, and the number of them
    kernels: str = ""  # any kernels that replace those of the device's compiler

    @classmethod
    def of(cls, tags: Mapping[str, str]) -> "Identity":
        """Reads a run's identity from its tags. A missing component is the empty string."""
        return cls(*(tags.get(f"identity.{field.name}", "") for field in fields(cls)))

    @property
    def tags(self) -> dict[str, str]:
        return {f"identity.{component}": value for component, value in vars(self).items()}

    def changes(self, later: "Identity") -> list[str]:
        """Returns the names of the components that differ in a later identity."""
        changed = differences(vars(self), vars(later))
        if "device" in changed:  # another device implies other kernels
            changed.pop("kernels", None)
        return list(changed)


def settings(config: Experiment) -> dict[str, Any]:
    """Returns the settings that can change a result, by dotted key."""
    flat = flattened(config.model_dump(mode="json"))
    return {key: value for key, value in flat.items() if not key.startswith(INCIDENTAL)}


def stage_settings(job: Job, named: Collection[str]) -> dict[str, Any]:
    """Returns the settings that a stage depends on, given the names of its parameters.

    Settings that are filled from other stages' outputs are left out, as they count as inputs.
    """
    sections = {*named} - {"pipeline", "from_run", "input"}
    sections |= {*Experiment.model_fields} if "experiment" in named else set()
    sections |= {"device", "parallel"} if "target" in named else set()
    pipeline = job.config.pipeline
    # The stage's name is left out, as it does not affect the result.
    own = pipeline.stage.model_dump(mode="json") | pipeline.model_dump(include={"reference"})
    given = {key: x for key, x in settings(job.config).items() if key.split(".")[0] in sections}
    return {k: x for k, x in (given | flattened(own, "pipeline.")).items() if k not in job.inputs}


def targets(settings: Mapping[str, object]) -> tuple[str, ...]:
    """Returns the value of every `_target_` among flat settings."""
    return tuple(targets_in(dict(settings)))


def experiment_settings(config: Config) -> dict[str, Any]:
    """Returns the settings that define the experiment, whichever device it runs on.

    The settings that are left out affect only rounding, or the step at which training stops. The
    others are as they are stored, so a secret that is given again is no change.
    """
    return redacted(
        {key: x for key, x in settings(config).items() if not key.startswith(_PLACEMENT)}
    )


def compiled_settings(experiment: Experiment) -> dict[str, Any]:
    """Returns the settings that a compiled step may depend on. It gets the others at run time."""
    free = {*_RUN_TIME_VALUES} - ({"seed"} if INITIAL in experiment.teachers.values() else set())
    free -= {"optimizer.lr"} if experiment.optimizers else set()  # theirs are multiples of it
    fixed = {key: x for key, x in settings(experiment).items() if key not in free}
    return fixed | {"optimizer.weight_decay": bool(experiment.optimizer.weight_decay)}


def differences(before: Mapping[str, object], after: Mapping[str, object]) -> dict[str, str]:
    """Returns a phrase for each key whose value differs."""
    absent = "absent"
    pairs = {key: (before.get(key, absent), after.get(key, absent)) for key in {**before, **after}}
    return {key: f"{key} was {old} and is {new}" for key, (old, new) in pairs.items() if old != new}
