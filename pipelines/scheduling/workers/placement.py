"""The state that a worker keeps for all its jobs: an open device and a cache."""

import atexit
import functools
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ropeway.conf.job import Job
from ropeway.pipelines.system.cache import Cache

if TYPE_CHECKING:
    from ropeway.devices.choose import Choice, Reference


@dataclass(frozen=True)
class Placement:
    """The device that a job gets on a worker, with its replicas and accelerators."""

    device: str
    replicas: int
    accelerators: int | None  # how many the worker could use, or None on a CPU
    visibility_variable: str | None  # limits a process to some of the accelerators
    fell_back: bool
    kernels: str = ""
    memory: int = 0  # the bytes of host memory that the job's data and model need, or 0 if unknown


class WorkerState:
    """The owner of a worker's open devices and of its cache."""

    def __init__(self) -> None:
        self.cache, self._devices = Cache(), ExitStack()
        self._choice: Choice | None = None
        self._references: dict[str, Reference | None] = {}

    def opened(self, job: Job) -> tuple["Choice", "Reference | None"]:
        """Returns the worker's device and the job's reference device, and opens each only once."""
        from ropeway.devices.choose import opened_choice, opened_reference

        self._choice = self._choice or self._devices.enter_context(opened_choice(job))
        if (key := repr((job.reference, job.config.pipeline.reference))) not in self._references:
            self._references[key] = self._devices.enter_context(opened_reference(job))
        return self._choice, self._references[key]

    def placement(self, job: Job) -> Placement:
        choice, _ = self.opened(job)
        info = choice.target.info
        return Placement(
            device=info.name,
            replicas=info.replicas,
            accelerators=info.available,
            visibility_variable=info.visibility_variable,
            fell_back=bool(choice.passed_over),
            kernels=info.kernels,
        )

    def close(self) -> None:
        self._devices.close()


@functools.cache
def this_worker() -> WorkerState:
    """Returns this worker process's state, which lasts until the process exits."""
    state = WorkerState()
    atexit.register(state.close)
    return state


def process_settings(job: Job) -> str:
    """Returns, as text, the settings of a job that are fixed once for each process.

    A worker serves only jobs for which these are equal. They are those that JAX fixes, and the
    user's modules, since a job depends on all that its worker has loaded.
    """
    config = job.config
    for_jax = job.devices, config.parallel, job.reference_to_start, config.train.deterministic
    return repr((for_jax, job.users_modules))
