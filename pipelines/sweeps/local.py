"""Worker processes on this machine."""

import multiprocessing
import os
import signal
import threading
from concurrent.futures import Future, ProcessPoolExecutor

from ropeway.pipelines.interrupts import handle_signals
from ropeway.pipelines.sweeps.trial import Outcome, Trial, run_trial


class LocalLauncher:
    """One worker, which keeps its imports from trial to trial while their devices agree."""

    def __init__(self) -> None:
        self._worker: _Worker | None = None

    def submit(self, trial: Trial) -> Future[Outcome]:
        if self._worker is None or not self._worker.suits(trial):
            self.close()
            self._worker = _Worker(trial.process_settings)
        return self._worker.submit(trial)

    def close(self) -> None:
        if self._worker is not None:
            self._worker.close()


class _Worker:
    def __init__(self, settings: str) -> None:
        self._settings = settings
        # Spawned, because a fork of a process with threads can deadlock.
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start_worker)
        self._pid = self._pool.submit(os.getpid)
        self._last: Future[Outcome] | None = None

    def suits(self, trial: Trial) -> bool:
        crashed = self._last is not None and self._last.exception() is not None
        return self._settings == trial.process_settings and not crashed

    def submit(self, trial: Trial) -> Future[Outcome]:
        self._last = self._pool.submit(run_trial, trial)
        return self._last

    def close(self) -> None:
        if self._last is not None and not self._last.done():
            os.kill(self._pid.result(), signal.SIGTERM)
        self._pool.shutdown(cancel_futures=True)


def _start_worker() -> None:
    os.setpgid(0, 0)  # Ctrl-C goes to the sweep, which passes it on
    handle_signals()
    threading.Thread(target=_die_with_parent, daemon=True).start()


def _die_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
