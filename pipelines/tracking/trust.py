"""What the settings of someone else's run may name, so that opening it runs no code of theirs."""

import functools
import importlib.machinery
import importlib.util
import inspect
import re
import sys
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path

from ropeway.conf.build import locate
from ropeway.conf.nested import flattened, targets_in
from ropeway.conf.schema import Component, TrackingConfig
from ropeway.conf.uris import sqlite_file
from ropeway.errors import UserError
from ropeway.tracebacks import is_users_file

# The libraries whose functions the manual uses as components. They only compute.
_LIBRARIES = ("optax", "jax.nn", "flax.nnx", "sklearn.metrics")
_DEFINED_IN = ("optax.", "jax._src.nn.", "jax.nn", "flax.nnx.nn.", "sklearn.metrics.")
_PUBLIC_NAME = re.compile(r"[^\W_]\w*(\.[^\W_]\w*)+")  # with no part such as __builtins__
_COMPONENT_GROUPS = ("dataset", "model", "task", "optimizer", "schedule")


def require_harmless(settings: Mapping[str, object], origin: str, tracking: TrackingConfig) -> None:
    """Refuses stored settings, by section, that would run code which this project did not choose.

    They may name Ropeway's components, those of `_LIBRARIES`, and the project's own modules.
    """
    if "code" in tracking.trust:
        return
    for section, values in settings.items():
        own_target = values.get("_target_") if isinstance(values, dict) else None
        named = targets_in(values)
        if section == "device" and own_target in _shipped("device/*"):
            named.remove(own_target)
        if section == "pipeline":  # only a training run is ever started again from its settings
            named = [x for x in named if x not in _shipped("pipeline/train")]
        if unknown := [x for x in named if not _is_harmless(str(x), tracking)]:
            raise _refusal(origin, f"name the function {unknown[0]} under {section}")
    for key, value in flattened(dict(settings)).items():
        if key == "device.python" and value is not None:
            raise _refusal(origin, f"name the program {value} in {key}")
        if re.fullmatch(r"pipeline\.stages\..+\.(use|inputs|overrides).*", key):
            raise _refusal(origin, f"set up further jobs in {key}")


def _refusal(origin: str, deed: str) -> UserError:
    return UserError(
        f"{origin} was not started from this project's folder, or its own folder in tracking.dir "
        f"is gone. Its settings {deed}, which would run on this machine. If you trust whoever made "
        "it, add tracking.trust=code."
    )


def _is_harmless(target: str, tracking: TrackingConfig) -> bool:
    """Judges a target. It imports nothing but a listed library or a module of the project."""
    if any(target in _shipped(f"{group}/*") for group in _COMPONENT_GROUPS):
        return True
    if not _PUBLIC_NAME.fullmatch(target):
        return False
    is_in_library = target.startswith(tuple(f"{name}." for name in _LIBRARIES))
    modules = [] if is_in_library else _modules_along(target)
    if not all(_is_projects(file, tracking) for file in modules):
        return False
    top = target.partition(".")[0]
    if not (is_in_library or modules):  # what cannot be imported fails later, with a better message
        return top not in sys.modules and not importlib.util.find_spec(top)
    try:
        found = inspect.unwrap(locate(Component(_target_=target), "a stored setting"))
    except UserError:
        return True
    # A module also holds all that it has imported, such as `os`.
    home = getattr(found, "__module__", None) or ""
    file = getattr(sys.modules.get(home), "__file__", None)
    return home.startswith(_DEFINED_IN) or bool(file and _is_projects(file, tracking))


def _modules_along(target: str) -> list[str]:
    """Returns the files of the modules a, a.b and a.b.c of a target, without importing them."""
    found, folders = [], sys.path
    for name in target.split("."):
        if not (spec := importlib.machinery.PathFinder.find_spec(name, folders)):
            break
        found += [spec.origin] if spec.origin else []
        folders = [str(Path(x, name)) for x in folders if Path(x, name).is_dir()]
    return found


def _is_projects(file: str, tracking: TrackingConfig) -> bool:
    """Returns whether a file is the user's, and did not arrive with a store or with a run."""
    path, store, theirs = Path(file).resolve(), sqlite_file(tracking.uri), [tracking.dir]
    if store and not Path.cwd().is_relative_to(store.parent):  # as when a project was unpacked here
        theirs.append(store.parent)
    is_artifact = bool({"mlruns", "mlartifacts"} & {*path.parts})
    return is_users_file(file) and not (is_artifact or any(map(path.is_relative_to, theirs)))


@functools.cache
def _shipped(options: str) -> set[str]:
    """Returns the targets in those of Ropeway's YAML files that match a pattern."""
    texts = (file.read_text() for file in Path(str(files("ropeway.conf"))).glob(f"{options}.yaml"))
    return {target for text in texts for target in re.findall(r"_target_: (\S+)", text)}
