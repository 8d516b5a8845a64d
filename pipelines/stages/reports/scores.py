"""A model's scores on a split, and those of a trivial baseline and of a bag of words."""

import csv
import itertools
import math
from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from ropeway.devices.target import on_host
from ropeway.pipelines import terminal
from ropeway.pipelines.assembly.experiment import Assembly
from ropeway.pipelines.data.duplicates import copied
from ropeway.pipelines.data.splits import Dataset, Split
from ropeway.pipelines.data.words import BagOfWords
from ropeway.pipelines.tasks.regression import Regression
from ropeway.pipelines.tasks.reports import mistakes
from ropeway.pipelines.tasks.task import Evaluation, PerExample, Task, Total
from ropeway.pipelines.tracking.run import Run
from ropeway.pipelines.training.losses import arguments_of
from ropeway.pipelines.training.scoring import Scorer
from ropeway.pipelines.training.state import Arrays, Weights

_SHOWN_MISTAKES, _SHOWN_COLUMNS, _SHOWN_LETTERS = 3, 6, 70


def report_split(
    run: Run, name: str, data: Dataset, scorer: Scorer, weights: Weights
) -> dict[str, float]:
    """Logs the task's reports, and returns the scores under their metrics' names."""
    evaluation = scorer.evaluate(weights, split := data.splits[name])
    scores = scorer.scores(weights, evaluation) | {"examples": float(len(split))}
    if math.isfinite(scores["loss"]):  # a diverged model's results cannot be drawn
        scorer.task.report(run, name, evaluation, lambda some: scorer.predictor()(weights, some))
    results = {f"{name}/{metric}": score for metric, score in scores.items()}
    if name != "train" and (copies := copied(data, split)).any() and not copies.all():
        scores = scorer(weights, new := split.select(~copies)) | {"examples": float(len(new))}
        results |= {f"without_copies/{name}/{metric}": x for metric, x in scores.items()}
    return results


def show_worst_texts(run: Run) -> None:
    """Prints the first of the mistakes that the task has listed, if it has."""
    if not (file := run.journal.artifacts / mistakes.FILE).exists():
        return
    with file.open(encoding="utf-8", newline="") as stream:
        rows = [
            [" ".join(x.split())[:_SHOWN_LETTERS] for x in row[1:_SHOWN_COLUMNS]]
            for row in itertools.islice(csv.reader(stream), 1 + _SHOWN_MISTAKES)
        ]
    if rows[1:]:
        terminal.say(f"\nThe worst mistakes, of which {mistakes.FILE} has more:")
        terminal.show_table(rows[0], rows[1:])


def baselines(task: Task, data: Dataset, *splits: str) -> dict[str, float]:
    """Returns a trivial guess's scores on these splits, such as `baseline/test/accuracy`."""
    return {
        f"baseline/{name}/{metric}": float(score)
        for name in splits
        if (split := data.splits[name]) and data.train
        for metric, score in task.baseline(data.sample.train, split).items()
    }


def bag_of_words(assembly: Assembly) -> dict[str, float]:
    """Returns the scores of a linear model of the words, such as `baseline/words/test/accuracy`.

    Like the run's own model, it is fitted on the training split and chosen on the validation split.
    """
    data, blueprint, goal = assembly.data, assembly.blueprint, assembly.goal
    is_known = assembly.task_name in ("classification", "multilabel", "regression")
    if not (blueprint.schema.text and is_known and (data.val or data.test)):
        return {}
    task = blueprint.make_task()

    def merit(model: Callable[[Split], np.ndarray]) -> float:
        scores = _scores(task, _evaluation(task, model, data.val))
        name = goal.monitor if goal.monitor in scores else goal.headline
        return scores[name] * (1 if goal.directions[name] == "max" else -1)

    fits = BagOfWords(data, blueprint.output_size).fits(is_for_amounts=isinstance(task, Regression))
    model = max(fits, key=merit) if data.val else next(fits)
    if data.val:
        facts = blueprint.facts | task.calibrate(_evaluation(task, model, data.val))
        task = replace(blueprint, facts=facts).make_task()
    return {
        f"baseline/words/{name}/{metric}": score
        for name in ("val", "test")
        if (split := data.splits[name])
        for metric, score in _scores(task, _evaluation(task, model, split)).items()
    }


def _evaluation(task: Task, model: Callable[[Split], np.ndarray], split: Split) -> Evaluation:
    """Returns what a built-in task's losses give for the outputs of a model on the host."""
    outputs = (
        (model(split) - task.mean) / task.std if isinstance(task, Regression) else model(split)
    )

    def entries(outputs: jax.Array, labels: jax.Array) -> dict[str, object]:
        batch = {"inputs": outputs, "labels": labels}
        offered = {"model": jnp.asarray, "batch": batch, "training": False, "label_smoothing": 0}
        return dict(task.losses(**{name: offered[name] for name in arguments_of(task)}))

    with on_host():
        found = jax.device_get(jax.jit(entries)(outputs.astype(np.float32), split.labels))
    means = {name: float(np.mean(x)) for name, x in found.items() if isinstance(x, np.ndarray)}
    totals: Arrays = {
        name: x.values.sum(axis=0) for name, x in found.items() if isinstance(x, Total)
    }
    per_example: Arrays = {name: x.values for name, x in found.items() if isinstance(x, PerExample)}
    return Evaluation(split, means, totals, per_example)


def _scores(task: Task, evaluation: Evaluation) -> dict[str, float]:
    scores = evaluation.means | task.scores(evaluation)
    return {name: float(scores[name]) for name in task.directions}
