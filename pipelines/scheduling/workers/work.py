"""The calls that a worker takes: to answer a question about some jobs, or to run one."""

import io
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor, Future
from pathlib import Path
from typing import TypeVar

from ropeway.conf.credentials import redacted_error
from ropeway.conf.job import Job
from ropeway.errors import RopewayError, RunFailed, UserError
from ropeway.pipelines.reports import terminal
from ropeway.pipelines.scheduling.workers import preflight
from ropeway.pipelines.scheduling.workers.placement import this_worker
from ropeway.pipelines.stages.stage import Pruner
from ropeway.pipelines.system.breakpoints import before_breakpoints, refuse_in_a_worker
from ropeway.pipelines.tracking.goal import Goal
from ropeway.pipelines.tracking.provenance import watch
from ropeway.pipelines.tracking.provenance.code import edited_own_modules
from ropeway.pipelines.tracking.run import RunSpec
from ropeway.tracebacks import in_users_code

Answer = TypeVar("Answer")
Question = Callable[[Job, int | None], Answer]  # a function of `preflight`


class Outdated(BrokenExecutor):
    """The error of a worker that has read a file which was edited since. It is replaced."""


def call_if_current(
    function: Callable[..., Answer], *arguments: object
) -> tuple[Answer, list[str]]:
    """Calls a function in this worker, or raises `Outdated` if what the worker holds is stale.

    It returns the answer with the call's warnings, or adds those to the call's error.
    """
    if edited := watch.start().outdated() + edited_own_modules():
        raise Outdated(", ".join(edited))
    warnings: list[str] = []
    try:
        with terminal.warnings_also_to(warnings.append):
            return _explained(function, *arguments), warnings
    except BaseException as error:
        vars(error)["warnings"] = warnings
        raise


def received(call: Future[tuple[Answer, list[str]]]) -> Answer:
    """Waits in the leader for `call_if_current`, passes its warnings on, and returns its answer."""
    error = call.exception()
    for text in getattr(error, "warnings", []) if error else call.result()[1]:
        terminal.pass_on(text)
    return call.result()[0]


def _explained(function: Callable[..., Answer], *arguments: object) -> Answer:
    try:
        with before_breakpoints(refuse_in_a_worker):
            return function(*arguments)
    except Exception as error:
        if isinstance(error, RopewayError) or not (shown := in_users_code(error)):
            raise
        raise RunFailed(shown) from None  # as text, because a traceback cannot be pickled


def answer_each(
    question: Question[Answer], jobs: Sequence[Job], threads: int | None
) -> list[Answer | UserError]:
    """Returns each job's answer, or the `UserError` that the question raises for it."""
    answers: list[Answer | UserError] = []
    for job in jobs:
        try:
            with watch.working_on(job):
                answers.append(question(job, threads))
        except UserError as error:
            answers.append(error)
    return answers


def run(job: Job, threads: int | None, spec: RunSpec, pruner: Pruner | None, log: Path) -> None:
    """Runs a job in this worker. All that the process prints goes to `log`."""
    from ropeway.pipelines.scheduling.runner import run_on

    _send_output_to(log)
    worker = this_worker()
    try:
        with watch.working_on(job):
            # It is inspected again, as this worker's device or data may differ from the plan's.
            spec.tags.update(preflight.inspect(job, threads).identity.tags)
            if pruner:
                pruner = _with_signed_scores(pruner, preflight.goal(job, threads))
            job = job.with_threads(threads)
            run_on(job, spec, *worker.opened(job), pruner, cache=worker.cache)
    except (Exception, SystemExit) as error:
        worker.cache.forget("programs")  # they may have lived in rank processes that have died
        if isinstance(error, RopewayError):
            raise
        print(redacted_error(traceback.format_exc()), end="", file=sys.stderr)
        shown = in_users_code(error) or f"{type(error).__name__}: {error}"
        raise RunFailed(f"{redacted_error(shown)} (traceback in {log})") from None
    finally:
        sys.stdout.flush()


def _with_signed_scores(pruner: Pruner, goal: Goal) -> Pruner:
    """Returns a pruner that first signs the scores, so that higher is better for any goal."""
    return lambda scores, examples=None: pruner([goal.sign * x for x in scores], examples)


def _send_output_to(log: Path) -> None:
    """Redirects the descriptors of stdout and stderr, to catch native code's output too."""
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("a") as file:
        for descriptor in 1, 2:
            os.dup2(file.fileno(), descriptor)
    if isinstance(sys.stdout, io.TextIOWrapper):  # the leader may be showing the log as it grows
        sys.stdout.reconfigure(line_buffering=True, errors="replace")
