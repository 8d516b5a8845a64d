"""What a leader asks a worker about a job before it runs. None of it makes a run.

`threads` is for a job that sets none, and is no part of its identity.
"""

import functools
import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ropeway.conf.build import bind, locate, stage_parameters
from ropeway.conf.job import Job
from ropeway.errors import UserError
from ropeway.pipelines import identity
from ropeway.pipelines.identity import Identity
from ropeway.pipelines.tracking.code import fingerprint
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.workers import placing
from ropeway.pipelines.workers.placing import Placement


@dataclass(frozen=True)
class Declaration:
    """What can be told of a stage before its inputs exist."""

    outputs: dict[str, str]
    placement: Placement


@dataclass(frozen=True)
class Inspection:
    identity: Identity
    settings: dict[str, Any]  # those that the identity covers
    placement: Placement
    has_validation: bool


def declare(job: Job, threads: int | None) -> Declaration | UserError:
    try:
        placement = placing.placement(job.with_threads(threads))
        bound = bind(job.config.pipeline.stage, "pipeline")
        if precheck := getattr(bound.func, "precheck", None):
            precheck(job.config.experiment, **bound.keywords)
    except UserError as error:
        return error
    return Declaration(dict(getattr(bound.func, "outputs", {})), placement)


def inspect(job: Job, threads: int | None) -> Inspection:
    from ropeway.pipelines.data.splits import load_dataset
    from ropeway.pipelines.stages.loading import load_setup

    config, placement = job.config, placing.placement(job.with_threads(threads))
    named, store = stage_parameters(config), Store(config.tracking)
    settings = identity.stage_settings(job, named)
    inputs, data = _inputs(job, store), None
    reads_dataset = getattr(locate(config.pipeline.stage, "pipeline"), "reads_dataset", True)
    if "experiment" in named and reads_dataset:
        setup = load_setup(config.experiment, store, config.from_run)
        data = setup.data
        if given := setup.pretrained:
            inputs["pretrained"] = given.sha256, given.input_shape, given.mean, given.std
    elif "dataset" in named:
        data = load_dataset(config.dataset, keep_going=True)
    parts = Identity(
        settings=identity.digest(settings),
        data=identity.digest(data and [data.part_hashes, data.source.unreadable]),
        inputs=identity.digest(inputs),
        code=_code(identity.targets(settings)),
        device=f"{placement.device} ×{placement.replicas}" if "target" in named else "none",
    )
    return Inspection(parts, settings, placement, bool(data and data.val))


def check(job: Job, threads: int | None) -> UserError | None:
    """The mistake that the job's stage finds before it would make a run."""
    from ropeway.pipelines.runner import build_stage

    job = job.with_threads(threads)
    try:
        build_stage(job, *placing.opened(job))
    except UserError as error:
        return error
    except (Exception, SystemExit):
        pass  # a fault in the code, which fails that job alone when it runs
    return None


def _inputs(job: Job, store: Store) -> dict[str, object]:
    config = job.config
    sources = {key: uri.split("/")[1] for key, uri in job.inputs.items()}
    if config.from_run:
        sources["from_run"] = config.from_run
    # A run that is trained for longer keeps its id, and has new outputs.
    inputs: dict[str, object] = {
        key: (run, job.inputs.get(key), store.find(run).resumes) for key, run in sources.items()
    }
    if config.input and "input" not in inputs:
        inputs["input"] = _content(config.input)
    return inputs


def _content(path: Path) -> str:
    digest = hashlib.sha256()
    for file in filter(Path.is_file, [path, *sorted(path.rglob("*"))]):
        with file.open("rb") as stream:
            digest.update(bytes(file) + hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()


@functools.cache
def _code(targets: tuple[str, ...]) -> str:
    """As it was when this process imported it."""
    return identity.digest(fingerprint(targets))
