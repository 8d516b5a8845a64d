"""The questions that the leader asks a worker about a job. None of them starts a run.

Each takes `threads`, the number of CPU threads for a job that sets none. That number does not
affect the job's identity.
"""

import hashlib
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ropeway.arguments import taken
from ropeway.conf.build import bind, locate, stage_parameters
from ropeway.conf.job import Job
from ropeway.errors import UserError
from ropeway.pipelines.scheduling.workers.placement import Placement, this_worker
from ropeway.pipelines.system.hashes import digest
from ropeway.pipelines.tracking import identity
from ropeway.pipelines.tracking.goal import Goal
from ropeway.pipelines.tracking.identity import Identity
from ropeway.pipelines.tracking.provenance import code
from ropeway.pipelines.tracking.provenance.concealing import private_digest
from ropeway.pipelines.tracking.store import Store

if TYPE_CHECKING:
    from ropeway.pipelines.assembly.experiment import Assembly

# The host holds the best weights and a checkpoint too, so it needs a multiple of the footprint.
_COPIES = 3


@dataclass(frozen=True)
class Declaration:
    """A stage's outputs and placement, which are known before its inputs exist."""

    outputs: dict[str, str]
    publishes: bool
    placement: Placement


@dataclass(frozen=True)
class Inspection:
    """A job's identity and placement, which are known once its inputs exist."""

    identity: Identity
    settings: dict[str, Any]  # the settings that the identity covers
    modules: dict[str, str]  # those that the worker has loaded so far; running may load more
    placement: Placement
    has_validation: bool


def declare(job: Job, threads: int | None) -> Declaration:
    """Returns a stage's outputs and placement, or raises the error that its `precheck` finds."""
    placement = this_worker().placement(job.with_threads(threads))
    bound = bind(job.config.pipeline.stage, "pipeline")
    if precheck := getattr(bound.func, "precheck", None):
        offered = {"store": Store(job.config.tracking), "cache": this_worker().cache}
        precheck(job.config.experiment, **bound.keywords | taken(precheck, offered))
    outputs, publishes = getattr(bound.func, "outputs", {}), getattr(bound.func, "publishes", False)
    return Declaration(dict(outputs), publishes, placement)


def inspect(job: Job, threads: int | None) -> Inspection:
    """Returns a job's identity and placement, for which it reads the job's data."""
    from ropeway.pipelines.assembly.factories import task_class
    from ropeway.pipelines.data.loading import load_dataset
    from ropeway.pipelines.stages.loading import pretrained_schema

    config, placement = job.config, this_worker().placement(job.with_threads(threads))
    named, store = stage_parameters(config), Store(config.tracking)
    settings = identity.stage_settings(job, named)
    inputs, data = _inputs(job, store), None
    if assembly := _assembly(job):
        data = assembly.data
        inputs |= {f"teachers.{name}": x.sha256 for name, x in assembly.taught_by.items()}
        if given := assembly.pretrained:
            inputs["pretrained"] = given.sha256, given.config
    elif "dataset" in named:
        kind: Any = task_class(config.task).label_kind if "task" in named else "auto"
        cache = this_worker().cache
        data = load_dataset(
            config.dataset,
            keep_going=True,
            label_kind=kind,
            cache=cache,
            trained_with=pretrained_schema(config, store, cache),
        )
    found = Identity(
        settings=private_digest(settings, config.tracking),
        data=digest(data and [data.part_hashes, data.source.description]),
        inputs=digest(inputs),
        code=digest(code.own_code()),
        device=f"{placement.device} ×{placement.replicas}" if "target" in named else "none",
        kernels=placement.kernels if "target" in named else "",
    )
    modules = code.loaded_by(identity.targets(settings))
    return Inspection(found, settings, modules, placement, bool(data and data.val))


def goal(job: Job, threads: int | None) -> Goal:
    """Returns the `Goal` that a job will be judged by."""
    this_worker().opened(job.with_threads(threads))  # before anything else starts JAX
    assembly = _assembly(job)
    return assembly.goal if assembly else Goal.of({}, identity.settings(job.config))


def check(job: Job, threads: int | None) -> Placement:
    """Builds the job's stage without running it, and returns its placement with its memory."""
    from ropeway.pipelines.assembly.programs import Programs
    from ropeway.pipelines.scheduling.runner import build_stage

    job, worker, memory = job.with_threads(threads), this_worker(), 0
    try:
        choice, reference = worker.opened(job)
        build_stage(job, choice, reference, cache=worker.cache)
        assembly = _assembly(job)
    except UserError:
        raise
    except (Exception, SystemExit):
        assembly = None  # a fault in the code, which fails that job alone when it runs
    if assembly:
        with suppress(Exception):  # a stage that does not train may lack valid settings for it
            memory = assembly.data.source.nbytes
            memory += _COPIES * Programs(assembly, choice.target).footprint().host_total
    return replace(worker.placement(job), memory=memory)


def _assembly(job: Job) -> "Assembly | None":
    """Returns the job's `Assembly`, or None unless its stage takes the experiment and its data."""
    from ropeway.pipelines.stages.loading import assemble

    config = job.config
    reads_dataset = getattr(locate(config.pipeline.stage, "pipeline"), "reads_dataset", True)
    if "experiment" not in stage_parameters(config) or not reads_dataset:
        return None
    return assemble(config.experiment, Store(config.tracking), this_worker().cache, config.from_run)


def _inputs(job: Job, store: Store) -> dict[str, object]:
    """Returns what identifies a job's inputs: the runs that it reads, and its input files."""
    config = job.config
    sources = {key: uri.split("/")[1] for key, uri in job.inputs.items()}
    if config.from_run:
        sources["from_run"] = config.from_run
    # A run that is trained for longer keeps its id, and has new outputs.
    inputs: dict[str, object] = {
        key: (run, job.inputs.get(key), store.find(run).resumes) for key, run in sources.items()
    }
    if config.input and "input" not in inputs:
        inputs["input"] = _content_hash(config.input)
    return inputs


def _content_hash(path: Path) -> str:
    digest = hashlib.sha256()
    for file in filter(Path.is_file, [path, *sorted(path.rglob("*"))]):
        with file.open("rb") as stream:
            digest.update(bytes(file) + hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()
