"""A sweep while it runs: one live table on a terminal, and a line for each change in a log."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Group
from rich.live import Live

from ropeway.pipelines import terminal
from ropeway.pipelines.sweeps.trial import State, Trial

_ENDED_ROWS = 10


def _score(trial: Trial, monitor: str) -> float | None:
    best = trial.last(f"best/val/{monitor}")
    return trial.last(f"val/{monitor}") if best is None else best


@contextmanager
def show_board(total: int, monitor: str) -> Iterator[Callable[[Trial], None]]:
    """Yields what to call when a trial starts or ends."""
    console = terminal.console()
    if not console.is_terminal:

        def line(trial: Trial) -> None:
            score = _score(trial, monitor) if trial.state is not State.RUNNING else None
            words = [f"[{trial.number + 1}/{total}] {trial.label}: {trial.state}"]
            words += [f"({trial.reason})"] * (trial.state is State.RUNNING or trial.journal is None)
            terminal.say(
                " ".join(words + [f"val/{monitor} {terminal.cell(score)}"] * (score is not None))
            )

        yield line
        return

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

    with Live(get_renderable=draw, console=console, refresh_per_second=4):
        yield lambda trial: trials.update({trial.number: trial})
