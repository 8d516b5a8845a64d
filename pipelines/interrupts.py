"""Ctrl-C and SIGTERM as exceptions, so that a run can record how it ended."""

import signal
from types import FrameType

from ropeway.errors import Interrupted


def handle_signals() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _interrupt)


def _interrupt(number: int, _frame: FrameType | None) -> None:
    raise Interrupted(number)
