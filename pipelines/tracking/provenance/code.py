"""Fingerprints of the code that a result depends on: Ropeway's own, and what a job has loaded."""

import functools
import importlib.metadata
import os
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from ropeway.pipelines.system.hashes import digest
from ropeway.pipelines.tracking.provenance import watch
from ropeway.pipelines.tracking.provenance.imports import is_users, sha256_of

COPY_FILE = "environment/code.zip"  # the user's modules; a resume's are in resume_N/ beside it
OWN_TAG = "code.ropeway"  # the digest of `own_code`
MODULE_PREFIX = "module."  # each entry of `loaded_by` is stored as a tag with this prefix
_NUMERICAL_PACKAGES = ("jax", "jaxlib", "flax", "optax", "numpy")
# What Ropeway computes with. A change to its command line or its tracking changes no result.
_OWN_FOLDERS = (
    "models",
    "devices",
    "pipelines/assembly",
    "pipelines/data",
    "pipelines/tasks",
    "pipelines/training",
    "pipelines/trained",
    "pipelines/serving",
    "pipelines/stages",
)


@functools.cache
def own_code() -> dict[str, str]:
    """Returns a hash for each module that Ropeway computes with, and its libraries' versions."""
    return _own_modules() | {name: _version(name) for name in _NUMERICAL_PACKAGES}


def edited_own_modules() -> list[str]:
    """Returns those of Ropeway's modules that have changed since `own_code` was first called."""
    before = own_code()
    return [name for name, sha256 in _own_modules().items() if before.get(name) != sha256]


def _own_modules() -> dict[str, str]:
    return {name: sha256_of(file) for name, file in own_files().items()}


def own_files() -> dict[str, Path]:
    """Returns the file of each module that Ropeway computes with."""
    root = Path(__file__).parents[3]
    files = [file for folder in _OWN_FOLDERS for file in (root / folder).rglob("*.py")]
    files.append(root / "arguments.py")
    names = (".".join(("ropeway", *file.relative_to(root).with_suffix("").parts)) for file in files)
    native = {f"ropeway.devices.native.{x.name}": x for x in root.glob("devices/native/*.[ch]*")}
    return dict(zip(names, files, strict=True)) | native


def loaded_by(targets: Iterable[str]) -> dict[str, str]:
    """Returns an entry for each of the user's modules so far, and for each package that they use.

    An entry is `version NUMBER`, or a hash. A path follows the hash of a module that Python does
    not find by its name alone.
    """
    targets, entries = list(targets), {}
    with watch.watching() as watched:
        modules = watched.imports.modules(targets)
    for module in modules:
        name, entry = module.name, module.sha256
        if _find(name, watched.imports.search_path) != Path(module.file).resolve():
            entry += f" {os.path.relpath(module.file)}"
        while name in entries:  # two files that were loaded under one name
            name += "-"
        entries[name] = entry
    named = {x.partition(".")[0] for x in targets}.union(*(module.imported for module in modules))
    own = {"ropeway", *sys.stdlib_module_names, *(x.name.partition(".")[0] for x in modules)}
    for package in sorted(named - own):  # also one that is missing, as it may be there next time
        file = _find(package, watched.imports.search_path)
        if not (file and is_users(package, str(file))):
            entries[package] = _version(package)
    return entries


def fingerprint(targets: Iterable[str]) -> dict[str, str]:
    """Returns the hash or version of all the code that these `_target_`s have used so far."""
    loaded = {name: _without_path(entry) for name, entry in loaded_by(targets).items()}
    return dict(sorted((own_code() | loaded).items()))


def changed_since(tags: Mapping[str, str], loaded: Mapping[str, str] | None = None) -> list[str]:
    """Returns the modules and packages that differ from those that a run's tags record.

    The tags are compared with the files on disk, and also with `loaded`: the entries of what a job
    has loaded, which may be other files of the same names.
    """
    changed = []
    for key, entry in tags.items():
        if (name := key.removeprefix(MODULE_PREFIX)) != key:
            in_use = (loaded or {}).get(name, entry)
            if {_without_path(in_use), _on_disk(name, entry)} != {_without_path(entry)}:
                changed.append(name)
    if "code.sha256" in tags and tags.get(OWN_TAG) != digest(own_code()):
        return ["Ropeway or its libraries", *sorted(changed)]
    return sorted(changed)


def users_modules(tags: Mapping[str, str]) -> list[str]:
    """Returns the names of the user's own modules among those that a run's tags record."""
    hashed = (key for key, entry in tags.items() if not entry.startswith("version "))
    return [key.removeprefix(MODULE_PREFIX) for key in hashed if key.startswith(MODULE_PREFIX)]


def edited_files(tags: Mapping[str, str]) -> list[str]:
    """Returns the files of the user's modules that differ from those in a run's tags, or are gone.

    A file in the working folder is named by its path there.
    """
    files = []
    for name in users_modules(tags):
        entry = tags[MODULE_PREFIX + name]
        if _on_disk(name, entry) != _without_path(entry):
            found = entry.partition(" ")[2] or _find(name, _search_path())
            file = Path(found or f"{name.replace('.', '/')}.py").resolve()
            files.append(file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file)
    return sorted(map(str, files))


def _search_path() -> list[str]:
    return [str(Path.cwd()), *sys.path]  # as a command has it


def _without_path(entry: str) -> str:
    return entry if entry.startswith("version ") else entry.partition(" ")[0]


def _on_disk(name: str, entry: str) -> str:
    """Returns the current hash or version of the module that a recorded entry describes."""
    if entry != _without_path(entry):
        return sha256_of(entry.partition(" ")[2])
    file = _find(name, _search_path())
    return sha256_of(file) if file and is_users(name, str(file)) else _version(name)


def _find(name: str, search_path: Iterable[str]) -> Path | None:
    """Returns the source file that importing this name would load, without running any code."""
    stems = (Path(folder, *name.split(".")) for folder in search_path)
    files = (file for stem in stems for file in (stem / "__init__.py", Path(f"{stem}.py")))
    return next((file.resolve() for file in files if os.path.isfile(file)), None)  # noqa: PTH113


@functools.cache
def _version(module: str) -> str:
    with suppress(importlib.metadata.PackageNotFoundError):
        return f"version {importlib.metadata.version(module)}"
    names = _distributions().get(module, [])
    return f"version {', '.join(map(importlib.metadata.version, names)) or 'unknown'}"


_distributions = functools.cache(importlib.metadata.packages_distributions)  # a slow call
