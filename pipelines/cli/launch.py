"""Running a pipeline, once or as a sweep."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ropeway.conf.composer import Composer
from ropeway.conf.overrides import grid, is_sweep, key_of
from ropeway.conf.schema import Job, TrackingConfig
from ropeway.conf.uris import without_credentials
from ropeway.pipelines import terminal
from ropeway.pipelines.cli.from_run import JobMaker
from ropeway.pipelines.cli.hints import store_command
from ropeway.pipelines.tracking.client import check_store
from ropeway.pipelines.tracking.courier import courier
from ropeway.pipelines.tracking.journal import Journal
from ropeway.pipelines.tracking.names import run_name


def single(composer: Composer, overrides: Sequence[str]) -> None:
    job = JobMaker(composer)(overrides)
    tracking = job.config.tracking
    journal = Journal.new(tracking.dir)
    name = tracking.run_name or run_name(_lead(job), job.overrides, job.choices, journal.id)
    with tracked(tracking, journal):
        from ropeway.pipelines.runner import run_job

        run_job(job, journal, name)


def sweep(composer: Composer, overrides: Sequence[str]) -> None:
    from ropeway.pipelines.sweeps.sweep import run_sweep

    jobs = list(map(JobMaker(composer), grid(overrides)))
    tracking = jobs[0].config.tracking
    journal = Journal.new(tracking.dir)
    swept = [key_of(line).rpartition(".")[2] for line in overrides if is_sweep(line)]
    fixed = [line for line in overrides if not is_sweep(line)]
    name = tracking.run_name or run_name(["sweep", *swept], fixed, jobs[0].choices, journal.id)
    with tracked(tracking, journal):
        run_sweep(jobs, journal, name)


def _lead(job: Job) -> list[str]:
    """The words that start a run's name, whether or not they were overridden."""
    pipeline = job.choices.get("pipeline", "train")
    groups = ["experiment"] if "experiment" in job.choices else ["model", "dataset"]
    return [pipeline] * (pipeline != "train") + [job.choices[g] for g in groups if g in job.choices]


@contextmanager
def tracked(tracking: TrackingConfig, journal: Journal) -> Iterator[None]:
    """Deliver records during the block. Afterwards, say where they are."""
    check_store(tracking.uri)
    problems: list[str] = []
    try:
        with courier(tracking.uri, tracking.dir, tracking.wait) as problems:
            yield
    finally:
        if journal.first_record():
            _say_where(tracking, journal, problems)


def _say_where(tracking: TrackingConfig, journal: Journal, problems: list[str]) -> None:
    facts = {"Files": str(journal.folder)}
    receipt, store = journal.receipt(), without_credentials(tracking.uri)
    if journal.pending_mark.exists():
        terminal.warn(
            f"Not every record has reached {store}: {'; '.join(problems) or 'it was busy'}. "
            f"They wait on disk. Deliver them with `{store_command('sync', tracking)}`."
        )
    else:
        for problem in problems:
            terminal.warn(problem)
        facts["MLflow"] = f"run {receipt['run_id']} in {store}"
        page = f"{store}/#/experiments/{receipt['experiment_id']}/runs/{receipt['run_id']}"
        facts["Open it"] = page if store.startswith("http") else store_command("ui", tracking)
    terminal.show_facts(facts)
