"""Public names that have moved since a release, and that still import from their old place."""

import importlib
import importlib.abc
import importlib.machinery
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

_SCHEDULING = "ropeway.pipelines.scheduling"
# For each old module, the names that it had and their present dotted paths.
MOVED = {
    "ropeway.conf.ranges": {
        name: f"ropeway.ranges.{name}"
        for name in ("Count", "Natural", "Seed", "Positive", "NonNegative", "Fraction")
    },
    "ropeway.devices.hosts.roll": {"Hosts": "ropeway.devices.hosts.rendezvous.Hosts"},
    "ropeway.pipelines.data.splits": {
        "load_dataset": "ropeway.pipelines.data.loading.load_dataset"
    },
    "ropeway.pipelines.sweeps.search": {"Grid": f"{_SCHEDULING}.search.grid.Grid"},
    "ropeway.pipelines.sweeps.study": {"Study": f"{_SCHEDULING}.search.study.Study"},
    **{
        f"ropeway.pipelines.workers.{module}": {name: f"{_SCHEDULING}.workers.{module}.{name}"}
        for module, name in (
            ("local", "LocalLauncher"),
            ("ray", "RayLauncher"),
            ("slurm", "SlurmLauncher"),
        )
    },
    "ropeway.pipelines.training.feed": {"Feed": "ropeway.pipelines.training.batches.Batches"},
}


def forwarding(module: str, homes: dict[str, str] | None = None) -> Callable[[str], Any]:
    """Returns a `__getattr__` for a module, which imports each moved name when asked for it."""
    homes = homes or MOVED[module]

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        home, _, attribute = homes[name].rpartition(".")
        return getattr(importlib.import_module(home), attribute)

    return find


class _GoneModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Stands in for the modules in the table that no longer have a file."""

    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        is_package = any(old.startswith(f"{name}.") for old in MOVED)
        spec = importlib.machinery.ModuleSpec(name, self, is_package=is_package)
        return spec if is_package or name in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ in MOVED:
            vars(module)["__getattr__"] = forwarding(module.__name__)


sys.meta_path.append(_GoneModules())
