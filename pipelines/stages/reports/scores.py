"""A model's scores on a split, those of a trivial baseline, and its learning curves."""

import csv
import itertools
import math

from ropeway.pipelines.data.leaks import copied
from ropeway.pipelines.data.splits import Dataset
from ropeway.pipelines.reports import terminal
from ropeway.pipelines.reports.charts import COLOURS, Panel, Series, chart
from ropeway.pipelines.tasks.reports import mistakes
from ropeway.pipelines.tasks.task import Task
from ropeway.pipelines.tracking.goal import Goal
from ropeway.pipelines.tracking.run import Run
from ropeway.pipelines.training.evaluation import Scorer
from ropeway.pipelines.training.state import Weights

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


def draw_curves(run: Run, goal: Goal, kept_step: int | None) -> None:
    """Logs a plot of the loss, and beside it the task's first metric that has been logged."""
    history = run.history()
    logged = [
        x for x in (goal.headline, *goal.directions) if history[f"train/{x}"] or history[f"val/{x}"]
    ]

    def panel(metric: str) -> Panel:
        series = [
            Series([*points], [*points.values()], colour, split)
            for split, colour in zip(("train", "val"), COLOURS, strict=False)
            if (points := history[f"{split}/{metric}"])
        ]
        mark = None if kept_step is None else (kept_step, "kept weights")
        return Panel("step", metric, series, mark)

    metrics = list(dict.fromkeys(["loss", *logged]))[:2]
    chart(run, "reports/curves.png", "Learning curves", list(map(panel, metrics)))
