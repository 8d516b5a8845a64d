"""One job of a sweep, as a launcher sends it and a worker runs it."""

import os
import sys
import traceback
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from ropeway.conf.schema import Job
from ropeway.errors import RopewayError
from ropeway.pipelines.tracking.journal import Journal
from ropeway.pipelines.tracking.run import RunSpec


@dataclass(frozen=True)
class Trial:
    job: Job
    journal: Journal
    name: str
    parent: str  # the id of the sweep's journal
    log: Path  # takes what the trial would print

    @property
    def process_settings(self) -> str:
        """What JAX fixes once for each process. A worker serves trials that agree in it."""
        return repr(
            (self.job.devices, self.job.config.parallel, self.job.config.pipeline.reference)
        )


@dataclass(frozen=True)
class Outcome:
    metrics: dict[str, float] = field(default_factory=dict)
    device: str = ""
    fell_back: bool = False
    error: str | None = None


class Launcher(Protocol):
    def submit(self, trial: Trial) -> Future[Outcome]:
        """Have a worker call `run_trial`. The future raises if the worker's process dies."""

    def close(self) -> None:
        """End the workers, and with them any trial that is still running."""


def run_trial(trial: Trial) -> Outcome:
    from ropeway.pipelines.runner import run_job

    with _output_to(trial.log):
        try:
            result = run_job(trial.job, RunSpec(trial.journal, trial.name, trial.parent))
        except RopewayError as error:
            return Outcome(error=str(error))
        except Exception as error:
            traceback.print_exc()
            return Outcome(error=f"{type(error).__name__}: {error} (traceback in {trial.log})")
    return Outcome(result.metrics, result.device, result.fell_back)


@contextmanager
def _output_to(log: Path) -> Iterator[None]:
    """Redirects the descriptors, to catch what native code prints too."""
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("a") as file:
        for stream in sys.stdout, sys.stderr:
            os.dup2(file.fileno(), stream.fileno())
    try:
        yield
    finally:
        sys.stdout.flush()
