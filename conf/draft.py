"""A config that is being composed, and how stored runs, overrides and the environment change it."""

import os
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from omegaconf import DictConfig, OmegaConf, open_dict

from ropeway.conf.credentials import each_text, restored
from ropeway.conf.hydra_internals import apply_override, as_dict
from ropeway.conf.inherited import Inherited
from ropeway.conf.mistakes import hydra_mistakes, unknown_setting
from ropeway.conf.nested import flattened, is_within
from ropeway.conf.overrides import escaped, key_of, parse
from ropeway.conf.schema import Config
from ropeway.conf.tags import by_name

EXPERIMENT_VARIABLE = "MLFLOW_EXPERIMENT_NAME"
_OPEN_SECTIONS = ("teachers.", "optimizers.")  # whose keys are names of the user's own


class Draft(NamedTuple):
    """A config that is neither resolved nor checked, and the option chosen in each group."""

    settings: DictConfig
    choices: dict[str, str]

    def dotted_keys(self) -> list[str]:
        """Returns the key of every setting."""
        return list(flattened(as_dict(self.settings)))

    def inherit(self, inherited: Inherited, selected: set[str]) -> None:
        """Puts inherited sections in place, except for the groups that the command `selected`."""
        for key in inherited.sections.keys() - selected:
            stored = each_text(escaped, restored(inherited.sections[key]))
            if isinstance(stored, dict):
                # A setting that is newer than the stored config keeps its default.
                current = as_dict(self.settings).get(key) or {}
                stored = {name: current[name] for name in fields_of(key) & current.keys()} | stored
            with open_dict(self.settings):
                self.settings[key] = stored
            if key in inherited.choices:
                self.choices[key] = inherited.choices[key]
        for key, value in inherited.values.items():
            OmegaConf.update(self.settings, key, value)

    def assign(self, lines: Sequence[str], groups: Collection[str]) -> None:
        """Applies the overrides that set values, and refuses a key that is not a setting."""
        if "train.epochs" in map(key_of, lines):  # or a recipe's step counts would silently win
            self.settings.train.steps = self.settings.train.min_steps = None
        known = self.dotted_keys()
        for line in lines:
            key = key_of(line)
            if is_within(key, "tracking.tags") and not line.startswith("~"):
                self._add_tags(key, parse(line).value())
                continue
            if key.startswith(_OPEN_SECTIONS) and not line.startswith(("+", "~")):
                line = f"++{line}"
            exists = any(is_within(name, key) or _indexes(key, name) for name in known)
            if not exists and not line.startswith("+"):
                raise unknown_setting(key, [*known, *groups], self.choices)
            apply_override(parse(line), self.settings)
            if line.startswith("+"):
                known = self.dotted_keys()

    def _add_tags(self, key: str, value: object) -> None:
        """Merges an override's tags into those from the config files. A tag may have any name."""
        name = key.removeprefix("tracking.tags").removeprefix(".")
        from_files = by_name(as_dict(self.settings.tracking).get("tags"))
        with open_dict(self.settings):
            self.settings.tracking.tags = from_files | by_name({name: value} if name else value)

    def choose_experiment(self) -> None:
        """Fills in `tracking.experiment`, if neither a file nor an override has set it."""
        tracking = self.settings.get("tracking")
        if OmegaConf.is_dict(tracking) and as_dict(tracking).get("experiment", "") is None:
            tracking.experiment = escaped(os.environ.get(EXPERIMENT_VARIABLE) or "ropeway")


def resolved(node: DictConfig) -> dict[str, Any]:
    """Returns settings with every interpolation filled in, or raises `UserError`."""
    with hydra_mistakes():
        return as_dict(node, resolve=True)


def fields_of(section: str) -> set[str]:
    """Returns the names that the schema declares in a section, whichever option is chosen."""
    return set(getattr(Config.model_fields[section].annotation, "model_fields", ()))


def _indexes(key: str, name: str) -> bool:
    """Returns whether `key` is an item of the list setting `name`, as in `model.widths.0`."""
    return key.removeprefix(f"{name}.").isdigit()
