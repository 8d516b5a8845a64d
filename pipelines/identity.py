"""What makes two runs the same experiment. Resume, reproduce, sweeps and reuse all ask here."""

import hashlib
import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from typing import Any

from ropeway.conf.job import Job
from ropeway.conf.schema import Config, Experiment, flattened, targets_in

# Where a run is recorded and carried out, what other settings hold again,
# and what the data's own hash speaks for.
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
    "dataset.path",
    "dataset.skip_unreadable",
)
_PLACEMENT = ("device.", "parallel.", "callbacks", "train.deterministic", "debug.nans")


REPETITIONS = ("seed", "dataset.fold")  # runs that differ only in these try one setting
_RUN_TIME_VALUES = ("seed", "optimizer.lr", "train.label_smoothing")


@dataclass(frozen=True)
class Identity:
    """All that a run's result depends on: its settings, data, inputs, code and device.

    Two runs with the same identity give the same result, but for rounding.
    """

    settings: str
    data: str
    inputs: str  # other runs' outputs, pretrained weights, and what is to be predicted
    code: str  # Ropeway's. The user's is known only once the job has run: see `tracking.code`
    device: str  # the one really used, and how many
    kernels: str = ""  # any that the device uses in place of its compiler's

    @classmethod
    def of(cls, tags: Mapping[str, str]) -> "Identity":
        return cls(*(tags.get(f"identity.{part.name}", "") for part in fields(cls)))

    @property
    def tags(self) -> dict[str, str]:
        return {f"identity.{part}": value for part, value in vars(self).items()}

    def changes(self, later: "Identity") -> list[str]:
        changed = differences(vars(self), vars(later))
        if "device" in changed:  # which has other kernels as a matter of course
            changed.pop("kernels", None)
        return list(changed)


def settings(config: Experiment) -> dict[str, Any]:
    """Returns the settings that can change a result, by dotted key."""
    flat = flattened(config.model_dump(mode="json"))
    return {key: value for key, value in flat.items() if not key.startswith(INCIDENTAL)}


def stage_settings(job: Job, named: Collection[str]) -> dict[str, Any]:
    """Returns the settings that a stage depends on, given the parameters that it takes.

    Those that other stages' outputs fill are left out, as they count among its inputs.
    """
    sections = {*named} - {"pipeline", "from_run", "input"}
    sections |= {*Experiment.model_fields} if "experiment" in named else set()
    sections |= {"device", "parallel"} if "target" in named else set()
    pipeline = job.config.pipeline  # a stage's name in it changes nothing
    own = pipeline.stage.model_dump(mode="json") | pipeline.model_dump(include={"reference"})
    given = {key: x for key, x in settings(job.config).items() if key.split(".")[0] in sections}
    return {k: x for k, x in (given | flattened(own, "pipeline.")).items() if k not in job.inputs}


def targets(settings: Mapping[str, Any]) -> tuple[str, ...]:
    """Returns the value of every `_target_` among flat settings."""
    return tuple(targets_in(dict(settings)))


def experiment_settings(config: Config) -> dict[str, Any]:
    """Returns the settings that define the experiment, whichever device it runs on.

    Those left out change a result only by rounding, or by where training stops.
    """
    return {key: value for key, value in settings(config).items() if not key.startswith(_PLACEMENT)}


def compiled_settings(experiment: Experiment) -> dict[str, Any]:
    """Returns the settings that a compiled step may depend on. It gets the others at run time."""
    fixed = {key: x for key, x in settings(experiment).items() if key not in _RUN_TIME_VALUES}
    return fixed | {"optimizer.weight_decay": bool(experiment.optimizer.weight_decay)}


def differences(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, str]:
    """Returns a phrase for each key whose value differs."""
    absent = "absent"
    pairs = {key: (before.get(key, absent), after.get(key, absent)) for key in {**before, **after}}
    return {key: f"{key} was {old} and is {new}" for key, (old, new) in pairs.items() if old != new}


def digest(value: Any) -> str:
    """Returns the SHA-256 of a value's JSON, in hexadecimal, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
