"""The device that a worker opens for its first job, and keeps for all that follow."""

import atexit
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ropeway.conf.job import Job
from ropeway.pipelines import keeping

if TYPE_CHECKING:
    from ropeway.devices.choose import Choice, Reference

_choices: list["Choice"] = []
_references: dict[str, "Reference | None"] = {}
_until_exit = ExitStack()
atexit.register(_until_exit.close)


@dataclass(frozen=True)
class Placement:
    """What a job finds on a worker."""

    device: str
    replicas: int
    accelerators: int | None
    visibility_variable: str | None  # limits a process to some of the accelerators
    fell_back: bool


def process_settings(job: Job) -> str:
    """What JAX fixes once for each process. A worker serves only jobs that agree in it."""
    config = job.config
    return repr((job.devices, config.parallel, job.reference_to_start, config.train.deterministic))


def opened(job: Job) -> tuple["Choice", "Reference | None"]:
    from ropeway.devices.choose import opened_choice, opened_reference

    keeping.start_keeping()
    if not _choices:
        _choices.append(_until_exit.enter_context(opened_choice(job)))
    if (key := repr((job.reference, job.config.pipeline.reference))) not in _references:
        _references[key] = _until_exit.enter_context(opened_reference(job))
    return _choices[0], _references[key]


def placement(job: Job) -> Placement:
    choice, _ = opened(job)
    info = choice.target.info
    return Placement(
        device=info.name,
        replicas=info.replicas,
        accelerators=info.available,
        visibility_variable=info.visibility_variable,
        fell_back=bool(choice.passed_over),
    )
