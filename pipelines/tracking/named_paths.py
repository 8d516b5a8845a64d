"""The files and folders that runs name in their settings, and may need again."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from ropeway.conf.job import Job
from ropeway.conf.uris import sqlite_file
from ropeway.pipelines.system.hashes import digest
from ropeway.pipelines.tracking.journal import Journal
from ropeway.pipelines.tracking.relocation import artifact_root
from ropeway.pipelines.tracking.stored import StoredRun

_VARIABLE = re.compile(r"\$\{oc\.env:(\w+)[^}]*\}")
_BETWEEN_VALUES = re.compile(r"""[\s,=\[\]{}'"]+""")  # in a list, or in a line of overrides
_NAMING_TAG = re.compile(r"resume\.\d+\.overrides|read\.(file|folder)\..*|needs\..*")
_LONGEST_PATH = 4096


class NamedPaths:
    """The paths in any setting of some stored runs and of some journals.

    They are looked up by the unique names along them, such as a run's id, which a move of the
    project does not change.
    """

    def __init__(self, runs: Iterable[StoredRun], journals: Iterable[Journal]) -> None:
        values = {x for run in runs for x in _settings(run.params, run.tags)}
        for journal in journals:
            for record, _ in journal.read():
                if record["kind"] in ("params", "tags"):
                    is_params, found = record["kind"] == "params", record["values"]
                    values.update(_settings(found, {}) if is_params else _settings({}, found))
        self._by_name: dict[str, list[tuple[str, ...]]] = defaultdict(list)
        for path in {path for value in values for path in _paths(value)}:
            for name in path.parts:
                self._by_name[name].append(path.parts)

    def includes(self, unique_name: str, *others: str) -> bool:
        """Returns whether a path leads through all of these names."""
        return any({*others} <= {*parts} for parts in self._by_name.get(unique_name, ()))


def tags_of(job: Job) -> dict[str, str]:
    """Returns a tag for each file of another run that a setting names through a variable.

    `clean` may not have that variable. The tag holds only the part of the path that Ropeway chose.
    """
    tracking, tags = job.config.tracking, {}
    store = sqlite_file(tracking.uri)
    roots = [tracking.dir, *([artifact_root(store)] if store else [])]
    for path in (Path(os.path.realpath(x)) for _, x in job.hidden.settings if os.path.lexists(x)):
        for root in filter(path.is_relative_to, (x.resolve() for x in roots)):
            tags[f"needs.{digest(str(path))[:8]}"] = str(path.relative_to(root.parent))
    return tags


def _settings(params: Mapping[str, str], tags: Mapping[str, str]) -> Iterator[str]:
    """Yields the values of settings, those that a resume changed, and what a run's code read."""
    yield from (x for key, x in params.items() if not key.startswith(("tracking.", "resume.")))
    yield from (x for key, x in tags.items() if _NAMING_TAG.fullmatch(key))


def _paths(value: str) -> Iterator[Path]:
    """Yields each path that a value may hold, and where any links on the way or inside it lead."""
    value = _VARIABLE.sub(lambda variable: os.environ.get(variable[1], ""), value)
    for text in {value, *_BETWEEN_VALUES.split(value)}:
        if not 0 < len(text) < _LONGEST_PATH:
            continue
        path = Path(text)
        if len(path.parts) > 1:  # a single word may be a run's id, which names it in the store
            yield path
        # If the project has moved, a tail of the path leads from the working folder to the file.
        for tail in (Path(*path.parts[start:]) for start in range(len(path.parts))):
            with suppress(OSError, ValueError, RuntimeError):  # absent, or no path at all
                tail.lstat()
                yield tail.resolve()
                with os.scandir(tail) as entries:
                    yield from (Path(x).resolve() for x in entries if x.is_symlink())
