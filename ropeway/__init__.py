"""Declarative JAX experiment pipelines, tracked in MLflow.

This package holds the public names, with their functions in `api`. Its other modules are small
shared ones, such as `errors` and `ranges`, which import nothing else of Ropeway. Importing it is
cheap: NumPy, JAX and MLflow load only when a name needs them.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ropeway.api import load, run, runs, sweep
from ropeway.errors import RunFailed, UserError
from ropeway.result import Result

if TYPE_CHECKING:
    from ropeway.conf.schema import DatasetConfig, Experiment
    from ropeway.pipelines.data.loading import load_dataset
    from ropeway.pipelines.data.source import Examples, Source
    from ropeway.pipelines.data.splits import Dataset, Split
    from ropeway.pipelines.library.model import TrainedModel
    from ropeway.pipelines.tasks.task import Evaluation, PerExample, Task, Total, Weighted
    from ropeway.pipelines.tracking.run import Run
    from ropeway.pipelines.training.events import Advanced, Event, Logged, Settled, Validated
    from ropeway.pipelines.training.gathering import gather

_LAZY = {
    "conf.schema": ("DatasetConfig", "Experiment"),
    "pipelines.data.loading": ("load_dataset",),
    "pipelines.data.source": ("Examples", "Source"),
    "pipelines.data.splits": ("Dataset", "Split"),
    "pipelines.library.model": ("TrainedModel",),
    "pipelines.tasks.task": ("Evaluation", "PerExample", "Task", "Total", "Weighted"),
    "pipelines.tracking.run": ("Run",),
    "pipelines.training.events": ("Advanced", "Event", "Logged", "Settled", "Validated"),
    "pipelines.training.gathering": ("gather",),
}


def __getattr__(name: str) -> Any:
    for home, names in _LAZY.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = [
    "Advanced",
    "Dataset",
    "DatasetConfig",
    "Evaluation",
    "Event",
    "Examples",
    "Experiment",
    "Logged",
    "PerExample",
    "Result",
    "Run",
    "RunFailed",
    "Settled",
    "Source",
    "Split",
    "Task",
    "Total",
    "TrainedModel",
    "UserError",
    "Validated",
    "Weighted",
    "gather",
    "load",
    "load_dataset",
    "run",
    "runs",
    "sweep",
]
