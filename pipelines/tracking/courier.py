"""Starting the courier process, and the loop that it runs.

The courier hides MLflow's slow start and retries through a server's outage. If the command is
killed, the courier lives on for long enough to record that.
"""

import json
import os
import select
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ropeway.conf.credentials import redacted
from ropeway.conf.schema import TrackingConfig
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
def courier(tracking: TrackingConfig) -> Iterator[list[str]]:
    """Runs the courier during the block, and for up to `tracking.wait` seconds after it.

    Yields a list, which holds the delivery problems once the block has ended.
    """
    uri, root, wait = tracking.uri, tracking.dir, tracking.wait
    problems: list[str] = []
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
        print(
            json.dumps([uri, str(root), tracking.experiment, wait]), file=process.stdin, flush=True
        )
        try:
            yield problems
        finally:
            try:
                process.stdin.close()
                if pending_for(uri, root) and process.wait(wait):
                    problems.append(f"delivery ended with exit code {process.returncode}")
            except subprocess.TimeoutExpired:
                problems.append(f"the store took longer than tracking.wait={wait:g} seconds")
            finally:
                process.kill()
                process.wait()
            output.seek(0)
            problems += output.read().splitlines()


def serve() -> None:
    """Runs the courier's loop: delivers until standard input closes, and then once more."""
    uri, root, experiment, wait = json.loads(sys.stdin.readline())
    collect_garbage_rarely()
    with patiently():  # training never waits for the courier
        _deliver_until_closed(uri, Path(root), experiment, wait)


def _deliver_until_closed(uri: str, root: Path, experiment: str, wait: float) -> None:
    import_mlflow()
    from ropeway.pipelines.tracking import delivery

    client, has_settled = None, False
    while True:
        closed = select.select([sys.stdin], [], [], 0)[0]
        refusals: list[str] = []
        obstacles: list[str] = []
        # Connect only once a journal exists, so that a refused command creates no store.
        if journals := pending_for(uri, root):
            try:
                if client is None:
                    client = connect(uri)
                refusals, obstacles = delivery.deliver_pending(client, journals, wait)
                if not (obstacles or has_settled):
                    delivery.settle_experiment(client, experiment)
                    has_settled = True
            except Exception as error:  # the store may come back
                obstacles = [reason(error)]
        # An obstacle may pass, so it is reported only after the last try.
        for problem in (refusals + obstacles) if closed else refusals:
            print(" ".join(redacted(problem).split()), flush=True)
        if closed:
            os._exit(0)  # the command is waiting, and MLflow takes a while to unload
        if select.select([sys.stdin], [], [], _RETRY_SECONDS if obstacles else _POLL_SECONDS)[0]:
            time.sleep(0.01)  # a killed command's pipe closes just before its locks are freed
