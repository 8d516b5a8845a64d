"""The Python API: running pipelines and sweeps, listing runs, and loading a trained model."""

import codecs
import json
import select
import signal
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ropeway.errors import RunFailed, UserError
from ropeway.interpreter import python_command
from ropeway.result import Result

if TYPE_CHECKING:
    import pandas as pd

    from ropeway.pipelines.library.model import TrainedModel

_SHOWN_LINES = 30
_POLL_SECONDS = 0.25  # between two looks for new warnings


def run(*overrides: str, data: "pd.DataFrame | None" = None, quiet: bool = False) -> Result:
    """Runs a pipeline, and returns its result.

    Each call runs in a new process, because JAX chooses its devices once in each process. A
    `_target_` must therefore be in a file, not in the notebook.

    Args:
        *overrides: As on the command line.
        data: A table to use as the dataset, which is read as `dataset=table` reads a file.
        quiet: Whether to hide what the run prints. Its warnings are Python warnings either way.

    Raises:
        UserError: For a mistake in a setting or a file.
        RunFailed: If the work started and could not finish.

    Example:
        >>> result = ropeway.run("model=mlp", "train.epochs=2", quiet=True)
        >>> result.metrics["test/accuracy"] > 0.8
        True
    """
    facts = _call("run", overrides, data, quiet)
    history = {name: dict(points) for name, points in facts["history"].items()}
    metrics = {name: points[max(points)] for name, points in history.items()}
    return Result(
        facts["run_id"], facts["name"], metrics, history, facts["tags"], Path(facts["artifacts"])
    )


def sweep(
    *overrides: str, data: "pd.DataFrame | None" = None, quiet: bool = False
) -> "pd.DataFrame":
    """Runs a sweep as `-m` does, and returns a row for each trial, with the best first.

    The columns are those of `runs`. Called again, it runs only what is new. If some trials fail,
    it warns and gives them the status FAILED, and if all do, it raises `RunFailed`.

    Args:
        *overrides: As on the command line after `-m`.
        data: A table to use as the dataset, which is read as `dataset=table` reads a file.
        quiet: Whether to hide what the sweep prints. Its warnings are Python warnings either way.

    Example:
        >>> trials = ropeway.sweep("model=mlp", "train.epochs=1", "optimizer.lr=0,0.05", quiet=True)
        >>> trials["optimizer.lr"].tolist()
        [0.05, 0.0]
    """
    from ropeway.pipelines.library.rows import frame_of

    facts = _call("sweep", overrides, data, quiet)
    if facts["failure"]:
        warnings.warn(facts["failure"], stacklevel=2)
    return frame_of(facts["rows"])


def runs(*overrides: str, filter: str | None = None) -> "pd.DataFrame":
    """Returns a row for each run of the experiment, with the newest first.

    The columns are `run_id`, `name`, `status`, `started` and `parent_id`, then the metrics and the
    params under their names in MLflow, and then your own tags as `tags.NAME` and your `note`.

    Args:
        *overrides: `tracking.uri=...` and `tracking.experiment=...` say where to look. Any other
            keeps the runs that have that setting.
        filter: A condition, as for the command's `--filter`.

    Example:
        >>> good = ropeway.runs("model=mlp", filter="test/accuracy > 0.8")
        >>> bool((good["test/accuracy"] > 0.8).all()) and len(good) > 0
        True
    """
    from ropeway.pipelines.library.rows import frame_of, stored_rows

    _note_use_of_the_store("runs")
    return frame_of(stored_rows(overrides, filter))


def load(run: "str | Result", *overrides: str) -> "TrainedModel":
    """Loads the kept weights of a training run, with its preprocessing and its task.

    Args:
        run: A `Result`, a run's id, a unique prefix of it, its name, `latest` or `best`. It may
            also be a published model's name on the Hugging Face hub, or its folder.
        *overrides: Such as `tracking.uri=...`, `device=cpu` or `pipeline.threshold=0.3`.

    Example:
        >>> from sklearn.datasets import load_digits
        >>> ropeway.load("best").predict(load_digits().images[:2])["class"].tolist()
        The best trial of ...
        [0, 1]
    """
    from ropeway.pipelines.library.model import TrainedModel
    from ropeway.pipelines.tracking.provenance.dependencies import note_load

    note_load(reference := run.run_id if isinstance(run, Result) else run, overrides)
    return TrainedModel(reference, overrides)


def _note_use_of_the_store(function: str) -> None:
    """Keeps a job whose code lists or starts runs from being reused. It does nothing elsewhere."""
    if "ropeway.pipelines.tracking.provenance.watch" in sys.modules:  # as in every job
        from ropeway.pipelines.tracking.provenance.dependencies import note_use_of_the_store

        note_use_of_the_store(function)


def _call(
    function: str, overrides: Sequence[str], data: "pd.DataFrame | None", quiet: bool
) -> dict[str, Any]:
    _note_use_of_the_store(function)
    if data is not None:
        from ropeway.pipelines.library.given_frames import with_frame

        overrides = with_frame(overrides, data)
    warned: set[str] = set()

    def warn_of_news() -> None:
        for line in warnings_file.read_text().split("\n")[:-1]:  # the last may be half written
            if line not in warned:  # once, though every trial may say the same
                warned.add(line)
                warnings.warn(json.loads(line), stacklevel=5)

    with tempfile.TemporaryDirectory() as folder:
        answer, warnings_file = Path(folder, "answer.json"), Path(folder, "warnings.jsonl")
        warnings_file.touch()
        child = f"ropeway.pipelines.library.calls:{function}"
        command = python_command(child, str(answer), str(warnings_file), *overrides)
        output = _relay(command, quiet, warn_of_news)
        if not answer.exists():
            last_lines = output.splitlines()[-_SHOWN_LINES:]
            raise RunFailed("\n".join(["The run's process ended with:", *last_lines]))
        facts = json.loads(answer.read_text())
    if "error" in facts:
        kind = UserError if facts["exit_code"] == UserError.exit_code else RunFailed
        raise kind(facts["error"])
    return facts


def _relay(command: list[str], quiet: bool, meanwhile: Callable[[], None]) -> str:
    """Runs a command and returns its output, which it also prints so that a notebook shows it.

    An interrupt, or a warning that a filter makes an error, stops the command, which then saves a
    checkpoint.
    """
    pieces, decoder = [], codecs.getincrementaldecoder("utf-8")("replace")
    with subprocess.Popen(
        command, bufsize=0, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True
    ) as process:
        assert process.stdout
        try:
            has_ended = False
            while not has_ended:
                # A debugger's prompt has no newline, so reading by lines would hide it.
                if select.select([process.stdout], [], [], _POLL_SECONDS)[0]:
                    pieces.append(decoder.decode(piece := process.stdout.read(2**16)))
                    has_ended = not piece
                    if not quiet:
                        print(pieces[-1], end="", flush=True)
                meanwhile()
        except (KeyboardInterrupt, Warning):
            process.send_signal(signal.SIGINT)
            print(decoder.decode(process.communicate()[0]), end="")
            raise
    return "".join(pieces)
