"""Running a job in a worker process."""

import os
import sys
import traceback
from pathlib import Path

from ropeway.conf.job import Job
from ropeway.errors import RopewayError, RunFailed
from ropeway.pipelines.goal import Goal
from ropeway.pipelines.stages.stage import Pruner
from ropeway.pipelines.tracking.run import RunSpec
from ropeway.pipelines.workers import preflight
from ropeway.pipelines.workers.placement import this_worker


def run(
    job: Job, threads: int | None, spec: RunSpec, pruner: Pruner | None, log: Path | None
) -> RopewayError | None:
    """Runs a job in this worker, and returns the error if it fails.

    With a `log`, all that the process prints goes to that file.
    """
    from ropeway.pipelines.runner import run_on

    if log:
        _send_output_to(log)
    worker = this_worker()
    try:
        # Asked again, as this worker may have another device or code than the one that planned.
        spec.tags.update(preflight.inspect(job, threads).identity.tags)
        if pruner:
            pruner = _turned(pruner, preflight.goal(job, threads))
        job = job.with_threads(threads)
        run_on(job, spec, *worker.opened(job), pruner, cache=worker.cache)
    except RopewayError as error:
        worker.cache.forget("programs")  # which may have lived in ranks that have died
        return error
    except (Exception, SystemExit) as error:
        worker.cache.forget("programs")
        traceback.print_exc()
        where = f"in {log}" if log else "above"
        return RunFailed(f"{type(error).__name__}: {error} (traceback {where})")
    finally:
        sys.stdout.flush()
    return None


def _turned(pruner: Pruner, goal: Goal) -> Pruner:
    """A search takes higher scores for better ones, and only the task knows which way they go."""
    return lambda scores: pruner([goal.sign * score for score in scores])


def _send_output_to(log: Path) -> None:
    """By descriptor, to catch what native code prints too."""
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("a") as file:
        for descriptor in 1, 2:
            os.dup2(file.fileno(), descriptor)
