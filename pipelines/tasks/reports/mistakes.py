"""The worst mistakes as a table, for examples that are a table's rows or texts."""

from collections.abc import Callable, Mapping

import numpy as np

from ropeway.pipelines.data.splits import Split
from ropeway.pipelines.reports.canvas import TITLE_HEIGHT, canvas, font
from ropeway.pipelines.reports.formats import as_csv
from ropeway.pipelines.tasks.task import Artifacts

FILE, MOST = "reports/mistakes.csv", 24
_DRAWN_COLUMNS, _LINE = 16, 20  # the most that are drawn, and the height of a row in pixels
_SHORT_CELL, _ALL_CELLS = 28, 180  # letters of a drawn cell, and of those that share a line


def worst_of(errors: np.ndarray, are_wrong: np.ndarray) -> tuple[np.ndarray, str]:
    """Returns the positions of the mistakes with the largest errors, and a title for them."""
    wrong = np.flatnonzero(are_wrong)
    worst = wrong[np.argsort(-errors[wrong], kind="stable")][:MOST]
    title = f"The worst {len(worst)} of {len(wrong):,} mistakes" if len(wrong) else "No mistakes"
    return worst, title


def report(
    run: Artifacts,
    split: Split,
    worst: np.ndarray,
    title: str,
    columns: Mapping[str, Callable[[int], object]],
) -> None:
    """Logs the examples at these positions as the user has them, after the task's own columns."""
    if not (cells := split.examples.original):
        return
    table = [
        [
            split.examples.name(row),
            *(str(cell(position)) for cell in columns.values()),
            *("" if x is None else str(x) for x in cells(row).values()),
        ]
        for position, row in zip(worst, split.rows[worst], strict=True)
    ]
    headings = ["example", *columns, *cells(split.rows[0])]
    run.text(FILE, as_csv(headings, table))
    _draw(run, title, [headings, *table])


def _draw(run: Artifacts, title: str, rows: list[list[str]]) -> None:
    """Draws the first columns of a table whose first row has the headings."""
    whole = [[" ".join(x.split()) for x in column] for column in zip(*rows, strict=True)]
    lengths = [max(map(len, column)) for column in whole[:_DRAWN_COLUMNS]]
    room = _ALL_CELLS
    while room > _SHORT_CELL and np.minimum(lengths, room).sum() > _ALL_CELLS:
        room -= 1
    columns = [[x[:room] for x in column] for column in whole[:_DRAWN_COLUMNS]]
    edges = np.cumsum([12, *(18 + max(map(font(12).getlength, column)) for column in columns)])
    size = max(360, round(edges[-1])), TITLE_HEIGHT + _LINE * len(rows) + 12
    with canvas(run, "reports/mistakes.png", title, *size) as (_, pen):
        pen.line((12, TITLE_HEIGHT + _LINE - 2, edges[-1] - 12, TITLE_HEIGHT + _LINE - 2), "grey")
        for left, column in zip(edges, columns, strict=False):
            for number, text in enumerate(column):
                pen.text((left, TITLE_HEIGHT + number * _LINE), text, "black", font(12), "la")
