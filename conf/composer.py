"""From overrides to a checked `Job`. The only code that handles Hydra's config tree."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobRuntime, setup_globals
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from pydantic import ValidationError

from ropeway.conf import overrides as grammar
from ropeway.conf.credentials import each_text, restored
from ropeway.conf.inherited import Inherited
from ropeway.conf.job import Job
from ropeway.conf.mistakes import hydra_mistakes, invalid_value, unknown_option, unknown_setting
from ropeway.conf.scheduler import job_variable
from ropeway.conf.schema import Config, DeviceConfig, TrackingConfig, flattened
from ropeway.conf.stages import stage_jobs
from ropeway.errors import UserError


def _outside_jobs(value: Sequence[str], *, _root_: DictConfig) -> list[str] | None:
    return None if job_variable() or _root_.launcher.remote else list(value)


OmegaConf.register_new_resolver("outside_jobs", _outside_jobs, replace=True)


class Composer:
    """A reader of the config folders that turns a list of overrides into a checked `Job`."""

    def __init__(
        self, name: str | None = None, path: str | None = None, extra_folder: str | None = None
    ) -> None:
        self.name = name or "config"
        for folder in filter(None, (path, extra_folder)):
            if not Path(folder).is_dir():
                raise UserError(f"The config folder {folder} does not exist. Check its path.")
        search_path = create_config_search_path("pkg://ropeway.conf")
        for folder in filter(None, (path, extra_folder)):
            search_path.prepend("user", f"file://{Path(folder).resolve()}", SearchPathQuery("main"))
        own = Path("conf").resolve()  # after Ropeway's, so that it adds options and replaces none
        if own.is_dir() and own != Path(__file__).resolve().parent:
            search_path.append("project", f"file://{own}", SearchPathQuery("main"))
        setup_globals()
        JobRuntime().set("name", "ropeway")
        self.loader = ConfigLoaderImpl(search_path)
        self._loaded: dict[tuple[str, ...], dict[str, Any]] = {}

    @cached_property
    def groups(self) -> dict[str, list[str]]:
        names = set(self.loader.list_groups("")) - {"hydra"}
        return {name: self.loader.get_group_options(name) for name in sorted(names)}

    def job(self, overrides: Sequence[str], inherited: Inherited | None = None) -> Job:
        tree, choices = self.tree(overrides, inherited)
        config = _checked(tree, choices)
        devices = {choices["device"]: config.device}
        for name in (config.device.fallback or ()) if config.pipeline.allow_fallback else ():
            devices.setdefault(name, self._other_device("device.fallback", name, config.device))
        reference = None
        if config.pipeline.reference:
            name = config.pipeline.reference.device
            reference = self._other_device("pipeline.reference.device", name, config.device)
            reference = reference.model_copy(update={"native": False})  # so that they are checked
        job = Job(config, choices, tuple(overrides), devices, reference)
        if config.pipeline.is_staged:
            return replace(job, stages=stage_jobs(job, self.job, list(self.groups)))
        return job

    def tracking(self, overrides: Sequence[str]) -> TrackingConfig:
        """Alone, as the rest of the config may not be whole without a stored run's."""
        try:
            return TrackingConfig.model_validate(_resolved(self.tree(overrides)[0].tracking))
        except ValidationError as error:
            raise invalid_value(error, "tracking") from error

    def setting(self, key: str, overrides: Sequence[str]) -> Any:
        """One value, unchecked, where the others cannot be composed yet."""
        with hydra_mistakes():
            return OmegaConf.select(self.tree(overrides)[0], key)

    def tree(
        self, overrides: Sequence[str], inherited: Inherited | None = None
    ) -> tuple[DictConfig, dict[str, str]]:
        """The unresolved config, and the option chosen in each group."""
        for line in filter(grammar.is_sweep, overrides):
            raise UserError(
                f"{line} has several values. Add -m to sweep, or write a list as [a,b]."
            )
        groups = self.groups
        selections = [line for line in overrides if _selects(line, groups)]
        for line in selections:
            key, value = grammar.key_of(line), grammar.parse(line).value()
            if key in groups and not line.startswith("~") and not isinstance(value, str):
                raise unknown_option(key, line.partition("=")[2], groups[key])
        with hydra_mistakes():
            tree, choices = self._load(selections)
            selected = {grammar.key_of(line) for line in selections} & groups.keys()
            if (default := os.environ.get("ROPEWAY_DEVICE")) and "device" not in selected:
                if default not in groups["device"]:
                    raise unknown_option("ROPEWAY_DEVICE", default, groups["device"])
                if choices.get("device") == "auto":
                    selections = [*selections, f"device={default}"]
                    tree, choices = self._load(selections)
            if "experiment" in choices and selected - {"experiment"}:
                self._drop_settings_of_replaced_options(tree, selections)
            if inherited:
                _inherit(tree, choices, inherited, selected)
            _assign(tree, choices, [line for line in overrides if line not in selections], groups)
        return tree, choices

    def _load(self, selections: Sequence[str]) -> tuple[DictConfig, dict[str, str]]:
        """Files are read once for each selection, as Hydra takes a tenth of a second over it."""
        # `+experiment=NAME` is the habit of other Hydra projects.
        lines = tuple(x.lstrip("+") if x.startswith("+experiment=") else x for x in selections)
        if lines not in self._loaded:
            whole = self.loader.load_configuration(self.name, list(lines), RunMode.RUN)
            HydraConfig.instance().set_config(whole)
            self._loaded[lines] = cast(dict[str, Any], OmegaConf.to_container(whole))
        settings = dict(self._loaded[lines])
        chosen = settings.pop("hydra")["runtime"]["choices"]
        tree = OmegaConf.create(settings)
        OmegaConf.set_struct(tree, True)
        return tree, {g: str(chosen[g]) for g in chosen if chosen[g] and "hydra/" not in g}

    def _drop_settings_of_replaced_options(self, tree: DictConfig, selections: list[str]) -> None:
        """With `experiment=X dataset=Y`, what X set for its own dataset alone no longer applies."""
        recipe = [line for line in selections if grammar.key_of(line) == "experiment"]
        _, recipe_choices = self._load(recipe)
        plain, choices = self._load([line for line in selections if line not in recipe])
        for group in map(grammar.key_of, selections):
            if group in plain and choices.get(group) != recipe_choices.get(group):
                with open_dict(tree):
                    for key in set(tree[group]) - set(plain[group]):
                        del tree[group][key]

    def _other_device(self, key: str, name: str, requested: DeviceConfig) -> DeviceConfig:
        """The device `name`, with the settings that it shares with the requested one."""
        if name not in self.groups["device"]:
            raise unknown_option(key, name, self.groups["device"])
        tree, _ = self.tree([f"device={name}"])
        own = _resolved(tree.device)
        shared = requested.model_dump(exclude={"target", "fallback"})
        return DeviceConfig(**own | {key: shared[key] for key in shared.keys() & own.keys()})


def _selects(line: str, groups: dict[str, list[str]]) -> bool:
    """Whether Hydra needs this override while it picks files, rather than after."""
    key = grammar.key_of(line)
    return key.startswith(("hydra.", "hydra/")) or (key.split("@")[0] in groups and "{" not in line)


def _inherit(
    tree: DictConfig, choices: dict[str, str], inherited: Inherited, selected: set[str]
) -> None:
    for key in inherited.sections.keys() - selected:
        # Stored text stays text: it is not read as an interpolation.
        stored = each_text(lambda x: x.replace("${", r"\${"), restored(inherited.sections[key]))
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


def _assign(
    tree: DictConfig, choices: dict[str, str], lines: list[str], groups: dict[str, list[str]]
) -> None:
    keys = {grammar.key_of(line) for line in lines}
    if "train.epochs" in keys and "train.steps" not in keys:
        tree.train.steps = None  # or a recipe's step count would silently win
    known = _keys(tree)
    for line in lines:
        key = grammar.key_of(line)
        exists = any(f"{name}.".startswith(f"{key}.") or _indexes(key, name) for name in known)
        if not exists and not line.startswith("+"):
            raise unknown_setting(key, [*known, *groups], choices)
        ConfigLoaderImpl._apply_overrides_to_config([grammar.parse(line)], tree)
        if line.startswith("+"):
            known = _keys(tree)


def _indexes(key: str, name: str) -> bool:
    return key.removeprefix(f"{name}.").isdigit()


def _keys(tree: DictConfig) -> list[str]:
    return list(flattened(cast(dict[str, Any], OmegaConf.to_container(tree))))


def _resolved(node: DictConfig) -> dict[str, Any]:
    with hydra_mistakes():
        return cast(
            dict[str, Any], OmegaConf.to_container(node, resolve=True, throw_on_missing=True)
        )


def _checked(tree: DictConfig, choices: dict[str, str]) -> Config:
    try:
        return Config.model_validate(_resolved(tree))
    except ValidationError as error:
        for problem in error.errors():
            if problem["type"] == "extra_forbidden":
                key = ".".join(map(str, problem["loc"]))
                raise unknown_setting(key, _keys(tree), choices) from error
        raise invalid_value(error) from error
