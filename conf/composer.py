"""Turning overrides into a checked `Job`, with the config files that Hydra reads."""

import copy
import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, cast

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.hydra_config import HydraConfig
from hydra.core.object_type import ObjectType
from hydra.core.utils import JobRuntime
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from pydantic import ValidationError

from ropeway.conf import overrides as grammar
from ropeway.conf.advice import AUTO, FOR_IMAGES, FOR_TABLES, UNTIL_CHOSEN, Adviser
from ropeway.conf.assignment import assign, choose_experiment, inherit, keys_of
from ropeway.conf.credentials import require_restored
from ropeway.conf.hiding import hidden_in, with_passwords_as_text
from ropeway.conf.hydra_settings import HydraSettings, files_of, swept_in_files
from ropeway.conf.inherited import Inherited, refuse_changes_to_resolved_vars
from ropeway.conf.job import Job
from ropeway.conf.mistakes import (
    hydra_mistakes,
    invalid_value,
    missing_package_line,
    unknown_option,
    unknown_setting,
)
from ropeway.conf.resolvers import register_resolvers
from ropeway.conf.schema import Config, DeviceConfig, TrackingConfig
from ropeway.conf.search_path import SearchPath
from ropeway.conf.stages import stage_jobs
from ropeway.errors import UserError

_logger = logging.getLogger(__name__)
_IGNORED_BASE = (
    "conf/config.yaml is not used, as Ropeway has one of that name. "
    "Move its settings to a file in conf/experiment."
)


class Composer:
    """A reader of the config folders that turns a list of overrides into a checked `Job`."""

    def __init__(
        self, name: str | None = None, path: str | None = None, extra_folder: str | None = None
    ) -> None:
        self.name = name or "config"
        self.extra_folder = extra_folder
        self._search_path = SearchPath(filter(None, (path, extra_folder)))
        register_resolvers()
        JobRuntime().set("name", "ropeway")
        self.loader = ConfigLoaderImpl(self._search_path.for_hydra)
        self._loaded: dict[tuple[str, ...], tuple[DictConfig, HydraSettings]] = {}
        self._times: dict[Any, str] = {}  # so that `${now:...}` is the same in every trial
        self._warnings: dict[str, bool] = {}  # each warning, and whether it has been shown
        self.adviser = Adviser()

    @cached_property
    def groups(self) -> dict[str, list[str]]:
        """The options of each config group."""
        names = set(self.options("", ObjectType.GROUP)) - {"hydra"}
        return {name: self.options(name) for name in sorted(names)}

    def options(self, group: str, kind: ObjectType = ObjectType.CONFIG) -> list[str]:
        """Returns the names in a group's folders. The loader's own method for that is slow."""
        return self.loader.repository.get_group_options(group, kind)

    def job(self, overrides: Sequence[str], inherited: Inherited | None = None) -> Job:
        """Composes and checks the job that these overrides describe."""
        tree, choices, advice = self.advised_tree(overrides, inherited)
        self.warn()
        resolved = with_passwords_as_text(_resolved(tree))
        config = _checked(tree, resolved, choices)
        hidden = hidden_in(tree, resolved, config.model_dump(mode="json"))
        hidden.remember()
        devices = {choices["device"]: config.device}
        for name in (config.device.fallback or ()) if config.pipeline.allow_fallback else ():
            devices.setdefault(name, self._other_device("device.fallback", name, config.device))
        reference = None
        if config.pipeline.reference:
            name = config.pipeline.reference.device
            reference = self._other_device("pipeline.reference.device", name, config.device)
            # The reference runs without native kernels, so that it is a check on them.
            reference = reference.model_copy(update={"native": False})
        given = set(map(grammar.key_of, overrides))
        with hydra_mistakes():
            unswept = [key for key in map(grammar.key_of, swept_in_files(tree)) if key not in given]
        job = Job(config, choices, tuple(overrides), devices, reference, unswept_keys=(*unswept,))
        job = replace(job, hidden=hidden, files=files_of(tree), advice=advice)
        if config.pipeline.is_staged:
            stages = cast(dict[str, Any], OmegaConf.to_container(tree.pipeline.stages))
            return replace(job, stages=stage_jobs(job, self.job, list(self.groups), stages))
        return job

    def warn(self) -> None:
        """Logs each warning about the configs read so far, unless it was logged before."""
        for text in [text for text, was_shown in self._warnings.items() if not was_shown]:
            _logger.warning(text)
            self._warnings[text] = True

    def tracking(self, overrides: Sequence[str]) -> TrackingConfig:
        """Returns the `tracking` section alone, which says where the store is.

        The other sections are not checked, as they may be incomplete without a stored run's config.
        """
        try:
            section = self.tree(overrides)[0].tracking
            with open_dict(section):
                section.tags, section.note = {}, None  # these may refer to any other setting
            return TrackingConfig.model_validate(_resolved(section))
        except ValidationError as error:
            raise invalid_value(error, "tracking") from error

    def setting(self, key: str, overrides: Sequence[str]) -> Any:
        """Returns one setting, unchecked, for use before the whole job can be composed."""
        with hydra_mistakes():
            return OmegaConf.select(self.tree(overrides)[0], key)

    def advised_tree(
        self, overrides: Sequence[str], inherited: Inherited | None = None
    ) -> tuple[DictConfig, dict[str, str], str]:
        """Returns what `tree` does with the choices that depend on the data, and a line on them."""
        early = [line for line in overrides if not _is_for_an_option(line)]
        tree, choices = self.tree(early, inherited)
        model = _model_of(tree, choices)
        is_auto = choices.get("model") == AUTO and model == UNTIL_CHOSEN  # and no other `_target_`
        is_settled = inherited and "model" in inherited.sections.keys() - map(grammar.key_of, early)
        advice = self.adviser(
            "" if is_settled else AUTO if is_auto else model,
            tree.dataset.get("_target_", ""),
            lambda: self._request(tree, early, inherited, is_auto=is_auto),
        )
        option = advice.option if is_auto and advice.kind else FOR_IMAGES
        lines = [*overrides, *advice.lines]
        if option != FOR_IMAGES:
            lines = [f"model={option}", *(x for x in lines if grammar.key_of(x) != "model")]
        if lines != early:
            tree, choices = self.tree(lines, inherited)
        for key, value in advice.recipe_for(_model_of(tree, choices)).items():
            if not OmegaConf.is_interpolation(tree.train, key) and tree.train[key] is None:
                tree.train[key] = value
        if choices.get("model") in (AUTO, option):
            choices["model"] = option.rpartition("/")[2]
        said = [f"model={choices['model']}, for {advice.kind}"] if is_auto and advice.kind else []
        return tree, choices, "; ".join([*said, *advice.remarks])

    def _request(
        self, tree: DictConfig, lines: list[str], inherited: Inherited | None, *, is_auto: bool
    ) -> dict[str, Any] | None:
        """Returns the settings that the advice depends on, or None if they are incomplete."""
        others = [line for line in lines if grammar.key_of(line) != "model"]
        try:
            bert = (self.tree(["model=bert", *others], inherited)[0] if is_auto else tree).model
            request: dict[str, Any] = {x: _resolved(tree[x]) for x in ("dataset", "task")}
            weights = _resolved(tree.model).get("pretrained")
        except UserError:
            return None
        is_open = str(bert.pretrained).lower() == "true" and OmegaConf.is_list(bert.usual_weights)
        request["encoders"] = list(bert.usual_weights) if is_open else []
        return request | {
            "weights": {"true": True, "false": False}.get(str(weights).lower(), weights)
        }

    def tree(
        self, overrides: Sequence[str], inherited: Inherited | None = None
    ) -> tuple[DictConfig, dict[str, str]]:
        """Returns the unresolved config, and the option chosen in each group."""
        for line in filter(grammar.is_sweep, overrides):
            raise UserError(
                f"{line} has several values. Add -m to sweep, or write a list as [a,b]."
            )
        groups = self.groups
        selections = [line for line in overrides if selects(line, groups)]
        for line in selections:
            key, value = grammar.key_of(line), grammar.parse(line).value()
            if key in groups and not line.startswith("~") and not isinstance(value, str | list):
                raise unknown_option(key, line.partition("=")[2], groups[key])
        with hydra_mistakes():
            tree, choices, hydra = self._load(selections)
            selected = {grammar.key_of(line) for line in selections} & groups.keys()
            if (default := os.environ.get("ROPEWAY_DEVICE")) and "device" not in selected:
                if default not in groups["device"]:
                    raise unknown_option("ROPEWAY_DEVICE", default, groups["device"])
                if choices.get("device") == "auto":
                    selections = [*selections, f"device={default}"]
                    tree, choices, hydra = self._load(selections)
            if "experiment" in tree:
                raise missing_package_line(f"experiment/{choices.get('experiment')}.yaml")
            if "experiment" in choices and selected - {"experiment"}:
                self._drop_settings_of_replaced_options(tree, selections)
            if inherited:
                inherit(tree, choices, inherited, selected)
                refuse_changes_to_resolved_vars(overrides, inherited)
            assign(tree, choices, [line for line in overrides if line not in selections], groups)
            choose_experiment(tree)
        hydra.attach(tree, choices, overrides)
        OmegaConf.get_cache(tree)["now"] = self._times
        return tree, choices

    def _load(self, selections: Sequence[str]) -> tuple[DictConfig, dict[str, str], HydraSettings]:
        """Reads the files that the selections choose, and caches them: Hydra takes 0.1 seconds."""
        lines = tuple(self._as_hydra_wants(line, selections) for line in selections)
        if lines not in self._loaded:
            try:
                whole = self.loader.load_configuration(self.name, list(lines), RunMode.RUN)
            except (AssertionError, AttributeError, KeyError) as error:  # a bad `hydra` section
                raise UserError(
                    f"Hydra cannot apply a setting under `hydra` ({error!r}). Remove it: values to "
                    "sweep follow -m, and variables are set in the shell."
                ) from error
            HydraConfig.instance().set_config(whole)
            loaded = cast(dict[str, Any], OmegaConf.to_container(whole))
            hydra, found = HydraSettings(loaded.pop("hydra")), []
            hydra = replace(hydra, files=self._files(lines, hydra.choices))
            if self._search_path.ignored and self.name.removesuffix(".yaml") == "config":
                found.append(_IGNORED_BASE)
            if self._search_path.has_own_files or any("hydra" in grammar.key_of(x) for x in lines):
                found += hydra.warnings()
            self._warnings = dict.fromkeys(found, False) | self._warnings
            self._loaded[lines] = OmegaConf.create(loaded, flags={"struct": True}), hydra
        tree, hydra = self._loaded[lines]
        return copy.deepcopy(tree), hydra.choices, hydra

    def _as_hydra_wants(self, line: str, selections: Sequence[str]) -> str:
        """Adds or drops the `+` of `experiment=` and `debug=`, so that both forms work.

        Hydra projects differ in which form they use. `debug` is not in the defaults list, so that
        an experiment's own defaults list may have it.
        """
        if line.startswith("+experiment="):
            return line.lstrip("+")
        if not line.lstrip("+").startswith("debug="):
            return line
        others = [other for other in selections if grammar.key_of(other) != "debug"]
        is_chosen = self._search_path.has_own_files and "debug" in self._load(others)[1]
        return "+" * (not is_chosen) + line.lstrip("+")

    def _files(self, selections: Sequence[str], choices: dict[str, str]) -> tuple[str, ...]:
        """Returns the files that these selections compose."""
        names = [self.name, *(f"{group}/{option}" for group, option in choices.items())]
        if self._search_path.has_own_files:  # which may include others; Hydra is slow to list them
            used = self.loader.compute_defaults_list(self.name, list(selections), RunMode.RUN)
            names = [default.config_path or "" for default in used.defaults]
        return tuple(str(file) for file in map(self._search_path.file_of, names) if file)

    def _drop_settings_of_replaced_options(self, tree: DictConfig, selections: list[str]) -> None:
        """With `experiment=X dataset=Y`, drops the keys that X set and that dataset Y lacks."""
        recipe = [line for line in selections if grammar.key_of(line) == "experiment"]
        _, recipe_choices, _ = self._load(recipe)
        plain, choices, _ = self._load([line for line in selections if line not in recipe])
        for group in map(grammar.key_of, selections):
            if group in plain and choices.get(group) != recipe_choices.get(group):
                with open_dict(tree):
                    for key in set(tree[group]) - set(plain[group]):
                        del tree[group][key]

    def _other_device(self, key: str, name: str, requested: DeviceConfig) -> DeviceConfig:
        """Returns the config of device `name`, with the requested device's values for its keys."""
        if name not in self.groups["device"]:
            raise unknown_option(key, name, self.groups["device"])
        tree, _ = self.tree([f"device={name}"])
        own = _resolved(tree.device)
        shared = requested.model_dump(exclude={"target", "fallback"})
        return DeviceConfig(**own | {key: shared[key] for key in shared.keys() & own.keys()})


def selects(line: str, groups: dict[str, list[str]]) -> bool:
    """Returns whether an override chooses a group's option or a `hydra` setting.

    Hydra needs such a selection while it picks the files. Other overrides are applied afterwards.
    """
    key = grammar.key_of(line)
    group = key.split("@")[0].split("/")[0]
    return key.startswith(("hydra.", "hydra/")) or (group in groups and "{" not in line)


def _model_of(tree: DictConfig, choices: dict[str, str]) -> str:
    """Returns the class to advise for. A user's own may have taken the recipe for tables."""
    return FOR_TABLES if choices.get("model") == "tabular" else tree.model.get("_target_", "")


def _is_for_an_option(line: str) -> bool:
    """Returns whether an override sets a key that only some models, or their recipes, have."""
    group, _, key = grammar.key_of(line).partition(".")
    if group not in ("model", "optimizer", "schedule") or key in ("", "_target_"):
        return False
    section: Any = Config.model_fields[group].annotation
    return key not in section.model_fields


def _resolved(node: DictConfig) -> dict[str, Any]:
    with hydra_mistakes():
        return cast(
            dict[str, Any], OmegaConf.to_container(node, resolve=True, throw_on_missing=True)
        )


def _checked(tree: DictConfig, resolved: dict[str, Any], choices: dict[str, str]) -> Config:
    try:
        return Config.model_validate(resolved)
    except ValidationError as error:
        for problem in error.errors():
            if isinstance(problem["input"], str):
                require_restored(".".join(map(str, problem["loc"])), problem["input"])
            if problem["type"] == "extra_forbidden":
                key = ".".join(map(str, problem["loc"]))
                raise unknown_setting(key, keys_of(tree), choices) from error
        raise invalid_value(error) from error
