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

from ropeway.conf.credentials import redacted
from ropeway.conf.schema import TrackingConfig
from ropeway.conf.uris import sqlite_file
from ropeway.interpreter import collect_garbage_rarely, python_command
from ropeway.pipelines.tracking.client import connect, import_mlflow, patiently, reason
from ropeway.pipelines.tracking.journal import Journal

_POLL_SECONDS = 1.0
_RETRY_SECONDS = 3.0
# A scheduler sends SIGTERM to every process of a job, and the last checkpoint comes after it.
_OUTLAST_SIGTERM = "import signal; signal.signal(signal.SIGTERM, signal.SIG_IGN)"


def pending_for(uri: str, root: Path) -> list[Journal]:
    """Returns the journals under `root` that this store does not yet hold in full."""
    return [journal for journal in Journal.pending(root) if journal.is_for(uri)]


@contextmanager
def courier(tracking: TrackingConfig, *, is_leader: bool = False) -> Iterator[list[str]]:
    """Runs the courier during the block, and for up to `tracking.wait` seconds after it.

    Yields a list, which holds the delivery problems once the block has ended.
    """
    uri, root, wait = tracking.uri, tracking.dir, tracking.wait
    problems: list[str] = []
    stands_by, closed = is_leader and bool(sqlite_file(uri)), threading.Event()
    arguments = uri, root, tracking.experiment, wait, closed.wait
    thread = threading.Thread(
        target=lambda: _deliver_until_closed(*arguments, problems.append), daemon=True
    )
    with tempfile.TemporaryFile("w+", errors="replace") as output:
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
        settings = [uri, str(root), tracking.experiment, wait, stands_by]
        print(json.dumps(settings), file=process.stdin, flush=True)
        if stands_by:
            thread.start()
        try:
            yield problems
        finally:
            try:
                if stands_by:
                    closed.set()
                    thread.join(wait)
                    if thread.is_alive():
                        raise TimeoutError
                else:
                    process.stdin.close()
                    if pending_for(uri, root) and process.wait(wait):
                        problems.append(f"delivery ended with exit code {process.returncode}")
            except (subprocess.TimeoutExpired, TimeoutError):
                problems.append(f"the store took longer than tracking.wait={wait:g} seconds")
            finally:
                process.kill()
                process.wait()
                process.stdin.close()
            output.seek(0)
            problems += output.read().splitlines()


def serve() -> None:
    """Runs the courier's loop: delivers until standard input closes, and then once more."""
    uri, root, experiment, wait, stands_by = json.loads(sys.stdin.readline())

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
        _deliver_until_closed(uri, Path(root), experiment, wait, is_closed_within, say)
    os._exit(0)  # the command is waiting, and MLflow takes a while to unload


def _deliver_until_closed(
    uri: str,
    root: Path,
    experiment: str,
    wait: float,
    is_closed_within: Callable[[float], bool],
    report: Callable[[str], object],
) -> None:
    client, has_settled, closed = None, False, is_closed_within(0)
    while True:
        refusals: list[str] = []
        obstacles: list[str] = []
        try:
            # Connect only once a journal exists, so that a refused command creates no store.
            if journals := pending_for(uri, root):
                client = client or connect(uri)
                from ropeway.pipelines.tracking import delivery

                refusals, obstacles = delivery.deliver_pending(client, journals, wait)
                if not (obstacles or has_settled):
                    delivery.settle_experiment(client, experiment)
                    has_settled = True
        except Exception as error:  # the store may come back
            obstacles = [reason(error)]
        # An obstacle may pass, so it is reported only after the last try.
        for problem in (refusals + obstacles) if closed else refusals:
            report(" ".join(redacted(problem).split()))
        if closed:
            return
        closed = is_closed_within(_RETRY_SECONDS if obstacles else _POLL_SECONDS)
