"""All that Ropeway uses of Hydra's private API. Check this file when Hydra has a new release.

The public `hydra.compose` keeps one search path for the whole process, and reads every file again
for each trial of a sweep.
"""

import argparse
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.grammar import grammar_functions
from hydra._internal.hydra import Hydra
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import _locate, create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.hydra_config import HydraConfig
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from ropeway.errors import UserError

_SHIPPED = Path(__file__).resolve().parent
_BASE = "config.yaml"

# Returns what a dotted path names, or raises `ImportError` or `ValueError`. The public
# `hydra.utils.get_object` would also log each failure, and so print it twice.
import_object: Callable[[str], object] = _locate
hydras_sort = grammar_functions.sort


class _ProjectSource(FileConfigSource):
    """A project's `conf` without its config.yaml, which would take every default away."""

    @staticmethod
    def scheme() -> str:
        return "project"

    def is_config(self, config_path: str) -> bool:
        return self._normalize_file_name(config_path) != _BASE and super().is_config(config_path)


class Loader:
    """Hydra's reader of the primary config `name`. Making one registers Hydra's own resolvers.

    It looks first in the given folders, then in the project's `conf`, and then in Ropeway's.
    """

    def __init__(self, name: str, folders: Iterable[str]) -> None:
        self.name = name
        self.ignored: Path | None = None  # the project's config.yaml, if it has one
        self._search_path = create_config_search_path("pkg://ropeway.conf")
        self._folders = [_SHIPPED]
        for folder in folders:
            if not Path(folder).is_dir():
                raise UserError(f"The config folder {folder} does not exist. Check its path.")
            self._add("file", Path(folder).resolve())
        if (project := Path("conf").resolve()).is_dir() and project not in self._folders:
            SourcesRegistry.instance().register(_ProjectSource)
            self._add("project", project)
            self.ignored = project / _BASE if (project / _BASE).exists() else None
        self._loader = ConfigLoaderImpl(self._search_path)
        self._hydra = Hydra("ropeway", self._loader)

    def _add(self, scheme: str, folder: Path) -> None:
        self._search_path.prepend("user", f"{scheme}://{folder}", SearchPathQuery("main"))
        self._folders.insert(-1, folder)

    @property
    def has_own_files(self) -> bool:
        return len(self._folders) > 1

    def options(self, group: str, kind: ObjectType = ObjectType.CONFIG) -> list[str]:
        """Returns the names in a group's folders. The loader's own method for that is slow."""
        return self._loader.repository.get_group_options(group, kind)

    def load(self, selections: Sequence[str]) -> dict[str, Any]:
        """Returns the unresolved config that the selections choose, with its `hydra` section."""
        try:
            whole = self._loader.load_configuration(self.name, list(selections), RunMode.RUN)
        except (AssertionError, AttributeError, KeyError) as error:  # a bad `hydra` section
            raise UserError(
                f"Hydra cannot apply a setting under `hydra` ({error!r}). Remove it: values to "
                "sweep follow -m, and variables are set in the shell."
            ) from error
        HydraConfig.instance().set_config(whole)
        return as_dict(whole)

    def files(self, selections: Sequence[str], choices: Mapping[str, str]) -> tuple[str, ...]:
        """Returns the files that these selections compose."""
        names = [self.name, *(f"{group}/{option}" for group, option in choices.items())]
        if self.has_own_files:  # which may include others; Hydra is slow to list them
            used = self._loader.compute_defaults_list(self.name, list(selections), RunMode.RUN)
            names = [default.config_path or "" for default in used.defaults]
        return tuple(str(file) for file in map(self._file_of, names) if file)

    def _file_of(self, name: str) -> Path | None:
        """Returns the file that wins for a config such as `model/mlp`, if a folder has one."""
        files = (folder / f"{name.removesuffix('.yaml')}.yaml" for folder in self._folders)
        return next((file for file in files if file.is_file() and file != self.ignored), None)

    def answer(self, flags: argparse.Namespace, parser: argparse.ArgumentParser) -> bool:
        """Lets Hydra print what one of its flags asks for, and returns whether one was given."""
        if flags.cfg:
            self._hydra.show_cfg(
                self.name, flags.overrides, flags.cfg, flags.package, flags.resolve
            )
        elif flags.info:
            self._hydra.show_info(flags.info, self.name, flags.overrides)
        elif flags.hydra_help:
            self._hydra.hydra_help(self.name, parser, flags)
        elif flags.shell_completion:
            self._hydra.shell_completion(self.name, flags.overrides)
        else:
            return False
        return True


def default_hydra_section() -> dict[str, Any]:
    """Returns the `hydra` section of a config that changes nothing in it."""
    loader = ConfigLoaderImpl(create_config_search_path(None))
    return as_dict(loader.load_configuration(None, [], RunMode.RUN).hydra)


def parse_override(line: str, sort: Callable[..., object]) -> Override:
    """Parses an override with Hydra's grammar, in which `sort` replaces Hydra's own."""
    parser = OverridesParser.create()
    parser.functions.functions["sort"] = sort
    return parser.parse_overrides([line])[0]


def apply_override(override: Override, tree: DictConfig) -> None:
    """Sets, adds or deletes a value in a config that is composed already."""
    ConfigLoaderImpl._apply_overrides_to_config([override], tree)


def as_dict(node: DictConfig, *, resolve: bool = False) -> dict[str, Any]:
    """Returns a config as plain dicts and lists. To `resolve` it, it must lack no value."""
    plain = OmegaConf.to_container(node, resolve=resolve, throw_on_missing=resolve)
    return cast(dict[str, Any], plain)
