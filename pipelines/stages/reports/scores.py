"""How a model did on a split: by class, by confusion, and at its worst."""

import math
from typing import Any

import numpy as np

from ropeway.pipelines.data.splits import Dataset, Split
from ropeway.pipelines.formats import as_csv
from ropeway.pipelines.tracking.run import Run
from ropeway.pipelines.training.metrics import Predictions

_MATRIX_CLASSES = 30
_SHEET_COLUMNS, _SHEET_ROWS = 8, 3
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
    worst = wrong[np.argsort(-predictions.losses[wrong], kind="stable")][
        : _SHEET_COLUMNS * _SHEET_ROWS
    ]
    rows = max(1, math.ceil(len(worst) / _SHEET_COLUMNS))
    with run.figure("reports/mistakes.png", 1.3 * _SHEET_COLUMNS, 1.55 * rows + 0.4) as drawing:
        axes = drawing.subplots()  # one for all the pictures, as each costs time
        axes.set(xlim=(0, _SHEET_COLUMNS), ylim=(1.2 * rows, 0))
        axes.set_axis_off()
        axes.set_title(
            f"The worst {len(worst)} of {len(wrong):,} mistakes" if len(wrong) else "No mistakes"
        )
        for place, position in enumerate(worst):
            row, left = divmod(place, _SHEET_COLUMNS)
            top = 1.2 * row + 0.32
            picture = _picture(split.take(np.array(position))["inputs"])
            extent = (left + 0.09, left + 0.91, top + 0.82, top)
            axes.imshow(
                picture, cmap="gray", vmin=0, vmax=1, extent=extent, interpolation="nearest"
            )
            guess = predictions.predicted[position]
            caption = (
                f"true {names[predictions.labels[position]]}\n"
                f"said {names[guess]} {predictions.probabilities[position, guess]:.0%}"
            )
            axes.text(left + 0.5, top - 0.03, caption, ha="center", va="bottom", size=7)


def _picture(example: np.ndarray) -> np.ndarray:
    """Any example as grey [height, width] or colour [height, width, 3], in [0, 1]."""
    values = example.astype(np.float32)
    if values.ndim > 2 and values.shape[2:] != (3,):
        values = values.mean(axis=tuple(range(2, values.ndim)))
    return np.atleast_2d((values - values.min()) / (np.ptp(values) or 1))
