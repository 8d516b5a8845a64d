"""A launcher's workers, as a sweep or a pipeline uses them: by job, from any thread."""

import signal
import threading
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import BrokenExecutor, Future
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from ropeway.conf.build import build
from ropeway.conf.job import Job
from ropeway.conf.schema import Config
from ropeway.devices.hosts.finding import find_place
from ropeway.errors import Interrupted, RopewayError, RunFailed, UserError
from ropeway.pipelines.processes import in_thread
from ropeway.pipelines.stages.stage import Pruner
from ropeway.pipelines.tracking.journal import Journal
from ropeway.pipelines.tracking.liveness import DIED
from ropeway.pipelines.tracking.run import RunSpec
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.workers import placement, work
from ropeway.pipelines.workers.launcher import Allotment, Launcher

Answer = TypeVar("Answer")


class WorkerPool:
    """A launcher's workers, which answer questions about jobs and run them, with retries."""

    def __init__(self, config: Config) -> None:
        if (hosts := find_place(config.parallel).count) > 1:
            raise UserError(
                f"A sweep or a pipeline of stages has one leader, and this job has {hosts} hosts. "
                "Start it once, or set parallel.hosts=1."
            )
        self._launcher: Launcher = build(config.launcher, "launcher", tracking=config.tracking)
        self._workers = config.sweep.workers
        self._lock, self._is_closed = threading.Lock(), False
        self._has_started = False
        self.allotment = Allotment(1, None)

    def allot(
        self, at_once: int, placements: Collection[placement.Placement], threads: int | None
    ) -> None:
        self.allotment = self._launcher.allot(self._workers, at_once, placements, threads)

    def ask(
        self,
        function: Callable[[Job, int | None], Answer],
        jobs: Sequence[Job],
        meanwhile: Callable[[], object] = lambda: None,
    ) -> list[Answer]:
        """`function`'s answer for each job, from as few workers as their devices allow."""
        groups: dict[str, list[int]] = {}
        for index, job in enumerate(jobs):
            groups.setdefault(self._settings(job), []).append(index)
        answers: dict[int, Answer] = {}
        waiting = iter(groups.items())
        free = 1 if self._has_started else self.allotment.workers
        threads = self.allotment.threads
        while batch := list(islice(waiting, free)):
            calls = [
                self._submit(settings, _for_each, function, [jobs[i] for i in indices], threads)
                for settings, indices in batch
            ]
            meanwhile()
            for (_, indices), call in zip(batch, calls, strict=True):
                try:
                    answers.update(zip(indices, call.result(), strict=True))
                except (BrokenExecutor, SystemExit) as error:
                    raise RunFailed(
                        f"A worker died while it loaded the data or checked the jobs. {error}"
                    ) from error
        return [answers[index] for index in range(len(jobs))]

    def start(
        self,
        job: Job,
        spec: RunSpec,
        pruner: Pruner | None,
        log: Path | None,
        on_retry: Callable[[RunSpec], None] = lambda _: None,
    ) -> Future[RopewayError | None]:
        """Without a `log`, the job prints to this terminal."""

        def attempts(spec: RunSpec, retries: int) -> RopewayError | None:
            while True:
                arguments = job, self.allotment.threads, spec, pruner, log
                try:
                    return self._submit(self._settings(job), work.run, *arguments).result()
                except (BrokenExecutor, Interrupted) as error:
                    if self._is_closed or not retries:
                        raise
                    has_saved = isinstance(error, Interrupted) and error.detail
                    if not has_saved:  # as it does at a time limit, which is progress
                        retries -= 1
                spec = _continuation(job, spec)
                if spec.resumes and spec.resumes.status == "FINISHED":
                    return None  # only the answer was lost
                on_retry(spec)

        self._has_started = True
        return in_thread(lambda: attempts(spec, job.config.launcher.retries))

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        self._launcher.close()

    def _settings(self, job: Job) -> str:
        return placement.process_settings(job.with_threads(self.allotment.threads))

    def _submit(self, settings: str, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        with self._lock:
            if self._is_closed:  # a pipeline's thread was between two stages
                raise Interrupted(signal.SIGTERM)
            return self._launcher.submit(settings, function, *arguments)


def _for_each(
    function: Callable[[Job, int | None], Answer], jobs: Sequence[Job], threads: int | None
) -> list[Answer]:
    return [function(job, threads) for job in jobs]


def _continuation(job: Job, spec: RunSpec) -> RunSpec:
    """Of a run whose worker is known to be gone, so that no heartbeat need be waited out."""
    journal, tracking = spec.journal, job.config.tracking
    if not journal.first_record():
        return spec
    with journal.writer_lock().acquire():  # a process ends a moment after its parent
        if not journal.has_ended():
            journal.append("tags", values={"error": DIED})
            journal.append("end", status="KILLED")
    earlier = Store(tracking).find(spec.run_id)
    return replace(spec, journal=Journal.new(tracking.dir), resumes=earlier)
