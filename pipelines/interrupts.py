"""Ctrl-C and SIGTERM as exceptions, so that a run can save its work and record how it ended."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

from ropeway.errors import Interrupted

_SHOW_CURSOR = "\x1b[?25h"  # which a progress bar hides


@dataclass
class Deferral:
    """The record of a signal that came during a `deferred` block."""

    signal_number: int = 0  # that came in the meantime


_deferrals: list[Deferral] = []


def handle_signals() -> None:
    """Makes Ctrl-C and SIGTERM raise `Interrupted`. A second Ctrl-C ends the process at once."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _interrupt)


@contextmanager
def signal_handlers_kept() -> Iterator[None]:
    """Restores the handlers of SIGINT and SIGTERM after a block in which a library sets its own."""
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def deferred() -> Iterator[Deferral]:
    """Holds back a signal until the block ends, and then raises `Interrupted`.

    The block can see the signal in the `Deferral`, and act on it first.
    """
    _deferrals.append(deferral := Deferral())
    try:
        yield deferral
    finally:
        _deferrals.pop()
    if deferral.signal_number:
        raise Interrupted(deferral.signal_number)


def _interrupt(number: int, _frame: FrameType | None) -> None:
    # The system handles a second Ctrl-C: a Python handler would have to wait for the device.
    # SIGTERM often comes twice, from a scheduler and from a script that passes it on.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if not _deferrals:
        raise Interrupted(number)
    _deferrals[-1].signal_number = number
    if os.isatty(2):
        os.write(2, f"{_SHOW_CURSOR}\nSaving a checkpoint. Ctrl-C again stops at once.\n".encode())
