"""Letting every process of a multi-host job add artifacts to the leader's run."""

import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ropeway.conf.schema import TrackingConfig
from ropeway.conf.uris import sqlite_file
from ropeway.errors import UserError
from ropeway.pipelines.reports import terminal
from ropeway.pipelines.tracking.courier import courier
from ropeway.pipelines.tracking.journal import Journal
from ropeway.pipelines.tracking.run import Run, RunSpec, start_run
from ropeway.pipelines.tracking.stored import ATTEMPT_TAG

Agree = Callable[..., list[int]]  # returns each value's maximum over the job's processes
_SECONDS_FOR_THE_RUN = 20  # how long to wait for the leader's courier to create the run


@contextmanager
def shared_run(
    run: Run, tracking: TrackingConfig, agree: Agree, *, leads: bool
) -> Iterator[tuple[Run, str]]:
    """Yields the run that this process logs artifacts to, and the id of this attempt.

    The leader gets `run` itself. Every other process gets a run whose artifacts are delivered to
    the leader's. All processes get the same attempt id, which is new each time the run starts or
    resumes.
    """
    attempt = f"{agree(secrets.randbits(31) if leads else 0)[0]:08x}"
    _require_one_store(tracking, attempt, agree, leads)
    if leads:
        run.tags({f"{ATTEMPT_TAG}{attempt}": run.journal.id})
        yield run, attempt
        return
    spec = RunSpec(journal := Journal.new(tracking.dir), run.name, attached_to=attempt)
    try:
        with courier(tracking):
            try:
                with start_run(tracking, spec) as attached:
                    yield attached, attempt
            finally:
                _wait_for_the_run(journal, min(tracking.wait, _SECONDS_FOR_THE_RUN))
    finally:
        if journal.pending_mark.exists():
            terminal.warn(
                f"This host's checkpoint shards wait in {journal.folder}. Deliver them with `sync`."
            )


def _wait_for_the_run(journal: Journal, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while journal.first_record() and not journal.receipt() and time.monotonic() < deadline:
        time.sleep(0.1)


def _require_one_store(tracking: TrackingConfig, attempt: str, agree: Agree, leads: bool) -> None:
    """Refuses a SQLite file that only some hosts reach, as no checkpoint would be complete."""
    mark = (file := sqlite_file(tracking.uri)) and Path(f"{file}.{attempt}")
    if mark and leads:
        with suppress(OSError):
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()
    agree(0)  # a barrier, so that the leader's mark exists before the others look for it
    (is_missing_on_a_host,) = agree(int(bool(mark and not mark.exists())))
    if mark and leads:
        mark.unlink(missing_ok=True)
    if is_missing_on_a_host:
        raise UserError(
            "With parallel=fsdp each host stores its own shards, and tracking.uri is a file that "
            "not all of them reach. Use tracking=server, or a folder that all hosts share."
        )
