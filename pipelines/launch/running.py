"""Running a command with a courier, and printing afterwards where its records are."""

import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

from ropeway.conf.composer import Composer
from ropeway.conf.credentials import without_credentials
from ropeway.conf.draft import EXPERIMENT_VARIABLE
from ropeway.conf.overrides import key_of
from ropeway.conf.schema import TrackingConfig
from ropeway.conf.uris import is_server
from ropeway.devices.hosts.finding import find_place
from ropeway.errors import Interrupted, RunFailed, UserError
from ropeway.pipelines.launch import scratch
from ropeway.pipelines.reports import terminal
from ropeway.pipelines.scheduling.command import Command
from ropeway.pipelines.tracking import ui
from ropeway.pipelines.tracking.client import check_store
from ropeway.pipelines.tracking.courier import courier
from ropeway.pipelines.tracking.journal import Journal
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.tracking.stored import can_resume
from ropeway.pipelines.tracking.sweeps import view_of_trials

_UNUSED_VARIABLES = {
    "MLFLOW_EXPERIMENT_ID": f"Set {EXPERIMENT_VARIABLE} or tracking.experiment.",
    "MLFLOW_RUN_ID": "Ropeway starts a run of its own. To go on with one, use `resume RUN`.",
}


def execute(command: Command) -> None:
    """Carries out a command with tracking, and says what to do next."""
    config, spec = command.space.config, command.spec
    tracking = config.tracking
    if config.debug.quick:
        return _execute_unrecorded(command)
    try:
        is_silent = find_place(config.parallel).index > 0 or config.pipeline.dry_run
        if not (is_silent or spec.resumes):
            _say_what_the_environment_chose(command)
        with nullcontext() if is_silent else _tracked(command):
            command.run()
    except (Interrupted, RunFailed) as error:
        if spec.journal.first_record() and can_resume(spec.journal.tags()):
            reference = spec.journal.receipt().get("run_id", spec.journal.id)
            error.add_note(f"To go on: {store_command(f'resume {reference}', tracking)}")
        raise
    return None


def _execute_unrecorded(command: Command) -> None:
    """Runs a `debug=quick` command, which leaves nothing in the user's store.

    If it has several jobs, they pass their results through a temporary store from `scratch`.
    """
    tracking = command.space.config.tracking
    has_own_store = command.spec.journal.folder.parent == tracking.dir
    try:
        with courier(tracking, is_leader=command.has_workers) if has_own_store else nullcontext():
            command.run()
    except RunFailed:
        if has_own_store:
            scratch.keep_for_inspection()
        raise
    terminal.show_facts({"Stored": "nothing, as debug.quick is set. The scores mean little."})


def _say_what_the_environment_chose(command: Command) -> None:
    name, job = command.space.config.tracking.experiment, next(iter(command.space.known.values()))
    is_typed = "tracking.experiment" in map(key_of, job.overrides)
    if os.environ.get(EXPERIMENT_VARIABLE) == name and not is_typed:
        terminal.show_facts({"Experiment": f"{name}, from {EXPERIMENT_VARIABLE}"})
    for variable, instead in _UNUSED_VARIABLES.items():
        if os.environ.get(variable):
            terminal.warn(f"{variable} has no effect. {instead}")


@contextmanager
def _tracked(command: Command) -> Iterator[None]:
    """Delivers records to MLflow during the block, and afterwards prints where they are."""
    tracking, journal = command.space.config.tracking, command.spec.journal
    check_store(tracking.uri)
    problems: list[str] = []
    try:
        with courier(tracking, is_leader=command.has_workers) as problems:
            yield
    finally:
        if command.sweep_id:
            _say_how_to_compare(command, command.sweep_id)
        if journal.first_record():
            _say_where(tracking, journal, problems)


def _say_how_to_compare(command: Command, sweep_id: str) -> None:
    store = Store(command.space.config.tracking)
    terminal.show_facts({"Compare": store_command(f"compare {sweep_id}", store.tracking)})
    if command.spec.journal.pending_mark.exists():
        return
    with suppress(UserError):  # the store may have gone since
        if view := view_of_trials(store, sweep_id, command.space.swept):
            terminal.show_facts({"View": ui.address(store.name) + view})


def _say_where(tracking: TrackingConfig, journal: Journal, problems: list[str]) -> None:
    facts = {"Files": str(journal.folder)}
    receipt, store = journal.receipt(), without_credentials(tracking.uri)
    if journal.pending_mark.exists() or "run_id" not in receipt:
        terminal.warn(
            f"Not every record has reached {store}: {'; '.join(problems) or 'it was busy'}. "
            f"They wait on disk. Deliver them with `{store_command('sync', tracking)}`."
        )
    else:
        for problem in problems:
            terminal.warn(problem)
        facts["MLflow"] = f"run {receipt['run_id']} in {store}"
        page = ui.address(store) + ui.route(receipt["experiment_id"], receipt["run_id"])
        facts["Open it"] = page if is_server(store) else store_command("ui", tracking)
    terminal.show_facts(facts)


def store_command(words: str, tracking: TrackingConfig, *, with_experiment: bool = False) -> str:
    """Returns a subcommand to paste, with the overrides that it needs to find this store."""
    # The pasted command has no --config-dir, so its defaults are those of a plain Composer.
    changed = ["uri", "dir", *["experiment"] * with_experiment]
    with suppress(UserError):  # if the defaults are invalid here, all the keys are spelt out
        default = Composer().tracking([])
        changed = [key for key in changed if getattr(tracking, key) != getattr(default, key)]
    overrides = [without_credentials(f"tracking.{key}={getattr(tracking, key)}") for key in changed]
    return " ".join([terminal.command(), words, *map(shlex.quote, overrides)])
