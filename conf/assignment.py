"""Changing a composed config tree: by a stored run's settings, overrides and the environment."""

import os
from typing import Any, cast

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from omegaconf import DictConfig, OmegaConf, open_dict

from ropeway.conf import overrides as grammar
from ropeway.conf.credentials import each_text, restored
from ropeway.conf.inherited import Inherited
from ropeway.conf.mistakes import unknown_setting
from ropeway.conf.nested import flattened
from ropeway.conf.schema import Config
from ropeway.conf.tags import by_name

EXPERIMENT_VARIABLE = "MLFLOW_EXPERIMENT_NAME"
_OPEN_SECTIONS = ("teachers.", "optimizers.")  # whose keys are names of the user's own


def choose_experiment(tree: DictConfig) -> None:
    """Fills in `tracking.experiment`, if neither a file nor an override has set it."""
    if OmegaConf.is_dict(section := tree.get("tracking")):
        unresolved = cast(dict[str, Any], OmegaConf.to_container(section))
        if unresolved.get("experiment", "") is None:
            section.experiment = grammar.escaped(os.environ.get(EXPERIMENT_VARIABLE) or "ropeway")


def inherit(
    tree: DictConfig, choices: dict[str, str], inherited: Inherited, selected: set[str]
) -> None:
    """Puts inherited sections in place, except for the groups that the command has `selected`."""
    for key in inherited.sections.keys() - selected:
        stored = each_text(grammar.escaped, restored(inherited.sections[key]))
        if isinstance(stored, dict):
            # A setting that is newer than the stored config keeps its default.
            fields = getattr(Config.model_fields[key].annotation, "model_fields", {})
            current = cast(dict[str, Any], OmegaConf.to_container(tree)).get(key) or {}
            stored = {name: current[name] for name in fields.keys() & current.keys()} | stored
        with open_dict(tree):
            tree[key] = stored
        if key in inherited.choices:
            choices[key] = inherited.choices[key]
    for key, value in inherited.values.items():
        OmegaConf.update(tree, key, value)


def assign(
    tree: DictConfig, choices: dict[str, str], lines: list[str], groups: dict[str, list[str]]
) -> None:
    """Applies the overrides that set values, and refuses a key that is not a setting."""
    keys = {grammar.key_of(line) for line in lines}
    if "train.epochs" in keys:  # or a recipe's step counts would silently win
        tree.train.steps = tree.train.min_steps = None
    known = keys_of(tree)
    for line in lines:
        key = grammar.key_of(line)
        exists = any(f"{name}.".startswith(f"{key}.") or _indexes(key, name) for name in known)
        if f"{key}.".startswith("tracking.tags.") and not line.startswith("~"):
            _add_tags(tree, key, grammar.parse(line).value())
            continue
        if key.startswith(_OPEN_SECTIONS) and not line.startswith(("+", "~")):
            line = f"++{line}"
        if not exists and not line.startswith("+"):
            raise unknown_setting(key, [*known, *groups], choices)
        ConfigLoaderImpl._apply_overrides_to_config([grammar.parse(line)], tree)
        if line.startswith("+"):
            known = keys_of(tree)


def _add_tags(tree: DictConfig, key: str, value: Any) -> None:
    """Merges an override's tags into those from the config files. A tag may have any name."""
    section = cast(dict[str, Any], OmegaConf.to_container(tree.tracking))
    name = key.removeprefix("tracking.tags").removeprefix(".")
    with open_dict(tree):
        tree.tracking.tags = by_name(section.get("tags")) | by_name(
            {name: value} if name else value
        )


def _indexes(key: str, name: str) -> bool:
    """Returns whether `key` is an item of the list setting `name`, as in `model.widths.0`."""
    return key.removeprefix(f"{name}.").isdigit()


def keys_of(tree: DictConfig) -> list[str]:
    """Returns the dotted key of every setting."""
    return list(flattened(cast(dict[str, Any], OmegaConf.to_container(tree))))
