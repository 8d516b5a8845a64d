"""Writing tables and figures, in which users' text is never read as a formula or as markup."""

import csv
import io
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from ropeway.pipelines.reports import terminal
from ropeway.pipelines.reports.terminal import cell

if TYPE_CHECKING:
    from matplotlib.axis import Axis
    from matplotlib.figure import Figure

Rows = Iterable[Sequence[object]]
_SHOWN_ROWS = 20
# A sign before nothing but words and numbers can call no function and open no link.
_FORMULA = re.compile(r"\s*(?:[=@]|[-+](?![\w .,:/%+-]*\Z|[\d ()-]*\Z))")


class Destination(Protocol):
    """A place that keeps reports, such as a tracked run."""

    def artifact(self, name: str) -> AbstractContextManager[Path]: ...

    def text(self, name: str, content: str) -> None: ...


def as_csv(columns: Sequence[str], rows: Rows) -> str:
    """Returns a table as CSV, with text escaped that a spreadsheet would run as a formula."""

    def escaped(value: object) -> object:
        return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value

    def line(row: Sequence[object]) -> str:
        # The writer quotes a cell with a carriage return only if its lines end with one.
        csv.writer(text := io.StringIO(), lineterminator="\r\n").writerow(map(escaped, row))
        return text.getvalue().removesuffix("\r\n")

    return "".join(f"{line(row)}\n" for row in (columns, *rows))


def report_table(
    run: Destination, name: str, columns: Sequence[str], rows: Sequence[Sequence[object]]
) -> None:
    """Logs a table among a run's reports, and shows its first rows."""
    run.text(f"reports/{name}.csv", as_csv(columns, rows))
    if rows:
        terminal.say()
        terminal.show_table(columns, rows[:_SHOWN_ROWS])
    if len(rows) > _SHOWN_ROWS:
        terminal.say(f"The other {len(rows) - _SHOWN_ROWS:,} are in reports/{name}.csv.")


def as_markdown(columns: Sequence[str], rows: Rows) -> str:
    """Returns a table as Markdown, with the markup in its cells escaped."""
    escapes = str.maketrans({"\n": " "} | {mark: f"\\{mark}" for mark in "\\|<>[]*`"})
    lines = [columns, ["---"] * len(columns), *rows]
    return "".join(
        f"| {' | '.join(cell(x).translate(escapes) for x in line)} |\n" for line in lines
    )


@contextmanager
def figure(file: Path, width: float, height: float) -> Iterator["Figure"]:
    """Yields a Matplotlib figure of a size in inches, and saves it when the block ends."""
    import matplotlib
    from matplotlib.figure import Figure

    style = {
        "text.parse_math": False,
        "font.size": 9,
        "axes.spines.top": False,
        "axes.spines.right": False,
    }
    with matplotlib.rc_context(style), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        drawing = Figure(figsize=(width, height), dpi=110, layout="constrained")
        yield drawing
        drawing.savefig(file)


def plain_log_ticks(axis: "Axis") -> None:
    """Labels a logarithmic axis with plain numbers.

    Matplotlib's own labels are formulas, which `figure` does not parse.
    """
    from matplotlib.ticker import LogFormatter

    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(LogFormatter())
