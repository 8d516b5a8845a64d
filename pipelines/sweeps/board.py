"""A sweep while it runs: one live table on a terminal, and a line for each change in a log."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from rich.console import Group
from rich.live import Live

from ropeway.pipelines import terminal
from ropeway.pipelines.sweeps.trial import State, Trial

_ENDED_ROWS = 10


def _score(trial: Trial) -> str:
    """Its best validation score so far, with the metric's name."""
    metric = f"val/{trial.goal.monitor}"
    best = trial.last(f"best/{metric}")
    score = trial.last(metric) if best is None else best
    return "" if score is None else f"{metric} {terminal.cell(score)}"


def show_board(total: int) -> AbstractContextManager[Callable[[Trial], None]]:
    """Returns a context that shows a sweep's progress.

    It yields a function to call with each trial that starts or ends.
    """
    if terminal.console().is_terminal:
        return _live_table(total)
    return nullcontext(functools.partial(_print_line, total))


def _print_line(total: int, trial: Trial) -> None:
    line = f"[{trial.number + 1}/{total}] {trial.label}: {trial.state}"
    if trial.state is State.RUNNING or trial.journal is None:
        line += f" ({trial.reason})"
    if trial.state is not State.RUNNING and (score := _score(trial)):
        line += f" {score}"
    terminal.say(line)


@contextmanager
def _live_table(total: int) -> Iterator[Callable[[Trial], None]]:
    trials: dict[int, Trial] = {}

    def draw() -> Group:
        seen = list(trials.copy().values())
        running = [trial for trial in seen if trial.state is State.RUNNING]
        ended = [trial for trial in seen if trial.state is not State.RUNNING][-_ENDED_ROWS:]
        rows = [
            (t.number + 1, t.label, t.state, t.progress, _score(t), t.reason)
            for t in ended + running
        ]
        counts = Counter(str(trial.state) for trial in seen) + Counter(waiting=total - len(seen))
        summary = ", ".join(f"{count:,} {state}" for state, count in counts.items())
        return Group(terminal.table(("#", "Trial", "State", "Done", "Score", "Why"), rows), summary)

    with Live(get_renderable=draw, console=terminal.console(), refresh_per_second=4):
        yield lambda trial: trials.update({trial.number: trial})
