"""What makes two runs the same experiment. Resume, reproduce and sweeps all ask here."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from ropeway.conf.schema import Config, flattened

# Where a run is recorded and carried out, and what the data's own hash speaks for.
_INCIDENTAL = ("tracking.", "launcher.", "sweep.", "train.checkpoint", "dataset.path")
_PLACEMENT = ("device.", "parallel.", "callbacks", "train.deterministic")


def settings(config: Config) -> dict[str, Any]:
    """All that can change a result."""
    flat = flattened(config.model_dump(mode="json"))
    return {key: value for key, value in flat.items() if not key.startswith(_INCIDENTAL)}


def experiment_settings(config: Config) -> dict[str, Any]:
    """Those that can change it by more than rounding, or by where it stops."""
    return {key: value for key, value in settings(config).items() if not key.startswith(_PLACEMENT)}


def differences(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, str]:
    """A phrase for each key whose value differs."""
    absent = "absent"
    pairs = {key: (before.get(key, absent), after.get(key, absent)) for key in {**before, **after}}
    return {key: f"{key} was {old} and is {new}" for key, (old, new) in pairs.items() if old != new}


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
