"""What is asked of a worker process. A worker serves jobs with the same `process_settings`."""

import hashlib
import os
import sys
import traceback
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ropeway.conf.build import bind, locate, stage_parameters
from ropeway.conf.job import Job
from ropeway.errors import RopewayError, RunFailed, UserError
from ropeway.pipelines import identity, keeping
from ropeway.pipelines.identity import Identity
from ropeway.pipelines.stages.stage import Pruner
from ropeway.pipelines.tracking.code import fingerprint
from ropeway.pipelines.tracking.run import RunSpec
from ropeway.pipelines.tracking.store import Store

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
    settings: dict[str, Any]  # those that the identity covers
    placement: Placement
    has_validation: bool


@dataclass(frozen=True)
class Declaration:
    """What can be told of a stage before its inputs exist."""

    outputs: dict[str, str]
    placement: Placement


def process_settings(job: Job) -> str:
    """What JAX fixes once for each process."""
    config = job.config
    return repr((job.devices, config.parallel, job.reference_to_start, config.train.deterministic))


_choices: list["Choice"] = []
_references: dict[str, "Reference | None"] = {}
_until_exit = ExitStack()
_code: dict[tuple[str, ...], str] = {}  # as it was when this process imported it


def _opened(job: Job) -> tuple["Choice", "Reference | None"]:
    from ropeway.devices.choose import opened_choice, opened_reference

    keeping.start_keeping()
    if not _choices:
        _choices.append(_until_exit.enter_context(opened_choice(job)))
    if (key := repr((job.reference, job.config.pipeline.reference))) not in _references:
        _references[key] = _until_exit.enter_context(opened_reference(job))
    return _choices[0], _references[key]


def _placement(job: Job) -> Placement:
    choice, _ = _opened(job)
    info = choice.target.info
    facts = info.name, info.replicas, info.available, info.visibility_variable
    return Placement(*facts, fell_back=bool(choice.passed_over))


def declare(jobs: Sequence[Job], threads: int | None) -> list[Declaration | UserError]:
    def declaration(job: Job) -> Declaration | UserError:
        stage = job.config.pipeline.stage
        try:
            placement = _placement(job)
            bound = bind(stage, "pipeline")
            if precheck := getattr(bound.func, "precheck", None):
                precheck(job.config.experiment, **bound.keywords)
        except UserError as error:
            return error
        return Declaration(dict(getattr(bound.func, "outputs", {})), placement)

    return [declaration(job.with_threads(threads)) for job in jobs]


def inspect(jobs: Sequence[Job], threads: int | None) -> list[Inspection]:
    """`threads` is for the jobs that set none. It is no part of their identity."""
    return [_inspect(job, threads) for job in jobs]


def _inspect(job: Job, threads: int | None) -> Inspection:
    from ropeway.pipelines.data.splits import load_dataset
    from ropeway.pipelines.stages.loading import load_setup

    config, placement = job.config, _placement(job.with_threads(threads))
    named = stage_parameters(config)
    settings = identity.stage_settings(job, named)
    store, data = Store(config.tracking), None
    sources = {key: uri.split("/")[1] for key, uri in job.inputs.items()}
    sources |= {"from_run": config.from_run} if config.from_run else {}
    # A run that is trained for longer keeps its id, and has new outputs.
    inputs: dict[str, object] = {
        key: (run, job.inputs.get(key), store.find(run).resumes) for key, run in sources.items()
    }
    if config.input and "input" not in inputs:
        inputs["input"] = _content(config.input)
    reads_dataset = getattr(locate(config.pipeline.stage, "pipeline"), "reads_dataset", True)
    if "experiment" in named and reads_dataset:
        setup = load_setup(config.experiment, store, config.from_run)
        data = setup.data
        if given := setup.pretrained:
            inputs["pretrained"] = given.sha256, given.input_shape, given.mean, given.std
    elif "dataset" in named:
        data = load_dataset(config.dataset, keep_going=True)
    if (targets := identity.targets(settings)) not in _code:
        _code[targets] = identity.digest(fingerprint(targets))
    parts = Identity(
        settings=identity.digest(settings),
        data=identity.digest(data and [data.part_hashes, data.source.unreadable]),
        inputs=identity.digest(inputs),
        code=_code[targets],
        device=f"{placement.device} ×{placement.replicas}" if "target" in named else "none",
    )
    return Inspection(parts, settings, placement, bool(data and data.val))


def _content(path: Path) -> str:
    digest = hashlib.sha256()
    for file in filter(Path.is_file, [path, *sorted(path.rglob("*"))]):
        with file.open("rb") as stream:
            digest.update(bytes(file) + hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()


def check(jobs: Sequence[Job], threads: int | None) -> list[UserError | None]:
    """For each job, the mistake that its stage finds before it would make a run."""
    from ropeway.pipelines.runner import build_stage

    def mistake(job: Job) -> UserError | None:
        try:
            build_stage(job, *_opened(job))
        except UserError as error:
            return error
        except (Exception, SystemExit):
            pass  # a fault in the code, which fails that job alone when it runs
        return None

    return [mistake(job.with_threads(threads)) for job in jobs]


def run(
    job: Job, threads: int | None, spec: RunSpec, pruner: Pruner | None, log: Path | None
) -> RopewayError | None:
    """Returns the error, if the job fails."""
    from ropeway.pipelines.runner import run_on

    if log:
        _send_output_to(log)
    try:
        spec.tags.update(_inspect(job, threads).identity.tags)
        job = job.with_threads(threads)
        run_on(job, spec, *_opened(job), pruner)
    except RopewayError as error:
        keeping.forget("programs")  # which may have lived in ranks that have died
        return error
    except (Exception, SystemExit) as error:
        keeping.forget("programs")
        traceback.print_exc()
        return RunFailed(
            f"{type(error).__name__}: {error} (traceback {f'in {log}' if log else 'above'})"
        )
    finally:
        sys.stdout.flush()
    return None


def _send_output_to(log: Path) -> None:
    """By descriptor, to catch what native code prints too."""
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("a") as file:
        for descriptor in 1, 2:
            os.dup2(file.fileno(), descriptor)
