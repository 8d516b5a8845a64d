"""Printing to the terminal. Rich's markup is off, so that brackets in a name print as they are."""

import functools
import logging
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from rich import box
from rich.console import Console
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from ropeway.conf.credentials import redacted

_PIPED_WIDTH = 400  # lines in a log file are not wrapped
# Control characters other than line break and tab, and the marks that reverse text direction.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_listeners: list[Callable[[str], object]] = []  # those who are told of each warning


def printable(text: str) -> str:
    """Returns text without secrets, and with control characters as escapes, which do nothing."""
    return _escaped(redacted(text))


def _escaped(text: str) -> str:
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def _one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def console(*, stderr: bool = False) -> Console:
    """Returns a Rich console, without markup, on the current standard output or error."""
    stream = sys.stderr if stderr else sys.stdout
    stream = getattr(stream, "rich_proxied_file", stream)  # bypass a live display's proxy
    return _console_on(stream, stream.isatty())


@functools.lru_cache(maxsize=4)
def _console_on(stream: TextIO, is_terminal: bool) -> Console:
    """Returns one console for each stream, so that output goes above any live display."""
    width = None if is_terminal else _PIPED_WIDTH
    return Console(file=stream, width=width, markup=False, highlight=False, emoji=False)


def say(text: str = "") -> None:
    """Prints a line of text."""
    console().print(printable(text), soft_wrap=True)


def write(text: str) -> None:
    """Prints text at once, without ending the line."""
    stream = console().file
    stream.write(_escaped(text))
    stream.flush()


class _Notices(logging.Handler):
    """A handler that prints the log messages of packages that may not import this module."""

    def emit(self, record: logging.LogRecord) -> None:
        (warn if record.levelno >= logging.WARNING else say)(record.getMessage())


_logger = logging.getLogger("ropeway")
_logger.addHandler(_Notices())
_logger.setLevel(logging.INFO)
_logger.propagate = False


def heading(text: str) -> None:
    """Prints a bold heading after an empty line."""
    console().print(Text(f"\n== {_one_line(text)}", "bold"), soft_wrap=True)


@contextmanager
def warnings_also_to(listener: Callable[[str], object]) -> Iterator[None]:
    """Tells `listener` of each warning and alert in the block, and of Python's that are shown."""
    show = warnings.showwarning

    def show_and_tell(message: Warning | str, *where: Any, **named: Any) -> None:
        listener(printable(str(message)))
        show(message, *where, **named)

    _listeners.append(listener)
    warnings.showwarning = show_and_tell
    try:
        yield
    finally:
        warnings.showwarning = show
        _listeners.remove(listener)


def pass_on(warning: str) -> None:
    """Tells the listeners of a warning, without printing it."""
    for listener in _listeners:
        listener(printable(warning))


def warn(text: str) -> None:
    """Prints a warning to standard error."""
    pass_on(text)
    line = Text.assemble(("Warning: ", "bold yellow"), printable(text))
    # On a terminal, use standard output's console, so that the line goes above any live display.
    is_terminal = sys.stdout.isatty() and sys.stderr.isatty()
    console(stderr=not is_terminal).print(line, soft_wrap=True)


def alert(title: str, text: str) -> None:
    """Prints a notice that stands out: in a box on a terminal, and between stars in a log."""
    pass_on(f"{title}: {' '.join(text.splitlines())}")
    if console().is_terminal:
        text = printable(text)
        console().print(Panel(text, title=title, style="bold yellow", box=box.HEAVY, expand=False))
    else:
        say(f"*** {title}: {' '.join(text.splitlines())} ***")


def show_facts(facts: Mapping[str, str]) -> None:
    """Prints a line for each label and its value."""
    for label, value in facts.items():
        line = Text.assemble((f"{_one_line(label):<10} ", "bold cyan"), _one_line(value))
        console().print(line, soft_wrap=True)


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """Returns a Rich table of these rows, with each value formatted by `cell`."""
    grid = Table(box=None, header_style="bold cyan", pad_edge=False)
    for column in columns:
        grid.add_column(_one_line(column), overflow="fold")
    for row in rows:
        grid.add_row(*(_one_line(cell(value)) for value in row))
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
    """Returns the command that the user started Ropeway with, to print commands to paste."""
    script = Path(sys.argv[0])
    if script.name == "run.py":
        return f"python {script}"
    return "python -m ropeway" if script.name == "__main__.py" else "ropeway"
