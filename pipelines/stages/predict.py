"""`pipeline=predict`, which predicts for new examples with a stored run's model and task."""

import itertools
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from ropeway.conf.schema import Experiment
from ropeway.devices.target import Target, require_precision
from ropeway.errors import UserError
from ropeway.pipelines.assembly.batching import trimming_for
from ropeway.pipelines.data.fields.layout import unique_names
from ropeway.pipelines.data.loading import report_unreadable
from ropeway.pipelines.data.readers import npz
from ropeway.pipelines.data.unlabelled import read_unlabelled
from ropeway.pipelines.reports import terminal
from ropeway.pipelines.reports.formats import as_csv
from ropeway.pipelines.stages.loading import open_trained
from ropeway.pipelines.stages.output_files import TABLE, Output, names_under
from ropeway.pipelines.system.cache import Cache
from ropeway.pipelines.tracking.run import Run
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.training.evaluation import Predictor
from ropeway.ranges import Probability

_FOLDER = "predictions"
_SHOWN_ROWS, _SHOWN_COLUMNS = 10, 9
_MOST_COLUMNS = 64  # a prediction with more values goes to an array file, not the table


class Predict:
    """The stage that writes a table with a row for each example, and any files beside it."""

    outputs: ClassVar = {"predictions": TABLE}
    reads_dataset = False  # it uses the dataset's settings only to read the input files

    def __init__(
        self,
        *,
        output: str | None,
        input: Path | None,
        from_run: str | None,
        experiment: Experiment,
        target: Target,
        store: Store,
        cache: Cache,
        threshold: Probability | None = None,
        overwrite: bool = False,
    ) -> None:
        if input is None or from_run is None:
            raise UserError("pipeline=predict needs from_run=RUN and input=PATH. Add them.")
        train, options = experiment.train, experiment.dataset.options
        require_precision(target, train.precision)
        trained = open_trained(store, cache, from_run)
        schema = trained.blueprint.schema
        if schema.language and input.suffix.lower() not in npz.SUFFIXES:
            raise UserError("from_run is a language model. Use pipeline=generate for a text.")
        network, self.weights = trained.built(train.precision)
        self.task = trained.blueprint.with_threshold(threshold).make_task()
        self._read = read = read_unlabelled(input, schema, options)
        self.examples = examples = read.split
        skips = experiment.dataset.skip_unreadable and len(examples) > 0
        report_unreadable(read.unreadable, skip=skips)
        given = self.task, target, network, examples, train.microbatch_size
        self.predictor = Predictor(
            *given, trimming=trimming_for(examples, trained.blueprint, network)
        )
        self._names, files = read.names, list(map(Path, examples.examples.names or ()))
        self.output = Output(output, overwrite, [input, *files]) if output else None
        if self.output:
            self.output.check(self._foreseen_files() if self.output.folder.exists() else ())
        self.plan = {
            "input": f"{len(examples):,} examples in {input}",
            "weights": str(store.find(from_run)),
        }
        phrases = {"reading": " ".join(read.notes), "task": self.task.describe()}
        self.plan |= {heading: text for heading, text in phrases.items() if text}

    def run(self, run: Run) -> dict[str, float]:
        folder, read = run.journal.artifacts / _FOLDER, self._read
        predicted: dict[str, list[Any]] = {}
        for name, values in self._columns(folder):
            predicted.setdefault(name, []).extend(values)
        columns = unique_names([*read.places, *predicted, *read.ids])
        rows = list(
            zip(*read.places.values(), *predicted.values(), *read.ids.values(), strict=True)
        )
        with run.artifact(TABLE) as file:
            file.write_text(as_csv(columns, rows), encoding="utf-8", errors="replace")
        if folder.exists():
            with run.artifact(_FOLDER):
                shutil.copyfile(file, folder / TABLE)
        if self.output:
            run.tags({"reusable": "false"})  # the copy may be changed or deleted later
            file = self.output.write(file, folder)
        terminal.say()
        shown = [row[:_SHOWN_COLUMNS] for row in rows[:_SHOWN_ROWS]]
        terminal.show_table(columns[:_SHOWN_COLUMNS], shown)
        terminal.say(f"All {len(rows):,} are in {file}")
        if folder.exists():
            terminal.say(f"Their files are in {self.output.folder if self.output else folder}")
        for warning in read.warnings:
            terminal.warn(warning)
        run.metrics({"predict/examples": len(rows)})
        return {}

    def _foreseen_files(self) -> set[str]:
        """Returns the files that will come with the table, judged by the first examples' files."""
        with tempfile.TemporaryDirectory() as scratch:
            list(self._columns(folder := Path(scratch, _FOLDER), chunks=1))
            first = names_under(folder)
        counts = Counter(Path(name).stem for name in self._names)
        stems = [*counts, *(f"{x}-{n}" for x, count in counts.items() for n in range(2, count + 1))]
        suffixes = {file.suffix for file in map(Path, first) if file.stem in counts}
        return first | {stem + suffix for stem in stems for suffix in suffixes}

    def _columns(self, folder: Path, chunks: int | None = None) -> Iterator[tuple[str, list[Any]]]:
        """Yields each column's name and cells, a chunk of examples at a time.

        A prediction with too many values for the table is written to an .npy file in `folder`.
        """
        names, count, start = self._names, len(self.examples), 0
        arrays: dict[str, np.ndarray] = {}
        stream = self.predictor.stream(self.weights, self.examples)
        for predictions in itertools.islice(stream, chunks):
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
