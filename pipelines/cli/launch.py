"""Running a pipeline, once or as a sweep."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

from ropeway.conf.composer import Composer
from ropeway.conf.job import Job
from ropeway.conf.overrides import key_of
from ropeway.conf.scheduler import slurm_job, slurm_restarts
from ropeway.errors import Interrupted, RunFailed, UserError
from ropeway.pipelines import identity, terminal
from ropeway.pipelines.cli.from_run import JobMaker
from ropeway.pipelines.cli.running import execute, store_command, tracked
from ropeway.pipelines.tracking.journal import Journal
from ropeway.pipelines.tracking.names import run_name
from ropeway.pipelines.tracking.run import RunSpec
from ropeway.pipelines.tracking.store import Store


def single(composer: Composer, overrides: Sequence[str]) -> RunSpec | None:
    """Runs the pipeline that the overrides describe, once.

    Returns where the run is recorded, or None if there was nothing to do.
    """
    job = JobMaker(composer)(overrides)
    for line in overrides:
        is_for_stages = job.stages and key_of(line) == "sweep.rerun"
        if key_of(line).split(".")[0] in ("sweep", "launcher") and not is_for_stages:
            raise UserError(f"{line} is for a sweep. Add -m, or remove it.")
    tracking = job.config.tracking
    journal = Journal.new(tracking.dir)
    name = tracking.run_name or run_name(_lead(job), job.overrides, job.choices, journal.id)
    spec = RunSpec(journal, name)
    if job.stages:
        return _staged(job, spec)
    if job.config.pipeline.dry_run:
        from ropeway.pipelines.runner import rehearse

        rehearse(job)
        return None
    if slurm_job():
        return _in_slurm_job(job, spec)
    execute(job, spec)
    return spec


def _in_slurm_job(job: Job, spec: RunSpec) -> RunSpec | None:
    """A requeued job continues the run that the same command made before."""
    command = identity.digest([slurm_job(), identity.settings(job.config), job.overrides])
    spec, earlier = replace(spec, tags={"slurm.command": command}), None
    if slurm_restarts():
        earlier = next(Store(job.config.tracking).runs(f"tags.`slurm.command` = '{command}'"), None)
    if earlier and earlier.status == "FINISHED":
        terminal.say(f"This job finished {earlier} before Slurm requeued it.")
        return None
    if earlier and "resumable" in earlier.tags:
        spec = RunSpec(spec.journal, earlier.name, resumes=earlier)
    execute(job, spec)
    return spec


def _staged(job: Job, spec: RunSpec) -> RunSpec | None:
    from ropeway.pipelines.scheduling import record
    from ropeway.pipelines.scheduling.pipeline import Pipeline, Shared
    from ropeway.pipelines.workers.pool import WorkerPool

    tracking = job.config.tracking
    with tracked(tracking, spec.journal), closing(WorkerPool(job.config)) as pool:
        pool.allot(1, [], None)
        pipeline = Pipeline(job, pool, Shared(), Store(tracking).bring_up_to_date)
        pipeline.check()
        if job.config.pipeline.dry_run:
            record.show(pipeline.foresee())
            return None
        terminal.show_facts({"Pipeline": spec.name, "Stages": ", ".join(job.stages)})
        try:
            pipeline.run(spec)
        except (Interrupted, RunFailed) as error:
            error.add_note("Run again, the pipeline goes on from that stage.")
            raise
    return spec


def sweep(composer: Composer, overrides: Sequence[str]) -> None:
    """Runs the sweep that the overrides describe, and prints the command to compare its trials."""
    from ropeway.pipelines.sweeps.space import Space
    from ropeway.pipelines.sweeps.sweep import Sweep

    space = Space(JobMaker(composer), overrides)
    leader, tracking = Sweep(space), space.config.tracking
    with tracked(tracking, leader.journal):
        try:
            leader.run()
        finally:
            if leader.concluded:
                command = store_command(f"compare {leader.concluded}", tracking)
                terminal.show_facts({"Compare": command})


def _lead(job: Job) -> list[str]:
    """The words that start a run's name, whether or not they were overridden."""
    pipeline = job.choices.get("pipeline", "train")
    groups = ["experiment"] if "experiment" in job.choices else ["model", "dataset"]
    words = [job.choices[group] for group in groups if group in job.choices]
    return words if pipeline == "train" else [pipeline, *words]
