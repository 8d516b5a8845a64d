"""Asking the workers about jobs, before any of them runs."""

from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor, Future
from itertools import islice
from typing import Any

from ropeway.conf.schema import Job
from ropeway.errors import RunFailed, UserError
from ropeway.pipelines.sweeps import work
from ropeway.pipelines.sweeps.launcher import Allotment, Launcher
from ropeway.pipelines.sweeps.search import Point


def mistake_in(point: Point, message: str) -> UserError:
    return UserError(f"In the trial with {' '.join(point)}: {message}" if point else message)


def for_each_job(
    launcher: Launcher,
    allotment: Allotment,
    function: Callable[[Sequence[Job], int | None], list[Any]],
    jobs: Sequence[Job],
    meanwhile: Callable[[], object] = lambda: None,
) -> list[Any]:
    """`function`'s answer for each job, from as few workers as their devices allow."""
    groups: dict[str, list[int]] = {}
    for index, job in enumerate(jobs):
        groups.setdefault(work.process_settings(job.with_threads(allotment.threads)), []).append(
            index
        )
    answers: dict[int, Any] = {}
    waiting = iter(groups.items())
    while batch := list(islice(waiting, allotment.workers)):
        calls: list[Future[list[Any]]] = [
            launcher.submit(settings, function, [jobs[i] for i in indices], allotment.threads)
            for settings, indices in batch
        ]
        meanwhile()
        for (_, indices), call in zip(batch, calls, strict=True):
            try:
                answers.update(zip(indices, call.result(), strict=True))
            except (BrokenExecutor, SystemExit) as error:
                raise RunFailed(
                    "A worker died while it loaded the data or checked the trials."
                ) from error
    return [answers[index] for index in range(len(jobs))]
