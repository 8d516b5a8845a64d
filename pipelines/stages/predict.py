"""Name the class of new examples, with a stored run's model and preprocessing."""

import os
import shutil
from pathlib import Path
from typing import ClassVar

import numpy as np

from ropeway.conf.build import bind
from ropeway.conf.schema import Experiment
from ropeway.devices.target import Target, require_precision
from ropeway.errors import UserError
from ropeway.pipelines import terminal
from ropeway.pipelines.data.readers.tabular import Dialect
from ropeway.pipelines.data.readers.unlabelled import read_unlabelled
from ropeway.pipelines.data.splits import Split, report_unreadable
from ropeway.pipelines.formats import as_csv
from ropeway.pipelines.stages.loading import fetch_weights
from ropeway.pipelines.tracking.run import Run
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.training.evaluation import Evaluator

_SHOWN = 10


class Predict:
    outputs: ClassVar = {"predictions": "predictions.csv"}
    reads_dataset = False  # of `experiment`, it takes only how files are read

    def __init__(
        self,
        *,
        output: Path | None,
        input: Path | None,
        from_run: str | None,
        experiment: Experiment,
        target: Target,
        store: Store,
    ) -> None:
        if input is None or from_run is None:
            raise UserError("pipeline=predict needs from_run=RUN and input=PATH. Add them.")
        self.output = file = output and output.expanduser().resolve()
        if file and (file == input or file.is_dir() or not os.access(file.parent, os.W_OK)):
            raise UserError(
                f"pipeline.output={output} cannot be written, or is the input. Name another file."
            )
        train, options = experiment.train, experiment.dataset.options
        require_precision(target, train.precision)
        stored = fetch_weights(store, from_run)
        self.network = stored.network(train.precision)
        self.weights = stored.weights(self.network)
        dialect = Dialect(*map(options.get, ("header", "decimal", "encoding")))
        examples, unreadable = read_unlabelled(input, self.network.preprocessing, dialect)
        report_unreadable(unreadable, skip=experiment.dataset.skip_unreadable and len(examples) > 0)
        self.examples = Split(examples, np.arange(len(examples)))
        objective = bind(experiment.objective, "objective")
        self.evaluate = Evaluator(
            target, self.network, objective, self.examples, train.part_size, None
        )
        self.plan = {
            "input": f"{len(examples):,} examples in {input}",
            "weights": str(store.find(from_run)),
        }

    def run(self, run: Run) -> dict[str, float]:
        self.evaluate.program.compile()
        predictions = self.evaluate(self.weights, self.examples)
        names = self.examples.examples.names
        columns = ("file" if names else "row", "class", "probability")
        classes = [self.network.class_names[index] for index in predictions.predicted]
        certainty = predictions.probabilities.max(axis=1).round(6).tolist()
        rows = list(zip(names or range(1, len(classes) + 1), classes, certainty, strict=True))
        with run.artifact(self.outputs["predictions"]) as file:
            file.write_text(as_csv(columns, rows), encoding="utf-8", errors="replace")
        if self.output:
            shutil.copyfile(file, self.output)
            run.tags({"reusable": "false"})  # as that file may change or go
        terminal.say()
        terminal.show_table(columns, rows[:_SHOWN])
        terminal.say(f"All {len(rows):,} are in {self.output or file}")
        run.metrics({"predict/examples": len(rows)})
        return {}
