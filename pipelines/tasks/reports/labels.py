"""The report for multi-label classification: each label's scores."""

from collections.abc import Sequence

import numpy as np

from ropeway.pipelines.reports.formats import as_csv
from ropeway.pipelines.tasks.metrics import Counts
from ropeway.pipelines.tasks.task import Artifacts

_DRAWN = 40


def report(
    run: Artifacts,
    name: str,
    names: Sequence[str],
    counts: Counts,
    average_precisions: np.ndarray,
    thresholds: np.ndarray,
) -> None:
    """Logs a table of all labels, and a chart of the commonest."""
    scores = {"precision": counts.precision, "recall": counts.recall, "f1": counts.f1}
    columns = scores | {
        "average_precision": average_precisions,
        "threshold": thresholds.astype(float),
        "examples": counts.true,
        "predicted": counts.predicted,
    }
    rows = zip(names, *(x.round(6).tolist() for x in columns.values()), strict=True)
    run.text("reports/labels.csv", as_csv(("label", *columns), rows))
    shown = np.argsort(-counts.true, kind="stable")[:_DRAWN]
    with run.figure("reports/labels.png", 7, 1.4 + 0.3 * len(shown)) as drawing:
        axes = drawing.subplots()
        for (score, values), marker in zip(scores.items(), "<>o", strict=True):
            axes.plot(values[shown], range(len(shown)), marker, label=score, clip_on=False)
        axes.set_yticks(
            range(len(shown)), [f"{names[i][:30]} ({counts.true[i]:.0f})" for i in shown]
        )
        axes.set(xlim=(0, 1), ylim=(len(shown) - 0.4, -0.6), xlabel=f"on the {name} split")
        axes.grid(alpha=0.3)
        drawing.legend(loc="outside upper center", ncols=3, frameon=False)
