"""Starting the courier process, and the loop that it runs.

The courier hides MLflow's slow start and retries through a server's outage. If the command is
killed, the courier lives on for long enough to record that.

The leader of a sweep or a pipeline loads MLflow anyway. With a SQLite store it runs the same loop
in a thread, and the courier only stands by. A server is left to the courier, as MLflow's time
limits hold for a whole process, and the courier's are longer.
"""

import functools
import json
import os
import select
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from ropeway.conf.credentials import redacted
from ropeway.conf.schema import TrackingConfig
from ropeway.conf.uris import sqlite_file
from ropeway.interpreter import collect_garbage_rarely, python_command
from ropeway.pipelines.tracking.client import connect, import_mlflow, patiently, reason
from ropeway.pipelines.tracking.journal import Journal
from ropeway.pipelines.tracking.sqlite import Locked, wait_for_lock

_POLL_SECONDS = 1.0
_RETRY_SECONDS = 3.0
# A scheduler sends SIGTERM to every process of a job, and the last checkpoint comes after it.
_OUTLAST_SIGTERM = "import signal; signal.signal(signal.SIGTERM, signal.SIG_IGN)"


@contextmanager
def courier(tracking: TrackingConfig, *, is_leader: bool = False) -> Iterator[list[str]]:
    """Runs the courier during the block, and for up to `tracking.wait` seconds after it.

    Yields a list, which holds the delivery problems once the block has ended.
    """
    in_this_process = is_leader and bool(sqlite_file(tracking.uri))
    closed, problems, reported = threading.Event(), list[str](), list[str]()

    def deliver() -> None:
        if in_this_process:
            _deliver_until_closed(tracking, closed.wait, reported.append)
        else:
            closed.wait()
            reported.extend(_last_delivery(process, tracking))

    with _started(tracking, stands_by=in_this_process) as (process, output):
        (thread := threading.Thread(target=deliver, daemon=True)).start()
        try:
            yield problems
        finally:
            closed.set()
            lateness = _wait_for(thread, tracking)
            output.seek(0)
            problems += [*lateness, *reported, *output.read().splitlines()]


@contextmanager
def _started(
    tracking: TrackingConfig, *, stands_by: bool
) -> Iterator[tuple[subprocess.Popen[str], IO[str]]]:
    """Yields the courier's process, which lasts for the block, and the file of its reports."""
    settings = tracking.uri, str(tracking.dir), tracking.experiment, tracking.wait
    with tempfile.TemporaryFile("a+", errors="replace") as output:
        # A new session keeps Ctrl-C from the courier. The pipe keeps the URI out of `ps`.
        process = subprocess.Popen(
            python_command(f"{__name__}:serve", first=_OUTLAST_SIGTERM),
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=subprocess.DEVNULL,
            text=True,
            start_new_session=True,
        )
        assert process.stdin
        print(json.dumps([*settings, stands_by]), file=process.stdin, flush=True)
        try:
            yield process, output
        finally:
            process.kill()
            process.wait()
            process.stdin.close()


def _last_delivery(process: subprocess.Popen[str], tracking: TrackingConfig) -> list[str]:
    """Tells the courier that the command has ended, and waits for it if any journal is pending."""
    assert process.stdin
    process.stdin.close()
    if Journal.pending_for(tracking) and process.wait():
        return [f"delivery ended with exit code {process.returncode}"]
    return []


def _wait_for(delivery: threading.Thread, tracking: TrackingConfig) -> list[str]:
    """Waits for the last delivery, and returns the reason if it gives up."""
    if isinstance(sys.exception(), KeyboardInterrupt):  # whoever stops a command awaits no lock
        try:
            wait_for_lock(tracking.uri, to_write=True)
        except Locked as error:
            return [str(error)]
    delivery.join(tracking.wait)
    if delivery.is_alive():
        return [f"the store took longer than tracking.wait={tracking.wait:g} seconds"]
    return []


def serve() -> None:
    """Runs the courier's loop: delivers until standard input closes, and then once more."""
    uri, root, experiment, wait, stands_by = json.loads(sys.stdin.readline())
    tracking = TrackingConfig.model_construct(
        uri=uri, dir=Path(root), experiment=experiment, wait=wait
    )

    def is_closed_within(seconds: float | None) -> bool:
        if is_closed := bool(select.select([sys.stdin], [], [], seconds)[0]):
            time.sleep(0.01)  # a killed command's pipe closes just before its locks are freed
        return is_closed

    collect_garbage_rarely()
    if stands_by:
        is_closed_within(None)
    import_mlflow()
    with patiently():  # training never waits for the courier
        say = functools.partial(print, flush=True)
        _deliver_until_closed(tracking, is_closed_within, say)
    os._exit(0)  # the command is waiting, and MLflow takes a while to unload


def _deliver_until_closed(
    tracking: TrackingConfig,
    is_closed_within: Callable[[float], bool],
    report: Callable[[str], object],
) -> None:
    client, has_settled, closed = None, False, is_closed_within(0)
    while True:
        refusals: list[str] = []
        obstacles: list[str] = []
        try:
            # Connect only once a journal exists, so that a refused command creates no store.
            if journals := Journal.pending_for(tracking):
                client = client or connect(tracking.uri)
                from ropeway.pipelines.tracking import delivery

                refusals, obstacles = delivery.deliver_pending(client, journals, tracking.wait)
                if not (obstacles or has_settled):
                    delivery.settle_experiment(client, tracking.experiment)
                    has_settled = True
        except Exception as error:  # the store may come back
            obstacles = [reason(error)]
        # An obstacle may pass, so it is reported only after the last try.
        for problem in (refusals + obstacles) if closed else refusals:
            report(" ".join(redacted(problem).split()))
        if closed:
            return
        closed = is_closed_within(_RETRY_SECONDS if obstacles else _POLL_SECONDS)
