"""Settings that a job takes over from a stored run, or from its pipeline."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ropeway.conf.nested import is_within
from ropeway.conf.overrides import key_of
from ropeway.conf.schema import Experiment
from ropeway.errors import UserError

_KEPT_WITH_THE_WEIGHTS = (
    "model",
    "task",
    "dataset.image_size",
    "dataset.mean",
    "dataset.std",
    "dataset.scaling",
    "dataset.normalize",
    "dataset.input_kind",
    "dataset.text_length",
)
# The sections of a stored config that `from_run` takes as the defaults.
INHERITED_WITH_WEIGHTS = tuple(name for name in Experiment.model_fields if name != "debug")


@dataclass(frozen=True)
class Inherited:
    """Sections of another config that replace the defaults. Overrides still apply to them."""

    sections: dict[str, Any]
    choices: dict[str, str]
    values: dict[str, Any] = field(default_factory=dict)  # by key; kept whatever option is chosen


def refuse_changes_to_stored_model(overrides: Sequence[str]) -> None:
    """Refuses overrides of the model, task and preprocessing, which come with the weights."""
    for key in map(key_of, overrides):
        if is_within(key, *_KEPT_WITH_THE_WEIGHTS):
            raise UserError(f"from_run brings its own model, task and preprocessing. Remove {key}.")


def refuse_changes_to_resolved_vars(overrides: Sequence[str], inherited: Inherited) -> None:
    """Refuses an override of inherited `vars`: the settings that used them are resolved already."""
    for key in map(key_of, overrides):
        if is_within(key, "vars") and inherited.sections.get("vars"):
            raise UserError(
                f"{key} would have no effect, as the settings that refer to it are filled in "
                "already. Change those settings instead."
            )
