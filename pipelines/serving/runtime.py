"""The runtime that is copied beside a model: the fields and the loaders, as they are.

Its modules import each other by relative names, so they work as a package of any name.
"""

import functools
import hashlib
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

_LOADERS = ("inputs.py", "loader.py", "text_loader.py")
Spec = dict[str, object]  # a column, a tensor or a parameter, in MLflow's form


class Flavor(NamedTuple):
    """What differs between the folders of a model that predicts and a model that writes text."""

    loader: str  # the name of its module
    facts: Mapping[str, object]  # what the loader reads from model.json, beside the schema
    metadata: Mapping[str, object]  # what MLflow shows
    schemas: Mapping[str, list[Spec]]  # for the inputs, the outputs and any parameters
    packages: tuple[str, ...] = ()  # required beyond those that every model needs


def write(folder: Path) -> None:
    """Writes the runtime as a package, from which `prepare` can be imported."""
    for name, source in _sources().items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(source)


def unique_name() -> str:
    """Returns a package name made from a hash of the runtime's source.

    Models from two versions of Ropeway can therefore be loaded in one process.
    """
    return f"ropeway_model_{hashlib.sha256(repr(_sources()).encode()).hexdigest()[:8]}"


@functools.cache
def _sources() -> dict[str, bytes]:
    root = files("ropeway.pipelines")
    fields = sorted(x.name for x in (root / "data/fields").iterdir() if x.name.endswith(".py"))
    names = [*(f"data/fields/{x}" for x in fields), *(f"serving/{x}" for x in _LOADERS)]
    packages = {"__init__.py": b"from .serving.inputs import prepare\n"}
    packages |= {"data/__init__.py": b"", "serving/__init__.py": b""}
    return packages | {name: (root / name).read_bytes() for name in names}
