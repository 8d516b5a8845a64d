"""Reports for multi-label classification: scores by label, reliability and the worst mistakes."""

from collections.abc import Sequence
from itertools import compress

import numpy as np

from ropeway.pipelines.tasks.metrics import Counts
from ropeway.pipelines.tasks.reports import mistakes, scores
from ropeway.pipelines.tasks.task import Artifacts, Evaluation

_DRAWN = 40


def report(
    run: Artifacts,
    name: str,
    evaluation: Evaluation,
    names: Sequence[str],
    counts: Counts,
    average_precisions: np.ndarray,
    thresholds: np.ndarray,
) -> None:
    """Logs a table of all labels, a chart of the commonest, the reliability and the mistakes."""
    drawn = {"precision": counts.precision, "recall": counts.recall, "f1": counts.f1}
    columns = drawn | {
        "average_precision": average_precisions,
        "threshold": thresholds.astype(float),
        "examples": counts.true,
        "predicted": counts.predicted,
    }
    scores.tabulate(run, "label", names, columns)
    _draw_scores(run, name, names, counts, drawn)
    split = evaluation.split
    true, found = split.labels > 0, evaluation.per_example["probabilities"]
    title = f"The probabilities of all labels, on the {name} split"
    scores.reliability(run, title, found.ravel(), true.ravel(), split.weights.repeat(len(names)))
    said = found >= thresholds
    worst, title = mistakes.worst_of(np.abs(true - found).sum(axis=1), (true != said).any(axis=1))
    listed = {
        "true": lambda position: ", ".join(compress(names, true[position])),
        "said": lambda position: ", ".join(compress(names, said[position])),
    }
    mistakes.report(run, split, worst, title, listed)


def _draw_scores(
    run: Artifacts, name: str, names: Sequence[str], counts: Counts, drawn: dict[str, np.ndarray]
) -> None:
    shown = np.argsort(-counts.true, kind="stable")[:_DRAWN]
    with run.figure("reports/labels.png", 7, 1.4 + 0.3 * len(shown)) as drawing:
        axes = drawing.subplots()
        for (score, values), marker in zip(drawn.items(), "<>o", strict=True):
            axes.plot(values[shown], range(len(shown)), marker, label=score, clip_on=False)
        ticks = [f"{names[index][:30]} ({counts.true[index]:.0f})" for index in shown]
        axes.set_yticks(range(len(shown)), ticks)
        axes.set(xlim=(0, 1), ylim=(len(shown) - 0.4, -0.6), xlabel=f"on the {name} split")
        axes.grid(alpha=0.3)
        drawing.legend(loc="outside upper center", ncols=3, frameon=False)
