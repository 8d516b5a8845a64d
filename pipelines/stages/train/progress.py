"""The callback that shows training's progress: a bar on a terminal, and plain lines in a log."""

import datetime
import math
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from rich.progress import BarColumn, Progress, TextColumn

from ropeway.pipelines.reports import terminal
from ropeway.pipelines.system.breakpoints import before_breakpoints
from ropeway.pipelines.tracking.goal import Goal
from ropeway.pipelines.training.batches import Batches
from ropeway.pipelines.training.events import Advanced, Callback, Event, Validated

_LINES = 10  # a log gets this many lines, and another whenever it has been quiet for too long
_QUIET_SECONDS = 30
_SHORT = {"accuracy": "acc"}  # so that the line fits a narrow terminal


class _Status:
    """The latest step, metrics and speed, as text for either display."""

    def __init__(self, batches: Batches, goal: Goal, first_step: int) -> None:
        self._batches, self._first_step, self._started = batches, first_step, time.monotonic()
        self.step, self._step_seconds = first_step, 0.0
        self._train: dict[str, float] = {}
        self._goal, self._validation = goal, ""

    def update(self, event: Event) -> None:
        self.step = event.step
        if isinstance(event, Advanced):
            self._step_seconds, self._train = event.seconds / event.steps, event.metrics
        elif isinstance(event, Validated):
            monitor = self._goal.monitor
            self._validation = f"  val {_SHORT.get(monitor, monitor)} {event.metrics[monitor]:.3f}"

    def epoch_text(self) -> str:
        epoch, epochs = (
            math.ceil(n / self._batches.steps_per_epoch)
            for n in (self.step, self._batches.total_steps)
        )
        return f"epoch {epoch}/{epochs}"

    def figures(self) -> str:
        if not self._train:
            return ""
        pace = (time.monotonic() - self._started) / (self.step - self._first_step)
        left = datetime.timedelta(seconds=round(pace * (self._batches.total_steps - self.step)))
        names = list(dict.fromkeys(["loss", *self._train]))
        shown = [x for x in names if x in self._train and x not in ("lr", "grad_norm")][:2]
        train = "  ".join(f"{_SHORT.get(x, x)} {self._train[x]:.3f}" for x in shown)
        return (
            f"{train}{self._validation}  "
            f"{1000 * self._step_seconds:,.1f} ms/step  {str(left).removeprefix('0:')} left"
        )


def show_progress(
    batches: Batches, goal: Goal, first_step: int
) -> AbstractContextManager[Callback]:
    """Returns a context manager that yields the callback, and closes the display on exit."""
    show = _bar if terminal.console().is_terminal else _lines
    return show(_Status(batches, goal, first_step), batches.total_steps)


@contextmanager
def _bar(status: _Status, total: int) -> Iterator[Callback]:
    columns = (
        TextColumn("{task.description}"),
        BarColumn(None),
        TextColumn("{task.fields[figures]}"),
    )
    with Progress(*columns, console=terminal.console(), refresh_per_second=4) as bar:
        task = bar.add_task(status.epoch_text(), total=total, completed=status.step, figures="")

        def redraw(event: Event) -> None:
            if isinstance(event, Advanced | Validated):
                status.update(event)
                epoch, figures = status.epoch_text(), terminal.printable(status.figures())
                bar.update(task, completed=status.step, description=epoch, figures=figures)

        with before_breakpoints(bar.stop):  # the bar would draw over the debugger's prompt
            yield redraw


@contextmanager
def _lines(status: _Status, total: int) -> Iterator[Callback]:
    shown_step, shown_at = status.step, time.monotonic()

    def print_line() -> None:
        nonlocal shown_step, shown_at
        if status.step > shown_step:
            terminal.say(
                f"{status.epoch_text()}  step {status.step:,}/{total:,}  {status.figures()}"
            )
            shown_step, shown_at = status.step, time.monotonic()

    def print_when_due(event: Event) -> None:
        # A line waits for the next chunk, so that it includes any validation of the same step.
        crossed = status.step * _LINES // total > shown_step * _LINES // total
        has_been_quiet = time.monotonic() - shown_at > _QUIET_SECONDS
        if isinstance(event, Advanced) and (crossed or has_been_quiet):
            print_line()
        if isinstance(event, Advanced | Validated):
            status.update(event)

    yield print_when_due
    print_line()
