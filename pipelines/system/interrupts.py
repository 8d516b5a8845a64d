"""Signals as exceptions, so that a run can save its work and record how it ended."""

import os
import select
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

from ropeway.errors import Interrupted

_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
_SHOW_CURSOR = "\x1b[?25h"  # a progress bar hides the cursor


@dataclass
class Deferral:
    """The record of a signal that came during a `deferred` block."""

    signal_number: int = 0  # 0 until a signal comes


_deferrals: list[Deferral] = []


def handle_signals() -> None:
    """Makes Ctrl-C, SIGTERM and SIGHUP raise `Interrupted`. A second Ctrl-C kills the process."""
    for number in _SIGNALS:
        is_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
        if not is_nohup:
            signal.signal(number, _interrupt)


@contextmanager
def signal_handlers_kept() -> Iterator[None]:
    """Restores the signals' handlers after a block in which a library sets its own."""
    before = {number: signal.getsignal(number) for number in _SIGNALS}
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
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    if number == signal.SIGHUP:
        _leave_closed_output()
    if not _deferrals:
        raise Interrupted(number)
    _deferrals[-1].signal_number = number
    if os.isatty(2):
        os.write(2, f"{_SHOW_CURSOR}\nSaving a checkpoint. Ctrl-C again stops at once.\n".encode())


def _leave_closed_output() -> None:
    """Redirects a closed standard output or error to /dev/null, so that printing cannot fail.

    After a hangup, a failed print would otherwise stop the checkpoint from being saved.
    """
    streams = select.poll()
    for descriptor in 1, 2:
        streams.register(descriptor, select.POLLHUP | select.POLLERR)
    for descriptor, _ in streams.poll(0):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
