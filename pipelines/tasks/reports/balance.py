"""The report of how often each class or label occurs in each split."""

from collections.abc import Mapping, Sequence

import numpy as np

from ropeway.pipelines.reports.formats import report_table
from ropeway.pipelines.tasks.task import Artifacts

_DRAWN = 50
_FILES = {"class": "classes", "label": "labels"}


def report(
    run: Artifacts, what: str, names: Sequence[str], sizes: Mapping[str, np.ndarray], unit: str
) -> dict[str, float]:
    """Logs a table and a chart of `sizes`, which holds each split's count for every name.

    Returns `imbalance`, the ratio of the largest count to the smallest in the training split.
    """
    rows = list(zip(names, *(x.tolist() for x in sizes.values()), strict=True))
    report_table(run, _FILES[what], (what, *sizes), rows)
    largest = np.argsort(-sizes["train"], kind="stable")[:_DRAWN]
    with run.figure("reports/balance.png", 7, 1.2 + 0.2 * len(largest)) as drawing:
        axes, left = drawing.subplots(), np.zeros(len(largest))
        for split, x in sizes.items():
            axes.barh(range(len(largest)), x[largest], left=left, label=split)
            left += x[largest]
        axes.set_yticks(range(len(largest)), [names[index][:30] for index in largest])
        axes.set(xlabel=unit, ylim=(len(largest) - 0.4, -0.6))
        drawing.legend(loc="outside upper center", ncols=3, frameon=False)
    return {"imbalance": float(sizes["train"].max() / max(sizes["train"].min(), 1))}
