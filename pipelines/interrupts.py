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
    signal_number: int = 0  # that came in the meantime


_deferrals: list[Deferral] = []


def handle_signals() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _interrupt)


@contextmanager
def signal_handlers_kept() -> Iterator[None]:
    """Around a library that sets its own."""
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def deferred() -> Iterator[Deferral]:
    """A signal in this block is only noted, for the block to act on. It is raised at the end."""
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
