"""Running a pipeline, once or as a sweep."""

from collections.abc import Sequence

from ropeway.conf.composer import Composer
from ropeway.conf.job import Job
from ropeway.conf.overrides import key_of
from ropeway.errors import UserError
from ropeway.pipelines.cli.from_run import JobMaker
from ropeway.pipelines.cli.running import execute
from ropeway.pipelines.scheduling.search.space import Space
from ropeway.pipelines.tracking.journal import Journal
from ropeway.pipelines.tracking.names import run_name
from ropeway.pipelines.tracking.run import RunSpec


def single(composer: Composer, overrides: Sequence[str]) -> RunSpec | None:
    """Runs the pipeline that the overrides describe, once.

    Returns where the run is recorded, or None if there was nothing to do.
    """
    job = JobMaker(composer)(overrides)
    for line in overrides:
        section = key_of(line).split(".")[0]
        is_for_workers = section == "launcher" or key_of(line) in ("sweep.rerun", "sweep.workers")
        if section in ("sweep", "launcher") and not (job.stages and is_for_workers):
            raise UserError(f"{line} is for a sweep. Add -m, or remove it.")
    tracking = job.config.tracking
    journal = Journal.new(tracking.dir)
    name = tracking.run_name or run_name(_lead(job), job.overrides, job.choices, journal.id)
    spec = execute(Space.of_one(job), RunSpec(journal, name))
    return spec if journal.first_record() else None


def sweep(composer: Composer, overrides: Sequence[str]) -> None:
    """Runs the sweep that the overrides describe."""
    space = Space(JobMaker(composer), overrides)
    tracking, words = space.config.tracking, [key.rpartition(".")[2] for key in space.swept]
    journal = Journal.new(tracking.dir)
    name = tracking.run_name or run_name(["sweep", *words], space.fixed, space.choices, journal.id)
    execute(space, RunSpec(journal, name))


def _lead(job: Job) -> list[str]:
    """The words that start a run's name, whether or not they were overridden."""
    pipeline = job.choices.get("pipeline", "train")
    groups = ["experiment"] if "experiment" in job.choices else ["model", "dataset"]
    is_unused = {"dataset": pipeline == "generate"}
    words = [job.choices[x] for x in groups if x in job.choices and not is_unused.get(x)]
    return words if pipeline == "train" else [pipeline, *words]
