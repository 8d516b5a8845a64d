"""Turning overrides into a checked `Job`, with the config files that Hydra reads."""

import copy
import logging
import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from hydra.core.object_type import ObjectType
from omegaconf import DictConfig, OmegaConf, open_dict
from pydantic import ValidationError

from ropeway.conf.advice import Adviser, with_timms_weights
from ropeway.conf.credentials import require_restored
from ropeway.conf.draft import Draft, resolved
from ropeway.conf.hiding import hidden_in, with_passwords_as_text
from ropeway.conf.hydra_internals import Loader, as_dict
from ropeway.conf.hydra_settings import HydraSettings, swept_in_files
from ropeway.conf.inherited import Inherited, refuse_changes_to_resolved_vars
from ropeway.conf.job import Job
from ropeway.conf.mistakes import (
    hydra_mistakes,
    invalid_value,
    missing_package_line,
    unknown_option,
    unknown_setting,
)
from ropeway.conf.overrides import is_sweep, key_of, parse
from ropeway.conf.resolvers import register_resolvers
from ropeway.conf.schema import Config, DeviceConfig, TrackingConfig
from ropeway.conf.stages import stage_jobs
from ropeway.errors import UserError

_logger = logging.getLogger(__name__)
_IGNORED_BASE = (
    "conf/config.yaml is not used, as Ropeway has one of that name. "
    "Move its settings to a file in conf/experiment."
)


class Composer:
    """A reader of the config folders that turns a list of overrides into a checked `Job`.

    `tree` reads the files and applies the overrides, the `adviser` adds what depends on the data,
    and `job` resolves and checks the result.
    """

    def __init__(
        self, name: str | None = None, path: str | None = None, extra_folder: str | None = None
    ) -> None:
        self.extra_folder = extra_folder
        self.loader = Loader(name or "config", filter(None, (path, extra_folder)))
        register_resolvers()  # after the loader, as some replace Hydra's
        self.adviser = Adviser()
        self._loaded: dict[tuple[str, ...], tuple[DictConfig, HydraSettings]] = {}
        self._times: dict[object, str] = {}  # so that `${now:...}` is the same in every trial
        self._warnings: dict[str, bool] = {}  # each warning, and whether it has been shown

    @cached_property
    def groups(self) -> dict[str, list[str]]:
        """The options of each config group."""
        names = set(self.loader.options("", ObjectType.GROUP)) - {"hydra"}
        return {name: self.loader.options(name) for name in sorted(names)}

    def job(self, overrides: Sequence[str], inherited: Inherited | None = None) -> Job:
        """Composes and checks the job that these overrides describe."""
        draft, advice = self.advised_tree(overrides, inherited)
        values = with_passwords_as_text(resolved(draft.settings))
        config = _checked(draft, with_timms_weights(values))
        hidden = hidden_in(draft.settings, values, config.model_dump(mode="json"))
        hidden.remember()
        swept, given = map(key_of, swept_in_files(draft.settings)), set(map(key_of, overrides))
        job = Job(
            config,
            draft.choices,
            tuple(overrides),
            devices=self._devices(draft.choices["device"], config),
            reference=self._reference(config),
            unswept_keys=tuple(key for key in swept if key not in given),
            hidden=hidden,
            files=HydraSettings.of(draft.settings).files,
            advice=advice,
        )
        if not config.pipeline.is_staged:
            return job
        stages = as_dict(draft.settings.pipeline.stages)
        return replace(job, stages=stage_jobs(job, self.job, list(self.groups), stages))

    def tracking(self, overrides: Sequence[str]) -> TrackingConfig:
        """Returns the `tracking` section alone, which says where the store is.

        The other sections are not checked, as they may be incomplete without a stored run's config.
        """
        section = self.tree(overrides).settings.tracking
        with open_dict(section):
            section.tags, section.note = {}, None  # these may refer to any other setting
        try:
            return TrackingConfig.model_validate(resolved(section))
        except ValidationError as error:
            raise invalid_value(error, "tracking") from error

    def setting(self, key: str, overrides: Sequence[str]) -> Any:
        """Returns one setting, unchecked, for use before the whole job can be composed."""
        with hydra_mistakes():
            return OmegaConf.select(self.tree(overrides).settings, key)

    def advised_tree(
        self, overrides: Sequence[str], inherited: Inherited | None = None
    ) -> tuple[Draft, str]:
        """Returns what `tree` does with the choices that depend on the data, and a line on them.

        It also logs each warning about the files read so far, unless that was logged before.
        """
        advised = self.adviser.advise(self.tree, overrides, inherited)
        for text in [text for text, was_shown in self._warnings.items() if not was_shown]:
            _logger.warning(text)
            self._warnings[text] = True
        return advised

    def tree(self, overrides: Sequence[str], inherited: Inherited | None = None) -> Draft:
        """Returns the config that the files, an inherited config and the overrides make."""
        for line in filter(is_sweep, overrides):
            raise UserError(
                f"{line} has several values. Add -m to sweep, or write a list as [a,b]."
            )
        selections = [line for line in overrides if selects(line, self.groups)]
        selected = set(map(key_of, selections)) & self.groups.keys()
        with hydra_mistakes():
            draft, hydra = self._select(selections, selected)
            if inherited:
                draft.inherit(inherited, selected)
                refuse_changes_to_resolved_vars(overrides, inherited)
            draft.assign([line for line in overrides if line not in selections], self.groups)
            draft.choose_experiment()
        hydra.attach(draft.settings, draft.choices, overrides)
        OmegaConf.get_cache(draft.settings)["now"] = self._times
        return draft

    def _select(self, selections: list[str], selected: set[str]) -> tuple[Draft, HydraSettings]:
        """Returns what the files hold for these selections, which choose in `selected` groups."""
        for line in selections:
            key, is_a_name = key_of(line), isinstance(parse(line).value(), str | list)
            if key in selected and not line.startswith("~") and not is_a_name:
                raise unknown_option(key, line.partition("=")[2], self.groups[key])
        draft, hydra = self._load(selections)
        if (default := os.environ.get("ROPEWAY_DEVICE")) and "device" not in selected:
            if default not in self.groups["device"]:
                raise unknown_option("ROPEWAY_DEVICE", default, self.groups["device"])
            if draft.choices.get("device") == "auto":
                selections = [*selections, f"device={default}"]
                draft, hydra = self._load(selections)
        if "experiment" in draft.settings:
            raise missing_package_line(f"experiment/{draft.choices.get('experiment')}.yaml")
        if "experiment" in draft.choices and selected - {"experiment"}:
            self._drop_settings_of_replaced_options(draft.settings, selections)
        return draft, hydra

    def _load(self, selections: Sequence[str]) -> tuple[Draft, HydraSettings]:
        """Reads the files that the selections choose, and caches them: Hydra takes 0.1 seconds."""
        lines = tuple(self._as_hydra_wants(line, selections) for line in selections)
        if lines not in self._loaded:
            loaded = self.loader.load(lines)
            hydra = HydraSettings(loaded.pop("hydra"))
            hydra = replace(hydra, files=self.loader.files(lines, hydra.choices))
            warnings = []
            if self.loader.ignored and self.loader.name.removesuffix(".yaml") == "config":
                warnings.append(_IGNORED_BASE)
            if self.loader.has_own_files or any("hydra" in key_of(line) for line in lines):
                warnings += hydra.warnings()
            self._warnings = dict.fromkeys(warnings, False) | self._warnings
            self._loaded[lines] = OmegaConf.create(loaded, flags={"struct": True}), hydra
        settings, hydra = self._loaded[lines]
        return Draft(copy.deepcopy(settings), hydra.choices), hydra

    def _as_hydra_wants(self, line: str, selections: Sequence[str]) -> str:
        """Adds or drops the `+` of `experiment=` and `debug=`, so that both forms work.

        Hydra projects differ in which form they use. `debug` is not in the defaults list, so that
        an experiment's own defaults list may have it.
        """
        bare = line.lstrip("+")
        if line.startswith("+experiment="):
            return bare
        if not bare.startswith("debug="):
            return line
        others = [other for other in selections if key_of(other) != "debug"]
        is_chosen = self.loader.has_own_files and "debug" in self._load(others)[0].choices
        return bare if is_chosen else f"+{bare}"

    def _drop_settings_of_replaced_options(self, tree: DictConfig, selections: list[str]) -> None:
        """With `experiment=X dataset=Y`, drops the keys that X set and that dataset Y lacks."""
        recipe, _ = self._load([line for line in selections if key_of(line) == "experiment"])
        plain, _ = self._load([line for line in selections if key_of(line) != "experiment"])
        for group in map(key_of, selections):
            if group in plain.settings and plain.choices.get(group) != recipe.choices.get(group):
                with open_dict(tree):
                    for key in set(tree[group]) - set(plain.settings[group]):
                        del tree[group][key]

    def _devices(self, requested: str, config: Config) -> dict[str, DeviceConfig]:
        """Returns the config of the requested device, and then those of its fallbacks."""
        devices = {requested: config.device}
        if config.pipeline.allow_fallback:
            for name in config.device.fallback or ():
                devices.setdefault(name, self._other_device("device.fallback", name, config.device))
        return devices

    def _reference(self, config: Config) -> DeviceConfig | None:
        """Returns the reference device. It has no native kernels, so that it is a check on them."""
        if not (reference := config.pipeline.reference):
            return None
        device = self._other_device("pipeline.reference.device", reference.device, config.device)
        return device.model_copy(update={"native": False})

    def _other_device(self, key: str, name: str, requested: DeviceConfig) -> DeviceConfig:
        """Returns the config of device `name`, with the requested device's values for its keys."""
        if name not in self.groups["device"]:
            raise unknown_option(key, name, self.groups["device"])
        own = resolved(self.tree([f"device={name}"]).settings.device)
        shared = requested.model_dump(exclude={"target", "fallback"})
        return DeviceConfig(**own | {key: shared[key] for key in shared.keys() & own.keys()})


def selects(line: str, groups: Collection[str]) -> bool:
    """Returns whether an override chooses a group's option or a `hydra` setting.

    Hydra needs such a selection while it picks the files. Other overrides are applied afterwards.
    """
    key = key_of(line)
    group = key.split("@")[0].split("/")[0]
    return key.startswith(("hydra.", "hydra/")) or (group in groups and "{" not in line)


def _checked(draft: Draft, values: dict[str, Any]) -> Config:
    try:
        return Config.model_validate(values)
    except ValidationError as error:
        for problem in error.errors():
            key = ".".join(map(str, problem["loc"]))
            if isinstance(problem["input"], str):
                require_restored(key, problem["input"])
            if problem["type"] == "extra_forbidden":
                raise unknown_setting(key, draft.dotted_keys(), draft.choices) from error
        raise invalid_value(error) from error
