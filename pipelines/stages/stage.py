"""What the runner expects of a stage."""

from collections.abc import Sequence
from typing import Protocol

from ropeway.pipelines.tracking.run import Run


class Pruner(Protocol):
    """A search's rule for stopping a trial early."""

    def __call__(self, scores: Sequence[float], examples: Sequence[int] | None = None) -> bool:
        """Returns whether to stop, given the validation scores and the examples seen at each.

        Without `examples`, trials are compared at their nth validation.
        """


class Stage(Protocol):
    """The work of one job, such as training or exporting.

    A stage is built from its `_target_` before any run exists, so its constructor makes every
    check. The constructor is given the pipeline's own settings, and the arguments by name that
    docs/own-code.md lists. The stage is run again when a config section that it names has changed.

    A stage may also have:

    - `outputs`, a class attribute that names artifacts for later stages: `{"table": "table.csv"}`.
    - `footprint`, the memory that it needs, which a dry run prints.
    - `publishes = True`, to run only for the best trial of a swept pipeline.
    - A static `precheck(experiment, **settings)`, to refuse settings before earlier stages run.
    """

    plan: dict[str, str]  # what will happen, a line for each heading

    def run(self, run: Run) -> dict[str, float]:
        """Does the work, and returns the results to show."""
