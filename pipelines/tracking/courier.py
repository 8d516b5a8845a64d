"""The second process, which delivers pending journals while the first one works.

It hides MLflow's slow start, retries through a server's outage, and outlives a killed command
for long enough to record that.
"""

import json
import select
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ropeway.conf.uris import without_credentials
from ropeway.pipelines.tracking.client import connect, import_mlflow
from ropeway.pipelines.tracking.journal import Journal

_POLL_SECONDS = 0.3
_RETRY_SECONDS = 3.0


def pending_for(uri: str, root: Path) -> list[Journal]:
    store = without_credentials(uri)
    return [j for j in Journal.pending(root) if (j.first_record() or {}).get("store") == store]


@contextmanager
def courier(uri: str, root: Path, wait: float) -> Iterator[list[str]]:
    """Deliver during the block, and for at most `wait` seconds after it.

    Yields a list, which afterwards holds what went wrong.
    """
    problems: list[str] = []
    with tempfile.TemporaryFile("w+") as output:
        # In a session of its own, Ctrl-C does not reach it. The pipe keeps the URI out of `ps`.
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", _START, json.dumps(sys.path)],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=subprocess.DEVNULL,
            text=True,
            start_new_session=True,
        )
        assert process.stdin
        print(json.dumps([uri, str(root)]), file=process.stdin, flush=True)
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


_START = f"import json, sys; sys.path = json.loads(sys.argv[1]); import {__name__} as c; c.serve()"


def serve() -> None:
    """Deliver until standard input closes, then once more."""
    uri, root = json.loads(sys.stdin.readline())
    import_mlflow()
    while True:
        closed = select.select([sys.stdin], [], [], 0)[0]
        failures = _deliver_pending(uri, Path(root))
        if closed:
            break
        if select.select([sys.stdin], [], [], _RETRY_SECONDS if failures else _POLL_SECONDS)[0]:
            time.sleep(0.01)  # a killed command's pipe closes just before its locks are freed
    for failure in failures:
        _report(failure)


def _deliver_pending(uri: str, root: Path) -> set[str]:
    from ropeway.pipelines.tracking.delivery import deliver

    failures = set()
    for journal in pending_for(uri, root):
        try:
            with journal.delivery_lock():
                for refusal in deliver(connect(uri), journal):
                    _report(refusal)
        except Exception as error:  # whatever the store does, the records wait for the next try
            failures.add(reason(error))
    return failures


def reason(error: BaseException) -> str:
    """The innermost cause, which says what the layers of clients above it bury."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    return without_credentials(str(error) or type(error).__name__).splitlines()[0][:300]


def _report(problem: str) -> None:
    print(" ".join(without_credentials(problem).split()), flush=True)
