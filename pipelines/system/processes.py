"""A worker process that does not outlive the one that started it."""

import multiprocessing
import multiprocessing.util
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

import psutil

from ropeway.allocator import use_one_heap
from ropeway.interpreter import collect_garbage_rarely
from ropeway.pipelines.system.interrupts import handle_signals

Result = TypeVar("Result")
# The fork server loads only libraries, so that each new worker reads the current text of Ropeway's
# code and the user's. None of these libraries starts JAX's back end or a thread.
_PRELOADED = "hydra.utils pydantic.main rich.progress jax flax.nnx optax PIL.ImageDraw"
_LONGEST_TMPDIR = 70  # bytes, so that the path of the fork server's socket stays within 107


def usable_cores() -> int:
    """Returns the number of CPU cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_thread(function: Callable[[], Result]) -> Future[Result]:
    """Calls a function in a new thread, and returns the future of its result."""
    pool = ThreadPoolExecutor(1)
    future = pool.submit(function)
    pool.shutdown(wait=False)
    return future


class Worker:
    """A child process that takes one call at a time, and ends when its parent does."""

    def __init__(self, environment: dict[str, str] | None = None, *, warm: bool = False) -> None:
        """Starts the process. A `warm` worker is forked from a server with the libraries loaded.

        That fork server ends when this process does.
        """
        # Never forked from this process, because a fork of one with threads can deadlock.
        context = multiprocessing.get_context("forkserver" if warm and _can_fork() else "spawn")
        multiprocessing.set_forkserver_preload(_PRELOADED.split())
        self._pool = ProcessPoolExecutor(1, context, _start, (os.environ | (environment or {}),))
        self._pid = self._pool.submit(os.getpid)
        self._last: Future[Any] = self._pid

    @property
    def is_busy(self) -> bool:
        return not self._last.done()

    @property
    def is_sound(self) -> bool:
        """Whether the worker has neither died nor been told to stop."""
        if self.is_busy:
            return True
        stopped = isinstance(self._last.exception(), BrokenExecutor | KeyboardInterrupt)
        return not stopped and psutil.pid_exists(self._pid.result())

    def submit(self, function: Callable[..., Result], *arguments: object) -> Future[Result]:
        """Starts a call in the worker, and returns the future of its result."""
        self._last = self._pool.submit(_interruptible, function, *arguments)
        return self._last

    def interrupt(self) -> None:
        """Sends SIGTERM to the worker, if a call is running."""
        if self.is_busy and not self._pid.exception():
            with suppress(ProcessLookupError):
                os.kill(self._pid.result(), signal.SIGTERM)

    def close(self) -> None:
        """Interrupts any call that is still running, and waits for the process to end."""
        self.interrupt()
        self._pool.shutdown()


def _can_fork() -> bool:
    """Returns whether a fork server works here. The libraries of macOS do not survive a fork."""
    return sys.platform == "linux" and len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TMPDIR


def _start(environment: dict[str, str]) -> None:
    os.environ.update(environment)
    collect_garbage_rarely()
    use_one_heap()
    if numpy_random := sys.modules.get("numpy.random"):  # or every fork would draw the same numbers
        numpy_random.seed()
    os.setpgid(0, 0)  # Ctrl-C goes to the parent, which passes it on
    threading.Thread(target=_die_with_parent, daemon=True).start()
    multiprocessing.util.Finalize(None, _end_children, exitpriority=0)


def _end_children() -> None:
    """Ends the idle pools of the user's code. Python would wait five minutes for joblib's."""
    for child in multiprocessing.active_children():
        child.terminate()


def _interruptible(function: Callable[..., Result], *arguments: object) -> Result:
    """Calls a function, during which a signal raises `Interrupted`.

    Between calls there is nothing to save, so SIGTERM ends the process without a traceback.
    """
    handle_signals()
    try:
        return function(*arguments)
    finally:
        if signal.getsignal(signal.SIGTERM) != signal.SIG_IGN:  # it stays ignored after a signal
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _die_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
