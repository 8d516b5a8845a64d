"""The runtime that is copied beside a model: the fields and the loaders, as they are.

Its modules import each other by relative names, so they work as a package of any name.
"""

import functools
import hashlib
from importlib.resources import files
from pathlib import Path

_LOADERS = ("inputs.py", "loader.py", "text_loader.py")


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
