"""Runs one job in this process: opens the device, makes the checks, and tracks the run."""

import io
import tempfile
from contextlib import ExitStack, nullcontext, redirect_stdout
from dataclasses import replace
from pathlib import Path

from ropeway.allocator import keeping_freed_pages
from ropeway.conf.build import build, stage_parameters
from ropeway.conf.job import Job
from ropeway.conf.overrides import key_of
from ropeway.devices.choose import Choice, Reference, opened, opened_for_a_dry_run
from ropeway.devices.hosts.finding import find_place
from ropeway.devices.hosts.rendezvous import ALONE, Hosts
from ropeway.devices.target import actual_precision
from ropeway.errors import UserError
from ropeway.pipelines.assembly.footprint import Footprint, out_of_memory_explained
from ropeway.pipelines.reports import terminal
from ropeway.pipelines.stages.stage import Pruner, Stage
from ropeway.pipelines.system.cache import Cache
from ropeway.pipelines.system.processes import usable_cores
from ropeway.pipelines.tracking import identity
from ropeway.pipelines.tracking.journal import Journal
from ropeway.pipelines.tracking.provenance import recording, watch
from ropeway.pipelines.tracking.provenance.code import fingerprint
from ropeway.pipelines.tracking.run import Run, RunSpec, logging_system_metrics, start_run
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.tracking.stored import DEFAULT_KERNELS, MIXED_TAG, StoredRun

_RIVALS = {
    "baseline/words/test": "Test of a bag of words",
    "baseline/linear/test": "Test of a linear model",
    "baseline/trees/test": "Test of boosted trees",
    "baseline/linear/val": "Val of a linear model",
    "baseline/trees/val": "Val of boosted trees",
}


def run_job(job: Job, spec: RunSpec) -> None:
    """Joins the job's hosts, opens its device, and runs its stage as one tracked run."""
    config = job.config
    with (
        watch.working_on(job),
        Hosts(find_place(config.parallel), config.parallel.timeout).joined() as hosts,
    ):
        if hosts.place.count > 1:
            _require_same_job_on_all_hosts(job, hosts)
        with opened(job, hosts) as (choice, reference):
            hosts.require_alike("device", {"device.actual": choice.target.info.name})
            run_on(job, spec, choice, reference, hosts=hosts)
            hosts.gather("done")  # so that no host exits while the first is still writing


def _require_same_job_on_all_hosts(job: Job, hosts: Hosts) -> None:
    if "hosts" not in stage_parameters(job.config):
        raise UserError(
            f"pipeline={job.choices.get('pipeline')} runs on one host. Start it on one."
        )
    settings = identity.settings(job.config)
    checkpoints = {"train.checkpoint_every": job.config.train.checkpoint_every}
    hosts.require_alike("settings", settings | checkpoints)


def dry_run(job: Job) -> None:
    """Does a single job's dry run: checks the job and prints its plan, and starts no run."""
    config = job.config
    has_weights = config.from_run or config.model.pretrained or config.teachers
    if config.dataset.fingerprint is None and not has_weights:
        # Nothing asks which data this is, so a lazy dataset need not be read to hash it.
        dataset = config.dataset.model_copy(update={"fingerprint": ""})
        job = replace(job, config=config.model_copy(update={"dataset": dataset}))
    with opened_for_a_dry_run(job) as (choice, reference):
        stage = build_stage(job, choice, reference)
        _announce(job, "none, as this is a dry run", stage)
        if "target" in stage_parameters(job.config):
            _announce_device(choice, job)
        if footprint := getattr(stage, "footprint", None):
            _announce_footprint(footprint, choice)


def run_on(
    job: Job,
    spec: RunSpec,
    choice: Choice,
    reference: Reference | None,
    pruner: Pruner | None = None,
    hosts: Hosts = ALONE,
    cache: Cache | None = None,
) -> None:
    """Runs a job's stage as one tracked run on an open device, and prints its results."""
    stage = build_stage(job, choice, reference, spec.resumes, pruner, hosts, cache)
    targets = identity.targets(identity.stage_settings(job, stage_parameters(job.config)))
    hosts.require_alike("code", fingerprint(targets) | {"kernels": choice.target.info.kernels})
    with ExitStack() as stack:
        if not choice.target.info.leads:  # other hosts do the same work, but print and log nothing
            stack.enter_context(redirect_stdout(io.StringIO()))
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            spec = RunSpec(Journal.new(scratch), spec.name)
        _announce(job, spec.name, stage)
        # A stage that is given no target, such as an audit, must not report a device.
        if uses_device := "target" in stage_parameters(job.config):
            _announce_device(choice, job)
            stack.callback(_alert_to_device, choice)
        with start_run(job.config.tracking, spec) as run, hosts.blame():
            if uses_device:
                _record_device(run, choice)
                run.tags({"parallel.hosts": hosts.place.count})
                precision = actual_precision(choice.target, job.config.train.precision)
                run.tags({"device.precision": precision})
            run.dataset_name = job.choices.get("dataset", run.dataset_name)
            recording.record_settings(run, job)
            recording.record_environment(run)
            explained = out_of_memory_explained(job.config.experiment, choice.target.info)
            is_monitored = job.config.tracking.system_metrics
            with (
                logging_system_metrics(run) if is_monitored else nullcontext(),
                recording.recording_code(run, job, targets),
                explained,
                keeping_freed_pages(),
            ):
                metrics = stage.run(run)
        _show_results(metrics)


def build_stage(
    job: Job,
    choice: Choice,
    reference: Reference | None,
    resumes: StoredRun | None = None,
    pruner: Pruner | None = None,
    hosts: Hosts = ALONE,
    cache: Cache | None = None,
) -> Stage:
    """Constructs the job's stage, and gives it whichever settings and resources it names."""
    config, stage = job.config, job.config.pipeline.stage
    for key, pipeline in ("input", "predict"), ("from_run", "evaluate"):
        if getattr(config, key) and key not in stage_parameters(config):
            name = job.choices.get("pipeline")
            raise UserError(
                f"pipeline={name} does not use {key}. Remove it, or add pipeline={pipeline}."
            )
    store, cache = Store(config.tracking), cache or Cache()
    offered = dict(config) | {"experiment": config.experiment, "store": store, "cache": cache}
    offered |= {"target": choice.target, "device": choice.device, "reference": reference}
    if "trained_with" in stage_parameters(config):
        from ropeway.pipelines.stages.loading import pretrained_schema

        offered["trained_with"] = pretrained_schema(config, store, cache)
    return build(stage, "pipeline", resumes=resumes, pruner=pruner, hosts=hosts, **offered)


def _announce(job: Job, name: str, stage: Stage) -> None:
    facts = {"Run": name} | ({"Chosen": job.advice} if job.advice and "model" in stage.plan else {})
    for heading, text in stage.plan.items():
        option = job.choices.get(heading)
        if heading == "dataset" and "dataset._target_" in map(key_of, job.overrides):
            option = job.config.dataset.target  # the default option's name would mislead
        facts[heading.capitalize()] = f"{option}: {text}" if option else text
    terminal.show_facts(facts)


def _announce_device(choice: Choice, job: Job) -> None:
    info = choice.target.info
    kernels = f" with {info.kernels}" if info.kernels else ""
    mode = "each with a shard of the state" if info.sharding else "data parallel"
    replicas = f", {info.replicas} replicas, {mode}" if info.replicas > 1 else ""
    terminal.show_facts({"Device": f"{info.name}: {info.hardware}{kernels}{replicas}"})
    if actual_precision(choice.target, wanted := job.config.train.precision) != wanted:
        terminal.show_facts({"Note": f"{info.name} has no {wanted}, so this run computes in fp32."})
    _alert_to_device(choice)


def _announce_footprint(footprint: Footprint, choice: Choice) -> None:
    terminal.show_facts({"Memory": footprint.describe()})
    memory = choice.target.info.memory
    # If the CPU stands in for the device, this host's memory says nothing about the real machine.
    if choice.stands_in and not (memory and footprint.total > memory):
        terminal.show_facts({"Host": footprint.host_note})
        if not memory and (advice := footprint.advice()):
            terminal.show_facts({"If tight": advice})
    elif why := footprint.shortage():
        terminal.alert("IT WOULD NOT FIT", why)


def _alert_to_device(choice: Choice) -> None:
    info = choice.target.info
    if choice.stands_in:
        why = choice.passed_over[choice.requested].partition(". ")[0]  # without the fix
        instead = "So this dry run compiles for the CPU, and a real device's figures will differ."
        terminal.alert("NOT ON THIS MACHINE", f"{why}.\n{instead}")
    elif choice.passed_over:
        reasons = [f"{name}: {why}" for name, why in choice.passed_over.items()]
        verdict = f"This run is on {info.name}, NOT on {choice.requested}."
        terminal.alert("FALLBACK", "\n".join(filter(None, [verdict, *reasons, info.note])))
    elif info.note:
        terminal.show_facts({"Note": info.note})


def _record_device(run: Run, choice: Choice) -> None:
    info = choice.target.info
    kernels = info.kernels or DEFAULT_KERNELS
    if run.resumes and (before := run.resumes.kernels) != kernels:
        terminal.warn(
            f"The kernels changed from {before} to {kernels}, so the run now rounds differently."
        )
        run.tags({MIXED_TAG: "kernels"})
    run.tags(
        {
            "device.kernels": kernels,
            "device.requested": choice.requested,
            "device.actual": info.name,
            "device.hardware": info.hardware,
            "device.threads": choice.device.threads or f"default of {usable_cores()} cores",
            "device.fell_back": str(bool(choice.passed_over)).lower(),
            "parallel.replicas": info.replicas,
            **{f"device.passed_over.{name}": why for name, why in choice.passed_over.items()},
            **{f"version.{name}": version for name, version in info.versions.items()},
            **info.tags,
        }
    )


def _show_results(metrics: dict[str, float]) -> None:
    lines: dict[str, list[str]] = {}
    for key, value in metrics.items():
        heading, _, name = key.rpartition("/")
        label = heading.replace("/", " ").capitalize() or "Result"
        baseline = metrics.get(f"baseline/{key.removeprefix('best/')}")
        beside = "" if baseline is None else f" (baseline {terminal.cell(baseline)})"
        if heading.startswith("baseline/"):  # a constant guess stands beside the model's own scores
            label = _RIVALS.get(heading, "")
        if label:
            lines.setdefault(label, []).append(f"{name} {terminal.cell(value)}{beside}")
    if lines:
        terminal.say()
    terminal.show_facts({label: ", ".join(cells) for label, cells in lines.items()})
