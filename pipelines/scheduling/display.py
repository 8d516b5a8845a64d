"""What the user sees of a graph: its progress while it runs, and a table of its nodes' states."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from rich.console import Group
from rich.live import Live

from ropeway.pipelines.reports import terminal
from ropeway.pipelines.scheduling.graph import Node, State, Trial
from ropeway.pipelines.scheduling.workers.placement import Placement

_ENDED_ROWS = 10
_WARNING = "Warning: "


class Display:
    """The progress of a graph: a live table on a terminal, and a line for each change in a log.

    Without a sweep, it also prints the stages' output. The output of stages that run in parallel is
    printed one stage after the other.
    """

    def __init__(self, trials: int, is_sweep: bool, is_live: bool) -> None:
        self._trials, self._is_sweep, self._is_live = trials, is_sweep, is_live
        self._nodes: dict[Node, None] = {}  # in the order of their last change
        # The nodes whose logs are still to print, each with its offset, or None before its heading.
        self._unprinted: dict[Node, int | None] = {}

    def show(self, node: Node) -> None:
        """Takes note of a node that has started, has ended, or waits for another command."""
        self._nodes.pop(node, None)
        self._nodes[node] = None
        if not self._is_sweep and node.state is State.RUNNING:
            self._unprinted[node] = None
        elif not self._is_live and (self._is_sweep or node.state is State.WAITING):
            terminal.say(self._line(node))
        self.refresh()

    def refresh(self) -> None:
        """Prints the new output of the stages, up to the first stage that is still running."""
        for node, offset in list(self._unprinted.items()):
            if offset is None:
                terminal.heading(f"Stage {node.name}: {node.why}")
            self._unprinted[node] = _print_log(node, offset or 0)
            if not node.has_ended:
                return
            del self._unprinted[node]

    def table(self) -> Group:
        """Returns the live table: the unfinished nodes, and in a sweep the last that ended."""
        nodes = list(self._nodes.copy())
        ended = [node for node in nodes if node.has_ended][-_ENDED_ROWS:] if self._is_sweep else []
        rows = [
            (self._label(x), _state_text(x), _progress(x), _score(x), x.why)
            for x in ended + [node for node in nodes if not node.has_ended]
        ]
        counts = Counter(map(_state_text, nodes))
        summary = ", ".join(f"{count:,} {word}" for word, count in counts.items())
        if unstarted := self._trials - len({node.trial for node in nodes}):
            summary += f"; trials still to start: {unstarted:,}"
        table = terminal.table(("Job", "State", "Done", "Score", "Why"), rows)
        return Group(table, summary) if rows else Group()

    def _label(self, node: Node) -> str:
        if not self._is_sweep:
            return node.name
        stage = f", {node.name}" if node.trial.is_staged else ""
        return f"[{node.trial.number + 1}/{self._trials}] {node.trial.label}{stage}"

    def _line(self, node: Node) -> str:
        line = f"{self._label(node)}: {_state_text(node)}"
        if node.decision and not (node.has_ended and node.journal):
            line += f" ({node.decision.reason})"
            line += f": {node.decision.detail}" if node.decision.detail else ""
        return f"{line} {_score(node)}".rstrip() if node.has_ended else line


@contextmanager
def show_progress(trials: int, is_sweep: bool) -> Iterator[Display]:
    """Yields the display of a graph with this many trials."""
    console = terminal.console()
    display = Display(trials, is_sweep, console.is_terminal)
    with ExitStack() as stack:
        if console.is_terminal:
            live = Live(get_renderable=display.table, console=console, transient=not is_sweep)
            stack.enter_context(live)
        stack.callback(display.refresh)
        yield display


def show_states(trials: Sequence[Trial], is_sweep: bool) -> None:
    """Prints each node's state with its reason: what happened, or in a dry run what would."""
    rows: list[Sequence[object]] = [
        (trial.label, x.name, x.state, x.run, x.run and x.tags.get("device.actual"), x.why)
        for trial in trials
        for x in trial.nodes.values()
    ]
    shown = slice(0 if is_sweep else 1, None)
    terminal.say()
    columns = ("Trial", "Stage", "State", "Run", "Device", "Why")
    terminal.show_table(columns[shown], [row[shown] for row in rows])


def alert_to_fallback(placements: Collection[Placement]) -> None:
    """Prints an alert if any trial runs on a fallback device."""
    if used := sorted({placement.device for placement in placements if placement.fell_back}):
        terminal.alert(
            "FALLBACK", f"Trials run on {' and '.join(used)}, NOT on the device that they ask for."
        )


def _print_log(node: Node, offset: int) -> int:
    """Prints the whole lines of a node's log from an offset on, and returns where it stopped."""
    if not (node.log and node.log.exists()):
        return offset
    with node.log.open("rb") as log:
        log.seek(offset)
        text = log.read()
    text = text if node.has_ended else text[: text.rfind(b"\n") + 1]
    for line in text.decode(errors="replace").splitlines():
        if line.startswith(_WARNING):
            terminal.warn(line.removeprefix(_WARNING))
        else:
            terminal.say(line)
    return offset + len(text)


def _state_text(node: Node) -> str:
    if not node.has_result:
        return node.state
    return "pruned" if node.was_pruned else "finished"


def _progress(node: Node) -> str:
    steps, total = list(node.history.get("train/loss", ())), node.tags.get("train.total_steps")
    return f"{max(steps) / int(total):.0%}" if steps and total and not node.has_ended else ""


def _score(node: Node) -> str:
    """Returns the node's best validation score so far, with the metric's name."""
    metric = f"val/{node.goal.monitor}"
    best = node.last(f"best/{metric}")
    score = node.last(metric) if best is None else best
    return "" if score is None else f"{metric} {terminal.cell(score)}"
