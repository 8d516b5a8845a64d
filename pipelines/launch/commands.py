"""Turning a command's overrides into what it runs: one pipeline, or a sweep of them."""

from collections.abc import Callable, Sequence

from ropeway.conf.composer import Composer
from ropeway.conf.job import Job
from ropeway.conf.overrides import key_of
from ropeway.conf.sweeping import refuse_unswept_params, sweep_overrides
from ropeway.errors import UserError
from ropeway.pipelines.launch import scratch
from ropeway.pipelines.launch.from_run import JobMaker
from ropeway.pipelines.reports import terminal
from ropeway.pipelines.scheduling.command import Command
from ropeway.pipelines.scheduling.search.space import Space
from ropeway.pipelines.tracking.journal import Journal
from ropeway.pipelines.tracking.run import RunSpec, run_name


def single(composer: Composer, overrides: Sequence[str]) -> Command:
    """Returns the command that runs the pipeline of these overrides once."""
    compose = JobMaker(composer)
    job = compose(overrides)
    for line in overrides:
        section = key_of(line).split(".")[0]
        is_for_workers = section == "launcher" or key_of(line) in ("sweep.rerun", "sweep.workers")
        if section in ("sweep", "launcher") and not (job.stages and is_for_workers):
            raise UserError(f"{line} is for a sweep. Add -m, or remove it.")
    if keys := job.unswept_keys:
        terminal.warn(f"hydra.sweeper.params sweeps {', '.join(keys)} only with -m.")
    if job.config.debug.quick and job.stages:
        job = scratch.with_own_store(compose)(overrides)
    journal = Journal.new(job.config.tracking.dir)
    if job.config.debug.quick and not job.stages:
        journal = scratch.undelivered_journal(job)
    name = job.config.tracking.run_name or run_name(
        _lead(job), job.overrides, job.choices, journal.id
    )
    return Command(Space.of_one(job), RunSpec(journal, name))


def sweep(composer: Composer, overrides: Sequence[str]) -> Command:
    """Returns the command that runs the sweep of these overrides."""
    compose: Callable[[Sequence[str]], Job] = JobMaker(composer)
    space = Space(compose, lines := sweep_overrides(composer, overrides))
    refuse_unswept_params(space.known.values())
    if space.config.debug.quick:
        space = Space(scratch.with_own_store(compose), lines)
    tracking, words = space.config.tracking, [key.rpartition(".")[2] for key in space.swept]
    journal = Journal.new(tracking.dir)
    name = tracking.run_name or run_name(["sweep", *words], space.fixed, space.choices, journal.id)
    return Command(space, RunSpec(journal, name))


def _lead(job: Job) -> list[str]:
    """Returns the words that start a run's name, whether or not they were overridden."""
    pipeline = job.choices.get("pipeline", "train")
    groups = ["experiment"] if "experiment" in job.choices else ["model", "dataset"]
    is_unused = {"dataset": pipeline == "generate"}
    words = [job.choices[x] for x in groups if x in job.choices and not is_unused.get(x)]
    return words if pipeline == "train" else [pipeline, *words]
