"""How a model did on a split: by class, by confusion, and at its worst."""

from typing import Any

import numpy as np

from ropeway.pipelines.data.splits import Dataset, Split
from ropeway.pipelines.formats import as_csv
from ropeway.pipelines.stages.reports.sheets import COLUMNS, draw_sheet
from ropeway.pipelines.tracking.run import Run
from ropeway.pipelines.training.metrics import Predictions

_MATRIX_CLASSES = 30
_SHEET_ROWS = 3
_NAME_LENGTH = 16


def report_split(
    run: Run, name: str, data: Dataset, predictions: Predictions, scores: dict[str, float]
) -> dict[str, float]:
    """Log the reports, and return the scores under their metrics' names."""
    class_names = data.source.class_names
    columns = {key: np.round(values, 6).tolist() for key, values in predictions.per_class.items()}
    rows = zip(class_names, *columns.values(), strict=True)
    run.text("reports/classes.csv", as_csv(("class", *columns), rows))
    short_names = [
        x if len(x) <= _NAME_LENGTH else f"{x[: _NAME_LENGTH - 1]}…" for x in class_names
    ]
    _draw_confusion(run, name, predictions, short_names)
    _draw_mistakes(run, data.splits[name], predictions, short_names)
    scores = scores | {"examples": float(len(predictions.labels))}
    return {f"{name}/{metric}": score for metric, score in scores.items()}


def _draw_confusion(run: Run, name: str, predictions: Predictions, names: list[str]) -> None:
    by_class = predictions.per_class
    errors = (by_class["examples"] + by_class["predicted"]) * (1 - by_class["f1"])
    shown = np.sort(np.lexsort((-by_class["examples"], -errors))[:_MATRIX_CLASSES])
    counts = (predictions.labels == shown[:, None]).astype(np.float32) @ (
        predictions.predicted[:, None] == shown
    )
    shares = counts / np.maximum(by_class["examples"][shown, None], 1)
    side = 3 + 0.3 * len(shown)
    with run.figure("reports/confusion.png", side, side) as drawing:
        axes = drawing.subplots()
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
        for row, column in zip(*np.nonzero(counts), strict=True):
            colour = "white" if shares[row, column] > 0.5 else "black"
            text = f"{counts[row, column]:.0f}"
            axes.text(
                column, row, text, ha="center", va="center", color=colour, size=8, in_layout=False
            )
        labels = [names[index] for index in shown]
        slanted: dict[str, Any] = (
            {"rotation": 45, "ha": "right"} if max(map(len, labels)) > 3 else {}
        )
        axes.set_xticks(range(len(shown)), labels, **slanted)
        axes.set_yticks(range(len(shown)), labels)
        part = f", the {len(shown)} most confused classes" if len(shown) < len(names) else ""
        axes.set(xlabel="predicted", ylabel="true", title=f"Confusion on the {name} split{part}")


def _draw_mistakes(run: Run, split: Split, predictions: Predictions, names: list[str]) -> None:
    wrong = np.flatnonzero(predictions.predicted != predictions.labels)
    worst = wrong[np.argsort(-predictions.losses[wrong], kind="stable")][: COLUMNS * _SHEET_ROWS]

    def cell(position: int) -> tuple[np.ndarray, str]:
        truth, guess = predictions.labels[position], predictions.predicted[position]
        caption = (
            f"true {names[truth]}\nsaid {names[guess]} "
            f"{predictions.probabilities[position, guess]:.0%}"
        )
        return split.take(np.array(position))["inputs"], caption

    rows = [
        list(map(cell, worst[start : start + COLUMNS])) for start in range(0, len(worst), COLUMNS)
    ]
    title = f"The worst {len(worst)} of {len(wrong):,} mistakes" if len(wrong) else "No mistakes"
    draw_sheet(run, "reports/mistakes.png", title, rows)
