"""The callbacks that write the loop's events to the run."""

from collections.abc import Mapping

from ropeway.pipelines.stages.stage import Pruner
from ropeway.pipelines.tracking.run import Run
from ropeway.pipelines.tracking.stored import PRUNED_TAG
from ropeway.pipelines.training.batches import Batches
from ropeway.pipelines.training.events import Advanced, Callback, Event, Logged, Validated

# The user is told when the wait for data exceeds both a fraction of the time and some seconds.
_LONG_WAIT_FRACTION, _LONG_WAIT_SECONDS = 0.1, 1.0


class Recorder:
    """The callback that logs the metrics of training and validation, and times the steps."""

    def __init__(self, run: Run, batches: Batches, units: Mapping[str, int]) -> None:
        self._run, self._batches, self._units = run, batches, units
        self._steps, self._seconds, self._last_step = 0, 0.0, 0
        self._chunks, self._waited = 0, 0.0

    def __call__(self, event: Event) -> None:
        match event:
            case Advanced(step, steps, seconds, _, waited):
                self._chunks += 1
                if self._chunks == 2:  # drops the first, in which libraries compile their kernels
                    self._steps, self._seconds, self._waited = 0, 0.0, 0.0
                self._last_step = step
                self._steps += steps
                self._seconds += seconds
                self._waited += waited
            case Logged(step, metrics):
                self._run.metrics({f"train/{name}": x for name, x in metrics.items()}, step)
            case Validated(step, metrics):
                self._run.metrics({f"val/{name}": x for name, x in metrics.items()}, step)

    def summary(self) -> dict[str, float]:
        """Returns the `perf/` metrics of the steps so far."""
        if not self._steps:
            return {}
        speed = self._steps * self._batches.batch_size / self._seconds
        speeds = {name: speed * count for name, count in self._units.items()}
        if self._batches.split.examples.lengths is not None:
            steps = range(self._last_step - self._steps, self._last_step)
            speeds["tokens"] = int(self._batches.tokens(steps).sum()) / self._seconds
        return {
            "perf/examples_per_second": speed,
            **{f"perf/{name}_per_second": x for name, x in speeds.items()},
            "perf/step_milliseconds": 1000 * self._seconds / self._steps,
            "perf/data_wait_share": self._waited / self._seconds,
        }

    def remark_on_waiting(self) -> str:
        """Returns advice if the device has often waited for data, and otherwise an empty string."""
        if self._waited <= max(_LONG_WAIT_FRACTION * self._seconds, _LONG_WAIT_SECONDS):
            return ""
        return (
            f"The device waited for data for {self._waited / self._seconds:.0%} of the training "
            "time. Cheaper augmentation, a faster disk or more CPU cores would speed the run up."
        )


def pruning_callback(run: Run, monitor: str, batches: Batches, pruner: Pruner) -> Callback:
    """Returns a callback that asks `pruner` whether to stop after each validation but the last."""
    scores = run.history()[f"val/{monitor}"]

    def callback(event: Event) -> bool:
        if not isinstance(event, Validated) or event.step == batches.total_steps:
            return False
        scores[event.step] = event.metrics[monitor]
        steps = sorted(step for step in scores if step <= event.step)
        if prune := pruner([scores[x] for x in steps], [x * batches.batch_size for x in steps]):
            run.tags({PRUNED_TAG: event.step})
        return prune

    return callback
