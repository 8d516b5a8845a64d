"""The pool of workers, which is the leader's interface to a launcher."""

import signal
import threading
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import BrokenExecutor, Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

from ropeway.conf.build import build
from ropeway.conf.job import Job
from ropeway.conf.schema import Config
from ropeway.devices.hosts.finding import find_place
from ropeway.errors import CutOff, Interrupted, RopewayError, RunFailed, UserError
from ropeway.pipelines.scheduling.workers import placement, work
from ropeway.pipelines.scheduling.workers.launcher import Allotment, Launcher
from ropeway.pipelines.scheduling.workers.work import Answer, Question
from ropeway.pipelines.stages.stage import Pruner
from ropeway.pipelines.system.processes import in_thread
from ropeway.pipelines.tracking.journal import Journal
from ropeway.pipelines.tracking.liveness import DIED
from ropeway.pipelines.tracking.run import RunSpec
from ropeway.pipelines.tracking.store import Store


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
        self.allotment, self.trials_at_once = Allotment(1, None), 1

    def allot(
        self,
        trials: int,
        width: int,
        placements: Collection[placement.Placement],
        threads: int | None,
    ) -> None:
        """Sets the number of workers for so many trials, each with up to `width` parallel stages.

        The cores are divided among the trials only, as a pipeline mostly runs one stage at a time.
        """
        for_trials = self._launcher.allot(self._workers, trials, placements, threads)
        self.allotment, self.trials_at_once = for_trials, for_trials.workers
        if width > 1:
            jobs = width * self.trials_at_once
            workers = self._launcher.allot(self._workers, jobs, placements, threads).workers
            self.allotment = replace(for_trials, workers=workers)

    def ask(
        self,
        question: Question[Answer],
        jobs: Sequence[Job],
        meanwhile: Callable[[], object] = lambda: None,
    ) -> list[Answer | UserError]:
        """Asks the workers a question about each job, and returns each answer or `UserError`.

        Jobs with the same process settings go to one worker. The leader calls `meanwhile` while it
        waits.
        """
        groups: dict[str, list[int]] = {}
        for index, job in enumerate(jobs):
            groups.setdefault(self._settings(job), []).append(index)
        answers: dict[int, Answer | UserError] = {}
        waiting = iter(groups.values())
        # Once the scheduler is running, only one worker is known to be free.
        free = 1 if self._has_started else self.allotment.workers
        while batch := list(islice(waiting, free)):
            shares = [[jobs[index] for index in indices] for indices in batch]
            calls = [in_thread(partial(self._answers, question, share)) for share in shares]
            meanwhile()
            for indices, call in zip(batch, calls, strict=True):
                answers.update(zip(indices, call.result(), strict=True))
        return [answers[index] for index in range(len(jobs))]

    def ask_one(self, question: Question[Answer], job: Job) -> Future[Answer]:
        """Asks about one job without waiting. If that fails, the future raises `RopewayError`."""

        def answer() -> Answer:
            try:
                (found,) = self._answers(question, [job])
            except RopewayError:
                raise
            except Exception as error:
                raise RunFailed(f"{type(error).__name__}: {error}") from error
            if isinstance(found, UserError):
                raise found
            return found

        self._has_started = True
        return in_thread(answer)

    def start(
        self,
        job: Job,
        spec: RunSpec,
        pruner: Pruner | None,
        log: Path,
        on_retry: Callable[[RunSpec], None],
    ) -> Future[None]:
        """Starts a job in a worker, and retries it if the worker dies or is interrupted.

        The future raises a `RopewayError` or `Interrupted` unless the job finishes. `on_retry` is
        given the spec of each new attempt.
        """

        def run_with_retries(spec: RunSpec, retries: int) -> None:
            while True:
                try:
                    return self._call(job, work.run, job, self.allotment.threads, spec, pruner, log)
                except BrokenExecutor as error:
                    if self._is_closed or not retries:
                        raise CutOff(f"{DIED} See {log}") from error
                    retries -= 1
                except Interrupted as error:
                    if self._is_closed or not retries:
                        raise
                    # A job that saved a checkpoint, as at a time limit, has made progress.
                    has_saved = bool(error.detail)
                    if not has_saved:
                        retries -= 1
                spec = _spec_for_retry(job, spec)
                if spec.resumes and spec.resumes.status == "FINISHED":
                    return None  # the job finished, and only the worker's reply was lost
                on_retry(spec)

        self._has_started = True
        return in_thread(lambda: run_with_retries(spec, job.config.launcher.retries))

    def close(self) -> None:
        """Ends the workers. A second call does nothing."""
        with self._lock:
            was_closed, self._is_closed = self._is_closed, True
        if not was_closed:
            self._launcher.close()

    def _settings(self, job: Job) -> str:
        return placement.process_settings(job.with_threads(self.allotment.threads))

    def _answers(self, question: Question[Answer], jobs: Sequence[Job]) -> list[Answer | UserError]:
        """Waits for one worker to answer a question about each job."""
        try:
            return self._call(jobs[0], work.answer_each, question, jobs, self.allotment.threads)
        except (BrokenExecutor, SystemExit) as error:
            raise CutOff(
                f"A worker died while it loaded the data or checked the jobs. {error}"
            ) from error

    def _call(self, job: Job, function: Callable[..., Answer], *arguments: object) -> Answer:
        """Calls a function in a worker that suits the job, and whose code is up to date."""
        while True:
            with self._lock:
                if self._is_closed:
                    raise Interrupted(signal.SIGTERM)
                call = self._launcher.submit(
                    self._settings(job), work.call_if_current, function, *arguments
                )
            with suppress(work.Outdated):  # the launcher replaces that worker
                return work.received(call)


def _spec_for_retry(job: Job, spec: RunSpec) -> RunSpec:
    """Ends the run of a worker that is gone, and returns the spec that resumes the run.

    Ending the run here saves the wait for its heartbeat to expire.
    """
    journal, tracking = spec.journal, job.config.tracking
    if not journal.first_record():
        return spec
    with journal.writer_lock().acquire():  # a dying worker may hold this a moment longer
        if not journal.has_ended():
            journal.append("tags", values={"error": DIED})
            journal.append("end", status="KILLED")
    earlier = Store(tracking).find(spec.run_id)
    return replace(spec, journal=Journal.new(tracking.dir), resumes=earlier)
