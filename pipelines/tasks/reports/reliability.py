"""The reliability plot: how often something happens, against the probability that it was given."""

import numpy as np

from ropeway.pipelines.reports.canvas import TITLE_HEIGHT, canvas, font
from ropeway.pipelines.reports.formats import as_csv
from ropeway.pipelines.tasks.task import Artifacts

_BINS = 10
_SIDE, _MARGIN, _DOT = 400, 60, 4  # in pixels
_BLUE = (31, 119, 180)


def report(
    run: Artifacts, title: str, given: np.ndarray, happened: np.ndarray, weights: np.ndarray
) -> None:
    """Logs a table and a plot of the probabilities `given`, in bins, beside what `happened`."""
    bins = np.minimum(given * _BINS, _BINS - 1).astype(int)
    totals, sizes = np.bincount(bins, weights), np.bincount(bins)
    filled = totals > 0
    said, seen = (
        np.bincount(bins, x * weights)[filled] / totals[filled] for x in (given, happened)
    )
    rows = list(
        zip(said.round(6).tolist(), seen.round(6).tolist(), sizes[filled].tolist(), strict=True)
    )
    run.text("reports/reliability.csv", as_csv(("probability", "frequency", "examples"), rows))

    def place(x: float, y: float) -> tuple[float, float]:
        return _MARGIN + x * _SIDE, TITLE_HEIGHT + _DOT * 4 + (1 - y) * _SIDE

    size = _SIDE + 2 * _MARGIN, TITLE_HEIGHT + _SIDE + _MARGIN + _DOT * 4
    with canvas(run, "reports/reliability.png", title, *size) as (_, pen):
        for tick in np.linspace(0, 1, 6).tolist():
            pen.line([place(tick, 0), place(tick, 1)], "gainsboro")
            pen.line([place(0, tick), place(1, tick)], "gainsboro")
            pen.text(place(tick, -0.02), f"{tick:.0%}", "black", font(12), "ma")
            pen.text(place(-0.02, tick), f"{tick:.0%}", "black", font(12), "rm")
        pen.text(place(0.5, -0.08), "probability given", "black", font(13), "ma")
        pen.text(place(0.02, 0.98), "frequency seen, in so many examples", "black", font(13), "la")
        pen.line([place(0, 0), place(1, 1)], "grey")
        pen.line([place(x, y) for x, y, _ in rows], _BLUE, 2)
        for *point, count in rows:
            x, y = place(*point)
            pen.circle((x, y), _DOT, _BLUE)
            pen.text((x, y - 2 * _DOT), f"{count:,}", _BLUE, font(10), "ms")
