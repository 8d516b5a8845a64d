"""`pipeline=predict`, which predicts for new examples with a stored run's model and task."""

import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from ropeway.conf.schema import Experiment
from ropeway.devices.target import Target, require_precision
from ropeway.errors import RunFailed, UserError
from ropeway.pipelines import terminal
from ropeway.pipelines.cache import Cache
from ropeway.pipelines.data.loading import report_unreadable
from ropeway.pipelines.data.readers import npz
from ropeway.pipelines.data.readers.unlabelled import read_unlabelled
from ropeway.pipelines.data.tables.frames import unique_names
from ropeway.pipelines.formats import as_csv
from ropeway.pipelines.stages.loading import open_trained
from ropeway.pipelines.tracking.run import Run
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.training.evaluation import Predictor
from ropeway.ranges import Probability

_TABLE, _FOLDER = "predictions.csv", "predictions"
_SHOWN_ROWS, _SHOWN_COLUMNS = 10, 9
_MOST_COLUMNS = 64  # a prediction with more values goes to an array file, not the table


class Predict:
    """The stage that writes a table with a row for each example, and any files beside it."""

    outputs: ClassVar = {"predictions": _TABLE}
    reads_dataset = False  # it uses the dataset's settings only to read the input files

    def __init__(
        self,
        *,
        output: Path | None,
        input: Path | None,
        from_run: str | None,
        experiment: Experiment,
        target: Target,
        store: Store,
        cache: Cache,
        threshold: Probability | None = None,
    ) -> None:
        if input is None or from_run is None:
            raise UserError("pipeline=predict needs from_run=RUN and input=PATH. Add them.")
        self.output = path = output and output.expanduser().resolve()
        if path and (path == input or _is_taken(path) or not os.access(path.parent, os.W_OK)):
            raise UserError(
                f"pipeline.output={output} cannot be written, holds other files, or is the input. "
                "Name a file, or a new folder."
            )
        train, options = experiment.train, experiment.dataset.options
        require_precision(target, train.precision)
        trained = open_trained(store, cache, from_run)
        schema = trained.blueprint.schema
        if schema.tokenizer and input.suffix.lower() not in npz.SUFFIXES:
            raise UserError("from_run is a language model. Use pipeline=generate for a text.")
        network, self.weights = trained.built(train.precision)
        self.task, like = (
            trained.blueprint.with_threshold(threshold).make_task(),
            schema.preprocessing,
        )
        read = read_unlabelled(input, like, schema.table, options)
        examples, unreadable, self._ids, notes, self._warnings, self._root = read
        report_unreadable(unreadable, skip=experiment.dataset.skip_unreadable and len(examples) > 0)
        self.examples = read.as_split(like)
        self.predictor = Predictor(self.task, target, network, self.examples, train.microbatch_size)
        self.plan = {
            "input": f"{len(examples):,} examples in {input}",
            "weights": str(store.find(from_run)),
        }
        phrases = {"reading": " ".join(notes), "task": self.task.describe()}
        self.plan |= {heading: text for heading, text in phrases.items() if text}

    def run(self, run: Run) -> dict[str, float]:
        folder, names = run.journal.artifacts / _FOLDER, self.examples.examples.names
        table: dict[str, list[Any]] = {
            "file" if names else "row": list(names or range(1, len(self.examples) + 1))
        }
        predicted: dict[str, list[Any]] = {}
        for name, values in self._columns(folder):
            predicted.setdefault(name, []).extend(values)
        columns = unique_names([*table, *predicted, *self._ids])
        rows = list(zip(*table.values(), *predicted.values(), *self._ids.values(), strict=True))
        with run.artifact(_TABLE) as file:
            file.write_text(as_csv(columns, rows), encoding="utf-8", errors="replace")
        if folder.exists():
            with run.artifact(_FOLDER):
                shutil.copyfile(file, folder / _TABLE)
        if self.output:
            run.tags({"reusable": "false"})  # the copy may be changed or deleted later
            file, folder = _copy_to_output(file, folder, self.output)
        terminal.say()
        shown = [row[:_SHOWN_COLUMNS] for row in rows[:_SHOWN_ROWS]]
        terminal.show_table(columns[:_SHOWN_COLUMNS], shown)
        terminal.say(f"All {len(rows):,} are in {file}")
        if folder.exists():
            terminal.say(f"Their files are in {folder}")
        for warning in self._warnings:
            terminal.warn(warning)
        run.metrics({"predict/examples": len(rows)})
        return {}

    def _columns(self, folder: Path) -> Iterator[tuple[str, list[Any]]]:
        """Yields each column's name and cells, a few examples at a time.

        A prediction with too many values for the table is written to an .npy file in `folder`.
        """
        count, start = len(self.examples), 0
        files = [str(self._root / name) for name in self.examples.examples.names or ()]
        names = files or [f"row_{number}" for number in range(1, count + 1)]
        arrays: dict[str, np.ndarray] = {}
        for predictions in self.predictor.stream(self.weights, self.examples):
            rows = slice(start, start + len(next(iter(predictions.values()))))
            for name, column in self.task.tabulate(predictions, names[rows], folder).items():
                values = np.asarray(column)
                if values[0].size <= _MOST_COLUMNS:
                    yield from _cells(name, values).items()
                    continue
                if name not in arrays:
                    folder.mkdir(parents=True, exist_ok=True)
                    shape, file = (count, *values.shape[1:]), folder / f"{Path(name).name}.npy"
                    arrays[name] = np.lib.format.open_memmap(file, "w+", values.dtype, shape)
                arrays[name][rows] = values
            start = rows.stop


def _cells(name: str, values: np.ndarray) -> Mapping[str, list[Any]]:
    """Returns a prediction [examples, ...] as one column for each of its values."""
    if values.dtype == np.float32:  # keeps float64 from adding spurious digits
        values = values.astype(str).astype(float)
    columns = values.reshape(len(values), -1).T.tolist()
    if len(columns) == 1:
        return {name: columns[0]}
    return {f"{name}_{index}": column for index, column in enumerate(columns)}


def _is_taken(path: Path) -> bool:
    """Returns whether the path is a folder that holds files, and no earlier predictions."""
    return path.is_dir() and any(path.iterdir()) and not (path / _TABLE).exists()


def _copy_to_output(table: Path, folder: Path, output: Path) -> tuple[Path, Path]:
    """Copies the table and any files to `output`, and returns the new table and folder.

    Unless `output` is a folder, the files go into a folder named as `output` without its suffix.
    """
    destination = output if output.is_dir() else output.with_suffix("")
    if folder.exists():
        if _is_taken(destination) or destination.is_file():
            raise RunFailed(
                f"{destination} holds other files, so pipeline.output was not written. "
                f"The predictions are in {folder}"
            )
        folder = shutil.copytree(folder, destination, dirs_exist_ok=True)
    return shutil.copyfile(table, output / _TABLE if output.is_dir() else output), folder
