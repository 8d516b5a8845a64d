"""Running the trials under a parent run."""

from collections.abc import Sequence
from concurrent.futures import BrokenExecutor
from contextlib import closing

from ropeway.conf.build import build
from ropeway.conf.schema import Job
from ropeway.errors import RunFailed, UserError
from ropeway.pipelines import terminal
from ropeway.pipelines.sweeps.trial import Launcher, Outcome, Trial
from ropeway.pipelines.tracking import provenance
from ropeway.pipelines.tracking.journal import Journal
from ropeway.pipelines.tracking.names import run_name
from ropeway.pipelines.tracking.run import RunSpec, start_run


def run_sweep(jobs: Sequence[Job], journal: Journal, name: str) -> None:
    config = jobs[0].config
    if any(job.config.tracking != config.tracking for job in jobs):
        raise UserError("A sweep is tracked in one place. Give tracking.* single values.")
    common = set.intersection(*(set(job.overrides) for job in jobs))
    launcher: Launcher = build(config.launcher, "launcher")
    terminal.show_facts({"Sweep": f"{name}: {len(jobs)} trials"})
    failures = []
    with start_run(config.tracking, RunSpec(journal, name)) as parent, closing(launcher):
        provenance.record_environment(parent, git_diff=config.tracking.git_diff)
        for number, job in enumerate(jobs, 1):
            own = Journal.new(config.tracking.dir)
            varied = [line for line in job.overrides if line not in common]
            label = run_name([], varied, job.choices, own.id)
            trial = Trial(job, own, label, journal.id, journal.folder / "logs" / f"{label}.log")
            try:
                outcome = launcher.submit(trial).result()
            except BrokenExecutor:
                outcome = Outcome(error=f"Its process died. See {trial.log}.")
            terminal.say(f"{number}/{len(jobs)}  {label}  {_verdict(outcome)}")
            if outcome.error:
                failures.append(f"{label}: {outcome.error}")
        if failures:
            raise RunFailed(
                "\n  ".join([f"{len(failures)} of {len(jobs)} trials failed.", *failures])
            )


def _verdict(outcome: Outcome) -> str:
    if outcome.error:
        return "FAILED"
    scores = [
        f"{k} {terminal.cell(v)}" for k, v in outcome.metrics.items() if k.endswith("/accuracy")
    ]
    return "  ".join([*scores, f"on {outcome.device}", *["(FALLBACK)"] * outcome.fell_back])
