"""The child process of `ropeway.run` and `ropeway.sweep`. It answers through a JSON file.

Its warnings go to a second file as they arise, each as a line of JSON.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from ropeway.conf.composer import Composer
from ropeway.conf.overrides import with_text_quoted
from ropeway.errors import Interrupted, RopewayError, RunFailed, UserError
from ropeway.pipelines.launch import commands
from ropeway.pipelines.launch.process import message_of, prepare_process, users_errors_explained
from ropeway.pipelines.launch.running import execute
from ropeway.pipelines.library.rows import row_of
from ropeway.pipelines.reports.terminal import warnings_also_to
from ropeway.pipelines.tracking.provenance.watch import watching
from ropeway.pipelines.tracking.store import Store


def run(answer_file: str, warnings_file: str, *overrides: str) -> None:
    """Runs one pipeline, and writes its result or its error."""
    lines = [with_text_quoted(x, sweeping=False) for x in overrides]
    _answer(answer_file, warnings_file, lambda: _result(lines))


def sweep(answer_file: str, warnings_file: str, *overrides: str) -> None:
    """Runs a sweep, and writes a row for each trial or the error."""
    lines = [with_text_quoted(x, sweeping=True) for x in overrides]
    _answer(answer_file, warnings_file, lambda: _trials(lines))


def _answer(file: str, warnings_file: str, work: Callable[[], Mapping[str, object]]) -> None:
    def record(warning: str) -> None:
        with Path(warnings_file).open("a") as lines:
            lines.write(f"{json.dumps(warning)}\n")

    prepare_process()
    try:
        with users_errors_explained(), watching(), warnings_also_to(record):
            answer = work()
    except (RopewayError, Interrupted) as error:
        answer = {"error": message_of(error), "exit_code": error.exit_code}
    Path(file).write_text(json.dumps(answer))


def _result(overrides: Sequence[str]) -> dict[str, object]:
    execute(command := commands.single(Composer(), overrides))
    if not (journal := command.spec.journal).first_record():
        raise UserError(
            "There is no result: this is a dry run, or finished before Slurm requeued the job."
        )
    return {
        "run_id": journal.receipt().get("run_id", journal.id),
        "name": command.spec.name,
        "history": {name: list(points.items()) for name, points in journal.history().items()},
        "tags": journal.tags(),
        "artifacts": str(journal.artifacts),
    }


def _trials(overrides: Sequence[str]) -> dict[str, object]:
    command, failure = commands.sweep(Composer(), overrides), ""
    try:
        execute(command)
    except RunFailed as error:
        if all(trial.failure for trial in command.ranked):
            raise
        failure = message_of(error)
    store = Store(command.space.config.tracking)
    runs = [store.find(trial.run_id) for trial in command.ranked if trial.run_id]
    return {"rows": list(map(row_of, runs)), "failure": failure}
