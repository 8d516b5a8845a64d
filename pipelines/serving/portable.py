"""The modules that are copied beside a model, as one package that does not need Ropeway."""

import functools
import hashlib
import re
from importlib.resources import files
from pathlib import Path

# From Ropeway, a module in one of these lists may import only other modules of that list.
FOR_INPUTS = (
    "serving/inputs.py",
    "data/readers/pictures.py",
    "data/tables/cells.py",
    "data/tables/encoding.py",
    "data/tables/frames.py",
)
FOR_SERVING = (*FOR_INPUTS, "serving/loader.py")
FOR_TEXT = (
    *FOR_SERVING,
    "data/text/chat.py",
    "data/text/sampling.py",
    "data/text/tokenizer.py",
    "serving/text_loader.py",
)
_PACKAGES = r"(?m)^from ropeway\.pipelines\.(?:serving|data\.(?:readers|tables|text))\.?"


def write_package(folder: Path, modules: tuple[str, ...]) -> None:
    """Writes these modules into a folder, from which `prepare` can then be imported."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, source in _sources(modules).items():
        (folder / name).write_text(source, encoding="utf-8")


def unique_name(modules: tuple[str, ...]) -> str:
    """Returns a package name made from a hash of the modules' source.

    Models from two versions of Ropeway can therefore be loaded in one process.
    """
    return f"ropeway_model_{hashlib.sha256(repr(_sources(modules)).encode()).hexdigest()[:8]}"


@functools.cache
def _sources(modules: tuple[str, ...]) -> dict[str, str]:
    """Returns each file's source, with its imports of Ropeway rewritten as relative ones."""
    sources = {"__init__.py": "from .inputs import prepare\n"}
    for module in modules:
        source = files("ropeway.pipelines").joinpath(module).read_text(encoding="utf-8")
        sources[Path(module).name] = re.sub(_PACKAGES, "from .", source)
    return sources
