"""A fingerprint of the code that a config reaches, found without importing any of it."""

import ast
import functools
import hashlib
import importlib.machinery
import importlib.metadata
import importlib.util
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import ropeway

_NUMERICAL_PACKAGES = ("jax", "jaxlib", "flax", "optax", "numpy")
# What Ropeway computes with. A change to its command line or its tracking changes no result.
_OWN_FOLDERS = (
    "models",
    "devices",
    "pipelines/data",
    "pipelines/tasks",
    "pipelines/training",
    "pipelines/weights",
    "pipelines/serving",
    "pipelines/stages",
)


def fingerprint(targets: Iterable[str]) -> dict[str, str]:
    """Returns a hash for each module that can change a result, and each package's version.

    It covers the code that Ropeway computes with, and the user's modules that `targets` reach.
    """
    found = dict(_own_modules())
    waiting = [*targets, *_NUMERICAL_PACKAGES]
    while waiting:
        parts = waiting.pop().split(".")
        if parts[0] == "ropeway" or parts[0] in sys.stdlib_module_names:
            continue
        for name, file in _modules_along(parts):
            if name in found:
                continue
            if {"site-packages", "dist-packages"} & {*file.parts}:
                found[parts[0]] = f"version {_version(parts[0])}"
                break
            found[name] = _sha256(file)
            waiting += _imports(name, file)
    return dict(sorted(found.items()))


@functools.cache
def _own_modules() -> dict[str, str]:
    root = Path(ropeway.__file__).parent
    files = [file for folder in _OWN_FOLDERS for file in (root / folder).rglob("*.py")]
    files.append(root / "pipelines/assembly.py")
    return {
        ".".join(("ropeway", *f.relative_to(root).with_suffix("").parts)): _sha256(f) for f in files
    }


def _modules_along(parts: list[str]) -> Iterator[tuple[str, Path]]:
    """For a.b.c, those of a, a.b and a.b.c that are files."""
    try:
        spec = importlib.util.find_spec(parts[0])  # which runs nothing, for a top-level name
    except (ImportError, ValueError):
        return
    for count in range(1, len(parts) + 1):
        if spec is None:
            return
        if spec.origin and spec.has_location:
            yield ".".join(parts[:count]), Path(spec.origin)
        folders = list(spec.submodule_search_locations or ())
        more = folders and count < len(parts)
        spec = importlib.machinery.PathFinder.find_spec(parts[count], folders) if more else None


def _imports(name: str, file: Path) -> Iterator[str]:
    package = name if file.stem == "__init__" else name.rpartition(".")[0]
    with suppress(SyntaxError, ValueError, ImportError):  # importing it will say what is wrong
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{base}.{alias.name}" for alias in node.names)


@functools.cache
def _version(module: str) -> str:
    with suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(module)
    names = importlib.metadata.packages_distributions().get(module, [])  # slow, so only if needed
    return ", ".join(map(importlib.metadata.version, names)) or "unknown"


def _sha256(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()
