"""What the user sees. Markup is off, so that a name with brackets stays a name."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

_PIPED_WIDTH = 400  # lines in a log file are not wrapped


def console(*, stderr: bool = False) -> Console:
    """Returns a Rich console, without markup, on the current standard output or error."""
    stream = sys.stderr if stderr else sys.stdout
    width = None if stream.isatty() else _PIPED_WIDTH
    return Console(file=stream, width=width, markup=False, highlight=False, emoji=False)


def say(text: str = "") -> None:
    """Prints a line of text."""
    console().print(text, soft_wrap=True)


def heading(text: str) -> None:
    """Prints a bold heading after an empty line."""
    console().print(Text(f"\n== {text}", "bold"), soft_wrap=True)


def warn(text: str) -> None:
    """Prints a warning to standard error."""
    console(stderr=True).print(Text.assemble(("Warning: ", "bold yellow"), text), soft_wrap=True)


def alert(title: str, text: str) -> None:
    """Prints a notice that stands out: in a box on a terminal, and between stars in a log."""
    if console().is_terminal:
        console().print(Panel(text, title=title, style="bold yellow", box=box.HEAVY, expand=False))
    else:
        say(f"*** {title}: {' '.join(text.splitlines())} ***")


def show_facts(facts: Mapping[str, str]) -> None:
    """Prints a line for each label and its value."""
    for label, value in facts.items():
        line = Text.assemble((f"{label:<10} ", "bold cyan"), value)
        console().print(line, soft_wrap=True)


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """Returns a Rich table of these rows, with each value formatted by `cell`."""
    grid = Table(box=None, header_style="bold cyan", pad_edge=False)
    for column in columns:
        grid.add_column(column, overflow="fold")
    for row in rows:
        grid.add_row(*map(cell, row))
    return grid


def show_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints rows as a table."""
    console().print(table(columns, rows))


def cell(value: object) -> str:
    """Formats a value for a table: a float with digits that suit its size, and None as empty."""
    if isinstance(value, float):
        if (value.is_integer() and value > 1) or abs(value) >= 1000:
            return f"{value:,.0f}"
        if abs(value) >= 10:
            return f"{value:.1f}"
        return f"{value:.4f}" if value == 0 or abs(value) >= 1e-3 else f"{value:.2e}"
    return "" if value is None else str(value)


def command() -> str:
    """Returns the command with which the user started Ropeway, for printing ones to paste."""
    script = Path(sys.argv[0])
    if script.name == "run.py":
        return f"python {script}"
    return "python -m ropeway" if script.name == "__main__.py" else "ropeway"
