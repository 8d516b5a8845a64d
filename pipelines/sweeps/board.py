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


def _score(trial: Trial, monitor: str) -> float | None:
    best = trial.last(f"best/val/{monitor}")
    return trial.last(f"val/{monitor}") if best is None else best


def show_board(total: int, monitor: str) -> AbstractContextManager[Callable[[Trial], None]]:
    """Gives what to call when a trial starts or ends."""
    if terminal.console().is_terminal:
        return _live_table(total, monitor)
    return nullcontext(functools.partial(_print_line, total, monitor))


def _print_line(total: int, monitor: str, trial: Trial) -> None:
    line = f"[{trial.number + 1}/{total}] {trial.label}: {trial.state}"
    if trial.state is State.RUNNING or trial.journal is None:
        line += f" ({trial.reason})"
    if trial.state is not State.RUNNING and (score := _score(trial, monitor)) is not None:
        line += f" val/{monitor} {terminal.cell(score)}"
    terminal.say(line)


@contextmanager
def _live_table(total: int, monitor: str) -> Iterator[Callable[[Trial], None]]:
    trials: dict[int, Trial] = {}

    def draw() -> Group:
        seen = list(trials.copy().values())
        running = [trial for trial in seen if trial.state is State.RUNNING]
        ended = [trial for trial in seen if trial.state is not State.RUNNING][-_ENDED_ROWS:]
        rows = [
            (t.number + 1, t.label, t.state, t.progress, _score(t, monitor), t.reason)
            for t in ended + running
        ]
        counts = Counter(str(trial.state) for trial in seen) + Counter(waiting=total - len(seen))
        summary = ", ".join(f"{count:,} {state}" for state, count in counts.items())
        return Group(
            terminal.table(("#", "Trial", "State", "Done", f"val/{monitor}", "Why"), rows), summary
        )

    with Live(get_renderable=draw, console=terminal.console(), refresh_per_second=4):
        yield lambda trial: trials.update({trial.number: trial})
