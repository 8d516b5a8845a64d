"""Records what a run works on: its data, its model and its program."""

import numpy as np

from ropeway.devices.target import Program
from ropeway.errors import shape_text
from ropeway.pipelines.assembly.experiment import Assembly
from ropeway.pipelines.data.leaks import copied, giveaways
from ropeway.pipelines.data.splits import Dataset
from ropeway.pipelines.reports import terminal
from ropeway.pipelines.reports.formats import as_csv, as_markdown
from ropeway.pipelines.system.hashes import digest
from ropeway.pipelines.tracking.run import Run
from ropeway.pipelines.tracking.stored import TRAIN_SHARE_TAG

_FEW_TO_VALIDATE = 30  # an accuracy on fewer has a standard error of up to 0.09


def describe_data(run: Run, data: Dataset) -> None:
    """Records the data's sizes and hashes."""
    source = data.source
    sizes = {f"{name}_examples": len(split) for name, split in data.splits.items()}
    profile = sizes | {"shape": data.example_shape, "classes": len(source.class_names)}
    run.dataset(source.sha256, source.origin, profile)
    hashes = {f"data.part.{name}": sha256 for name, sha256 in data.part_hashes.items()}
    run.tags({"data.sha256": source.sha256, "data.columns": digest(source.columns)} | hashes)
    run.tags({f"data.settled.{name}": x for name, x in source.settled.items()})
    run.tags({TRAIN_SHARE_TAG: len(data.train) / sum(map(len, source.parts.values()))})
    if data.folded:
        run.tags({"data.folded": data.folded})
    if rows := source.schema.column_rows():
        run.text("reports/columns.csv", as_csv(("kind", "column", "treatment"), rows))


def describe_inputs(run: Run, assembly: Assembly) -> None:
    """Records the data, the task with its goal, and the model's layers."""
    describe_data(run, assembly.data)
    network = assembly.network
    run.tags({"model.parameters": network.parameter_count, "task.actual": assembly.task_name})
    run.tags(assembly.goal.tags)
    if assembly.pretrained:
        run.tags(assembly.pretrained.tags)
    run.tags(assembly.teacher_tags)
    rows = [
        (x.path, x.kind, shape_text(x.output_shape), f"{x.parameters:,}")
        for x in assembly.summary.layers
    ]
    rows.append(("total", "", "", f"{network.parameter_count:,}"))
    run.text("reports/layers.md", as_markdown(("Layer", "Kind", "Output", "Parameters"), rows))


def describe_program(run: Run, program: Program) -> None:
    """Records a program's listings, and its figures for each step, such as the bytes it moves."""
    run.metrics({f"perf/{name}": amount for name, amount in program.traffic.items()})
    for name, listing in program.listings().items():
        run.text(f"graph/{name}", listing)


def warn_of_giveaways(run: Run, data: Dataset) -> None:
    """Warns of a table's columns that each predict the label almost perfectly."""
    if names := giveaways(data):
        run.tags({"data.giveaways": ", ".join(names)})
        subject = f"Column {names[0]}" if len(names) == 1 else f"Each of {', '.join(names[:10])}"
        terminal.warn(
            f"{subject} alone nearly gives the label away. If it is not known before the label "
            "is, add it to dataset.ignore_columns."
        )


def warn_of_the_text(data: Dataset, *splits: str) -> None:
    """Warns if texts of these splits are cut off, or if the tokenizer knows little of them."""
    if not (text := data.source.schema.text):
        return
    for name in splits:
        for warning in text.novelties(data.splits[name].texts):
            terminal.warn(f"In the {name} split: {warning}")


def warn_of_the_splits(run: Run, assembly: Assembly) -> None:
    """Warns if test examples are also in the training split, or a requested split is empty."""
    data, settings = assembly.data, assembly.experiment.dataset
    if assembly.experiment.debug.overfit:
        return
    if count := np.count_nonzero(copied(data, data.test)):
        run.tags({"data.test_examples_in_train": count})
        terminal.warn(
            f"{count:,} of the {len(data.test):,} test examples also stand in the training set, "
            "which flatters the test scores. Those under without_copies leave them out, and "
            "pipeline=audit lists them."
        )
    is_one_number = (
        data.source.has_one_class_each or len(getattr(data.source.train.labels, "shape", ())) == 1
    )
    if (
        is_one_number
        and 0 < len(data.val) < _FEW_TO_VALIDATE
        and not assembly.experiment.debug.quick
    ):
        terminal.say(
            f"With {len(data.val)} validation examples, chance has a large part in which weights "
            "are kept. Raise dataset.val_fraction, or set it to 0 to keep the last."
        )
    for name, fraction in ("val", settings.val_fraction), ("test", settings.test_fraction):
        if fraction and name not in data.source.parts and not data.splits[name]:
            terminal.warn(f"No example fell into the {name} split. Raise dataset.{name}_fraction.")
