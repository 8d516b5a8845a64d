"""How a model did on a split: by class, by confusion, and at its worst."""

import numpy as np
from PIL import Image, ImageDraw

from ropeway.pipelines.data.splits import Dataset, Split
from ropeway.pipelines.formats import as_csv
from ropeway.pipelines.stages.reports.canvas import TITLE_HEIGHT, canvas, font
from ropeway.pipelines.stages.reports.sheets import COLUMNS, draw_sheet
from ropeway.pipelines.tracking.run import Run
from ropeway.pipelines.training.metrics import Predictions

_MATRIX_CLASSES = 30
_CELL, _GRID = 36, 440  # pixels, at least
_BLUE = (8, 48, 107)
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
    is_true, is_said = predictions.labels == shown[:, None], predictions.predicted == shown[:, None]
    counts = is_true.astype(np.float32) @ is_said.T
    shares = counts / np.maximum(by_class["examples"][shown, None], 1)
    labels = [names[index].replace("\n", " ") for index in shown]
    margin = 36 + round(max(map(font(12).getlength, labels)))
    cell = max(_CELL, _GRID // len(shown))
    grid, title = cell * len(shown), f"Confusion on the {name} split"
    if len(shown) < len(names):
        title += ", the most confused classes"
    size = margin + grid + 12, TITLE_HEIGHT + grid + margin
    with canvas(run, "reports/confusion.png", title, *size) as (image, pen):
        colours = (255 + shares[..., None] * (np.array(_BLUE) - 255)).astype(np.uint8)
        cells = Image.fromarray(colours).resize((grid, grid), Image.Resampling.NEAREST)
        image.paste(cells, (margin, TITLE_HEIGHT))
        pen.rectangle((margin, TITLE_HEIGHT, margin + grid, TITLE_HEIGHT + grid), outline="grey")
        for row, column in zip(*np.nonzero(counts), strict=True):
            centre = margin + (column + 0.5) * cell, TITLE_HEIGHT + (row + 0.5) * cell
            colour = "white" if shares[row, column] > 0.5 else "black"
            pen.text(centre, f"{counts[row, column]:.0f}", colour, font(11), "mm")
        image.paste(_axis(labels, "true", margin, cell), (0, TITLE_HEIGHT))
        below = _axis(labels, "predicted", margin, cell).rotate(90, expand=True)
        image.paste(below, (margin, TITLE_HEIGHT + grid + 1))


def _axis(labels: list[str], title: str, width: int, cell: int) -> Image.Image:
    """As it stands to the left of the rows."""
    strip = Image.new("RGB", (cell * len(labels), width), "white")
    ImageDraw.Draw(strip).text((strip.width / 2, width - 12), title, "black", font(13), "mm")
    strip = strip.rotate(-90, expand=True)
    for row, label in enumerate(labels):
        ImageDraw.Draw(strip).text((width - 6, (row + 0.5) * cell), label, "black", font(12), "rm")
    return strip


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
