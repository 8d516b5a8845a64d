"""What a sweep asks of a worker process. A worker serves jobs with the same `process_settings`."""

import os
import sys
import traceback
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ropeway.conf.schema import Job
from ropeway.errors import RopewayError, UserError
from ropeway.pipelines import identity, keeping
from ropeway.pipelines.identity import Identity
from ropeway.pipelines.stages.stage import Pruner
from ropeway.pipelines.tracking.provenance import code_of
from ropeway.pipelines.tracking.run import RunSpec

if TYPE_CHECKING:
    from ropeway.devices.choose import Choice, Reference


@dataclass(frozen=True)
class Placement:
    """What a job finds on a worker."""

    device: str
    replicas: int
    accelerators: int | None
    visibility_variable: str | None  # limits a process to some of the accelerators
    fell_back: bool


@dataclass(frozen=True)
class Inspection:
    identity: Identity
    placement: Placement
    has_validation: bool


def process_settings(job: Job) -> str:
    """What JAX fixes once for each process."""
    config = job.config
    return repr(
        (job.devices, config.parallel, config.pipeline.reference, config.train.deterministic)
    )


_devices: list[tuple["Choice", "Reference | None"]] = []
_until_exit = ExitStack()
_code: dict[str, str] = {}  # as it was when this process imported it


def _opened(job: Job) -> tuple["Choice", "Reference | None"]:
    from ropeway.devices.choose import opened

    keeping.start_keeping()
    if not _devices:
        _devices.append(_until_exit.enter_context(opened(job)))
    return _devices[0]


def inspect(jobs: Sequence[Job], threads: int | None) -> list[Inspection]:
    """`threads` is for the jobs that set none. It is no part of their identity."""
    return [_inspect(job, threads) for job in jobs]


def _inspect(job: Job, threads: int | None) -> Inspection:
    from ropeway.pipelines.data.splits import load_dataset

    choice, _ = _opened(job.with_threads(threads))
    info, data = choice.target.info, load_dataset(job.config.dataset)
    settings = identity.settings(job.config)
    targets = repr([value for key, value in settings.items() if key.endswith("_target_")])
    if targets not in _code:
        _code[targets] = identity.digest(code_of(job.config))
    device = f"{info.name} ×{info.replicas}"
    return Inspection(
        Identity(
            identity.digest(settings), identity.digest(data.part_hashes), _code[targets], device
        ),
        Placement(
            info.name,
            info.replicas,
            info.available,
            info.visibility_variable,
            bool(choice.passed_over),
        ),
        bool(data.val),
    )


def check(jobs: Sequence[Job], threads: int | None) -> list[str]:
    """For each job, the mistake that its stage finds before it would make a run, or nothing."""
    from ropeway.pipelines.runner import build_stage

    def mistake(job: Job) -> str:
        try:
            build_stage(job, *_opened(job))
        except UserError as error:
            return str(error)
        except (
            Exception,
            SystemExit,
        ):  # a fault in the code, which fails that trial alone when it runs
            return ""
        return ""

    return [mistake(job.with_threads(threads)) for job in jobs]


def run(job: Job, threads: int | None, spec: RunSpec, pruner: Pruner | None, log: Path) -> str:
    """Returns the error, if the trial fails."""
    from ropeway.pipelines.runner import run_on

    _send_output_to(log)
    try:
        spec.tags.update(_inspect(job, threads).identity.tags)
        job = job.with_threads(threads)
        run_on(job, spec, *_opened(job), pruner)
    except RopewayError as error:
        keeping.forget("programs")  # which may have lived in ranks that have died
        return str(error)
    except (Exception, SystemExit) as error:
        keeping.forget("programs")
        traceback.print_exc()
        return f"{type(error).__name__}: {error} (traceback in {log})"
    finally:
        sys.stdout.flush()
    return ""


def _send_output_to(log: Path) -> None:
    """By descriptor, to catch what native code prints too."""
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("a") as file:
        for stream in sys.stdout, sys.stderr:
            os.dup2(file.fileno(), stream.fileno())
