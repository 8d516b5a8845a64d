"""Where config files are looked for, and which file wins if two have the same name."""

from collections.abc import Iterable
from pathlib import Path

from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery

from ropeway.errors import UserError

_SHIPPED = Path(__file__).resolve().parent
_BASE = "config.yaml"


class _ProjectSource(FileConfigSource):
    """A project's `conf` without its config.yaml, which would take every default away."""

    @staticmethod
    def scheme() -> str:
        return "project"

    def is_config(self, config_path: str) -> bool:
        return self._normalize_file_name(config_path) != _BASE and super().is_config(config_path)


class SearchPath:
    """The config folders by priority: those from flags, the project's `conf`, and Ropeway's own."""

    def __init__(self, folders: Iterable[str]) -> None:
        self.for_hydra = create_config_search_path("pkg://ropeway.conf")
        self.ignored: Path | None = None  # the project's config.yaml, if it has one
        self._folders = [_SHIPPED]
        for folder in folders:
            if not Path(folder).is_dir():
                raise UserError(f"The config folder {folder} does not exist. Check its path.")
            self._add("file", Path(folder).resolve())
        if (project := Path("conf").resolve()).is_dir() and project not in self._folders:
            SourcesRegistry.instance().register(_ProjectSource)
            self._add("project", project)
            self.ignored = project / _BASE if (project / _BASE).exists() else None

    def _add(self, scheme: str, folder: Path) -> None:
        self.for_hydra.prepend("user", f"{scheme}://{folder}", SearchPathQuery("main"))
        self._folders.insert(-1, folder)

    @property
    def has_own_files(self) -> bool:
        return len(self._folders) > 1

    def file_of(self, name: str) -> Path | None:
        """Returns the file that wins for a config such as `model/mlp`, if a folder has one."""
        files = (folder / f"{name.removesuffix('.yaml')}.yaml" for folder in self._folders)
        return next((file for file in files if file.is_file() and file != self.ignored), None)
