"""What makes two runs the same experiment. Resume, reproduce and sweeps all ask here."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from ropeway.conf.schema import Config, Experiment, flattened

# Where a run is recorded and carried out, and what the data's own hash speaks for.
INCIDENTAL = (
    "tracking.",
    "launcher.",
    "sweep.",
    "train.checkpoint",
    "dataset.path",
    "dataset.skip_unreadable",
)
_PLACEMENT = ("device.", "parallel.", "callbacks", "train.deterministic")


_RUN_TIME_VALUES = ("seed", "optimizer.lr", "train.label_smoothing")


@dataclass(frozen=True)
class Identity:
    """Two runs with the same identity give the same result, but for rounding."""

    settings: str
    data: str
    code: str
    device: str  # the one really used, and how many

    @classmethod
    def of(cls, tags: Mapping[str, str]) -> "Identity":
        return cls(*(tags.get(f"identity.{part.name}", "") for part in fields(cls)))

    @property
    def tags(self) -> dict[str, str]:
        return {f"identity.{part}": value for part, value in vars(self).items()}

    def changes(self, later: "Identity") -> list[str]:
        return list(differences(vars(self), vars(later)))


def settings(config: Experiment) -> dict[str, Any]:
    """All that can change a result."""
    flat = flattened(config.model_dump(mode="json"))
    return {key: value for key, value in flat.items() if not key.startswith(INCIDENTAL)}


def experiment_settings(config: Config) -> dict[str, Any]:
    """Those that can change it by more than rounding, or by where it stops."""
    return {key: value for key, value in settings(config).items() if not key.startswith(_PLACEMENT)}


def compiled_settings(experiment: Experiment) -> dict[str, Any]:
    """Those that a compiled step may depend on. It is given the others at run time."""
    fixed = {key: x for key, x in settings(experiment).items() if key not in _RUN_TIME_VALUES}
    return fixed | {"optimizer.weight_decay": bool(experiment.optimizer.weight_decay)}


def differences(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, str]:
    """A phrase for each key whose value differs."""
    absent = "absent"
    pairs = {key: (before.get(key, absent), after.get(key, absent)) for key in {**before, **after}}
    return {key: f"{key} was {old} and is {new}" for key, (old, new) in pairs.items() if old != new}


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
