"""The `hydra` section of a config: the settings that Ropeway follows, ignores or refuses."""

import copy
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import InterpolationResolutionError

from ropeway.conf.hydra_internals import as_dict, default_hydra_section
from ropeway.conf.mistakes import PLUGINS, hydra_mistakes
from ropeway.conf.nested import flattened, is_within
from ropeway.conf.overrides import escaped, key_of
from ropeway.errors import UserError

_FOLLOWED = (
    "mode",
    "sweeper.params",
    "searchpath",
    "overrides",
    "runtime.choices",
    "runtime.config_sources",
    "runtime.cwd",
    "job.override_dirname",
    "job.config",
    "job.config_name",
)
_FOLDERS = "Each run gets a folder of its own in tracking.dir."
_LOGGING = "Ropeway does not set up Python's logging. Call logging.basicConfig in your own code."
# Ignoring these would change what is computed, or where.
_REFUSED = {
    "sweeper._target_": PLUGINS["hydra/sweeper"],
    "launcher._target_": PLUGINS["hydra/launcher"],
    "job.env_set": "Set the variable in the shell that starts Ropeway.",
}
_WITHOUT_EFFECT = {
    "run.dir": _FOLDERS,
    "runtime.output_dir": _FOLDERS,
    "sweep.dir": _FOLDERS,
    "sweep.subdir": _FOLDERS,
    "output_subdir": "A run's config is among its artifacts, in config/.",
    "job.chdir": "The working folder never changes. A callback saves files with run.artifact.",
    "job.name": "Use tracking.run_name.",
    "job.env_copy": "Set the variable where the workers start.",
    "sweeper.max_batch_size": "Use sweep.workers to say how many trials run at once.",
    "callbacks": "Use callbacks.NAME._target_, which is called with each training event.",
    "job_logging": _LOGGING,
    "hydra_logging": _LOGGING,
    "verbose": _LOGGING,
}
# Hydra has values for these, which name a folder that no run uses.
_RUN_FOLDERS = (
    "run.dir",
    "sweep.dir",
    "sweep.subdir",
    "runtime.output_dir",
    "output_subdir",
    "job_logging.handlers.file.filename",
)
# These have no value while a config is composed.
_UNKNOWN_EARLY = {
    "job.num": "A trial's number is its tag sweep.number. For a seed, sweep 'seed=range(N)'.",
    "mode": "A trial has the same config as the run alone would.",
    "job.id": "A run's id is made when it starts. tracking.run_name gives it a name.",
}


@dataclass(frozen=True)
class HydraSettings:
    """The unresolved `hydra` section of one composed config."""

    section: dict[str, Any]
    files: tuple[str, ...] = ()  # those that the config was composed from

    @classmethod
    def of(cls, tree: DictConfig) -> Self:
        """Returns the settings that `attach` has left with a tree."""
        return OmegaConf.get_cache(tree)["hydra"]["settings"]

    @property
    def asks_for_a_sweep(self) -> bool:
        """Whether `hydra.mode` is MULTIRUN, which stands for `-m`."""
        return self.section["mode"] is RunMode.MULTIRUN

    @property
    def choices(self) -> dict[str, str]:
        """The option chosen in each of the config's own groups."""
        chosen = self.section["runtime"]["choices"]
        return {group: str(x) for group, x in chosen.items() if x and "hydra/" not in group}

    def warnings(self) -> Iterator[str]:
        """Yields a warning for each changed setting that has no effect.

        It raises `UserError` for a setting that cannot safely be ignored.
        """
        defaults = _defaults()
        changed = [
            key
            for key, value in flattened(self.section).items()
            if value != defaults.get(key) and not is_within(key, *_FOLLOWED)
        ]
        for key in changed:
            if refused := _below(key, _REFUSED):
                name = key.replace("._target_", "")
                raise UserError(f"Ropeway does not use hydra.{name}. {_REFUSED[refused]}")
        if self.section["job"]["chdir"] is False:  # Ropeway never changes the folder anyway
            changed.remove("job.chdir")
        for name in dict.fromkeys(_below(key, _WITHOUT_EFFECT) or key for key in changed):
            yield f"hydra.{name} has no effect. {_WITHOUT_EFFECT.get(name, 'Remove it.')}"

    def attach(self, tree: DictConfig, choices: Mapping[str, str], lines: Sequence[str]) -> None:
        """Lets `${hydra:...}` in the tree read this section, updated with these overrides."""
        own = [escaped(line) for line in lines if not key_of(line).startswith(("hydra.", "hydra/"))]
        form = self.section["job"]["config"]["override_dirname"]
        named = [x for x in own if key_of(x) not in form["exclude_keys"]]
        dirname = form["item_sep"].join(x.replace("=", form["kv_sep"]) for x in sorted(named))
        section = copy.deepcopy(self.section)
        section["overrides"]["task"], section["job"]["override_dirname"] = own, dirname
        section["runtime"]["choices"].update(choices)
        # A resolver is given only the tree, whose cache of resolvers' results travels with it.
        OmegaConf.get_cache(tree)["hydra"] = {"settings": replace(self, section=section)}


def resolve(path: str, *, _root_: DictConfig) -> Any:
    """Returns the value of `${hydra:PATH}`. Unlike Hydra's resolver, it refuses a missing value."""
    if any(is_within(folder, path) for folder in _RUN_FOLDERS):
        raise InterpolationResolutionError(
            f"${{hydra:{path}}} has no value in Ropeway, as a run's folder is made later. "
            "To save a file there, take the argument `run` in a callback, and call run.artifact."
        )
    tree = OmegaConf.create(as_dict(_root_) | {"hydra": HydraSettings.of(_root_).section})
    OmegaConf.get_cache(tree).update(OmegaConf.get_cache(_root_))
    value = OmegaConf.select(tree, f"hydra.{path}", default=...)
    if value is ... or (value is None and path in _UNKNOWN_EARLY):
        fix = _UNKNOWN_EARLY.get(path, "`--cfg hydra` prints the keys.")
        raise InterpolationResolutionError(f"${{hydra:{path}}} has no value in Ropeway. {fix}")
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value


def swept_in_files(tree: DictConfig) -> tuple[str, ...]:
    """Returns the overrides that `hydra.sweeper.params` stands for."""
    if not HydraSettings.of(tree).section["sweeper"].get("params"):
        return ()
    with hydra_mistakes():
        return tuple(f"{key}={x}" for key, x in resolve("sweeper.params", _root_=tree).items())


def _below(key: str, names: Iterable[str]) -> str | None:
    """Returns the first of `names` that is this dotted key or one of its parents, or None."""
    return next((name for name in names if is_within(key, name)), None)


@functools.cache
def _defaults() -> dict[str, Any]:
    return flattened(default_hydra_section())
