"""A worker process that does not outlive the one that started it."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from typing import Any, TypeVar

from ropeway.pipelines.interrupts import handle_signals

Result = TypeVar("Result")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Worker:
    """Takes one call at a time."""

    def __init__(self) -> None:
        # Spawned, because a fork of a process with threads can deadlock.
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start)
        self._pid = self._pool.submit(os.getpid)
        self._last: Future[Any] = self._pid

    @property
    def has_crashed(self) -> bool:
        return self._last.done() and isinstance(self._last.exception(), BrokenExecutor)

    def submit(self, function: Callable[..., Result], *arguments: Any) -> Future[Result]:
        self._last = self._pool.submit(function, *arguments)
        return self._last

    def close(self) -> None:
        """Interrupts a call that is still running, and waits for it to wind up."""
        if not self._last.done() and not self._pid.exception():
            os.kill(self._pid.result(), signal.SIGTERM)
        self._pool.shutdown(cancel_futures=True)


def _start() -> None:
    os.setpgid(0, 0)  # Ctrl-C goes to the parent, which passes it on
    handle_signals()
    threading.Thread(target=_die_with_parent, daemon=True).start()


def _die_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
