"""How good a model is for each class or label, and how far its probabilities can be relied on."""

from collections.abc import Mapping, Sequence

import numpy as np

from ropeway.pipelines.reports.charts import COLOURS, Panel, Series, chart
from ropeway.pipelines.reports.formats import as_csv
from ropeway.pipelines.tasks.task import Artifacts

_BINS = 10
_FILES = {"class": "reports/classes.csv", "label": "reports/labels.csv"}


def tabulate(
    run: Artifacts, what: str, names: Sequence[str], columns: Mapping[str, np.ndarray]
) -> None:
    """Logs a table with a row for each "class" or "label"."""
    rows = zip(names, *(x.round(6).tolist() for x in columns.values()), strict=True)
    run.text(_FILES[what], as_csv((what, *columns), rows))


def reliability(
    run: Artifacts, title: str, given: np.ndarray, happened: np.ndarray, weights: np.ndarray
) -> None:
    """Logs a table and a plot of the probabilities `given`, in bins, beside what `happened`."""
    bins = np.minimum(given * _BINS, _BINS - 1).astype(int)
    totals = np.bincount(bins, weights)
    filled = totals > 0
    said = np.bincount(bins, given * weights)[filled] / totals[filled]
    seen = np.bincount(bins, happened * weights)[filled] / totals[filled]
    sizes = np.bincount(bins)[filled].tolist()
    rows = zip(said.round(6).tolist(), seen.round(6).tolist(), sizes, strict=True)
    run.text("reports/reliability.csv", as_csv(("probability", "frequency", "examples"), rows))

    ideal = Series([0, 100], [0, 100], "lightgrey", "if the probabilities were exact")
    found = Series(
        (100 * said).tolist(),
        (100 * seen).tolist(),
        COLOURS[0],
        "this model, with the number of examples at each point",
        captions=[f"{size:,}" for size in sizes],
    )
    panel = Panel("probability given, in %", "frequency seen, in %", [ideal, found])
    chart(run, "reports/reliability.png", title, [panel])
