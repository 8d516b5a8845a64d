"""What the runner expects of a stage."""

from collections.abc import Sequence
from typing import Protocol

from ropeway.pipelines.tracking.run import Run


class Pruner(Protocol):
    """A search's rule for giving a trial up."""

    def __call__(self, scores: Sequence[float], examples: Sequence[int] | None = None) -> bool:
        """Whether to stop, from the validation scores so far and the examples seen at each.

        Without `examples`, trials are compared at their nth validation.
        """


class Stage(Protocol):
    """Built from `_target_`, before any run exists, so its constructor makes every check.

    The constructor is given the config sections that it names as parameters (`seed`, `dataset`,
    `train`, ...), or `experiment` for all that are computed with. It is also given the pipeline's
    own settings, and those that it names of `target`, `device`, `reference`, `store`, `cache`,
    `hosts`, `resumes` (the run that it continues), `pruner` and `trained_with` (a pretrained
    model's tokenizer, for `load_dataset`). It is run again when any config section that it names
    has changed.

    A class attribute `outputs` may name its artifacts for later stages: `{"table": "table.csv"}`.
    A dry run prints the `footprint` of a stage that has one.
    With `publishes = True`, it runs only for the best trial of a swept pipeline.
    A static `precheck(experiment, **settings)` may refuse settings before earlier stages have run.
    """

    plan: dict[str, str]  # what will happen, a line for each heading

    def run(self, run: Run) -> dict[str, float]:
        """Do the work, and return the results to show."""
