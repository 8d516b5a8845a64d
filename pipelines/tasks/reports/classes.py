"""Reports for classification: scores by class, the confusion matrix and the worst mistakes."""

from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image, ImageDraw

from ropeway.pipelines.data.splits import Split
from ropeway.pipelines.reports.canvas import TITLE_HEIGHT, canvas, font
from ropeway.pipelines.tasks.metrics import Counts
from ropeway.pipelines.tasks.reports import mistakes, scores
from ropeway.pipelines.tasks.reports.sheets import COLUMNS, draw_sheet, field_to_draw
from ropeway.pipelines.tasks.task import Artifacts, Evaluation

_MATRIX_CLASSES = 30
_CELL, _GRID = 36, 440  # the least size of a cell and of the whole matrix, in pixels
_BLUE = (8, 48, 107)
_SHEET_CLASSES = 20
_NAME_LENGTH = 16


def report(
    run: Artifacts, name: str, evaluation: Evaluation, counts: Counts, names: Sequence[str]
) -> None:
    """Logs each class's scores, the confusion matrix and the worst mistakes."""
    columns = {
        "precision": counts.precision,
        "recall": counts.recall,
        "f1": counts.f1,
        "examples": counts.true,
        "predicted": counts.predicted,
    }
    scores.tabulate(run, "class", names, columns)
    short_names = [x if len(x) <= _NAME_LENGTH else f"{x[: _NAME_LENGTH - 1]}…" for x in names]
    _draw_confusion(run, name, evaluation, counts, short_names)
    _draw_reliability(run, name, evaluation, short_names)
    _draw_mistakes(run, evaluation, names if evaluation.split.examples.original else short_names)


def draw_contact_sheet(run: Artifacts, train: Split, names: Sequence[str]) -> None:
    """Logs a sheet with a row of evenly spaced training examples for each of the first classes."""
    cells = []
    for index in np.unique(train.classes)[:_SHEET_CLASSES]:
        members = np.flatnonzero(train.classes == index)
        chosen = members[np.unique(np.linspace(0, len(members) - 1, COLUMNS).astype(int))]
        examples = field_to_draw(train.take(chosen))
        cells.append([(example, names[index][:20]) for example in examples])
    title = "Training examples, as the model is given them"
    draw_sheet(run, "reports/contact_sheet.png", title, cells)


def _draw_reliability(run: Artifacts, name: str, evaluation: Evaluation, names: list[str]) -> None:
    split, found = evaluation.split, evaluation.per_example
    what, given, event = "the predicted class", found["confidence"], found["predicted"]
    if len(names) == 2:
        what, given, event = names[1], np.where(event, given, 1 - given), np.ones_like(event)
    title = f"The probability of {what}, on the {name} split"
    scores.reliability(run, title, given, split.classes == event, split.weights)


def _draw_confusion(
    run: Artifacts, name: str, evaluation: Evaluation, by_class: Counts, names: list[str]
) -> None:
    errors = (by_class.true + by_class.predicted) * (1 - by_class.f1)
    shown = np.sort(np.lexsort((-by_class.true, -errors))[:_MATRIX_CLASSES])
    is_true = evaluation.split.classes == shown[:, None]
    is_predicted = evaluation.per_example["predicted"] == shown[:, None]
    counts = (is_true * evaluation.split.weights).astype(np.float32) @ is_predicted.T
    fractions = counts / np.where(by_class.true > 0, by_class.true, 1)[shown, None]
    labels = [names[index].replace("\n", " ") for index in shown]
    margin = 36 + round(max(map(font(12).getlength, labels)))
    cell = max(_CELL, _GRID // len(shown))
    grid, title = cell * len(shown), f"Confusion on the {name} split"
    if len(shown) < len(names):
        title += ", the most confused classes"
    size = margin + grid + 12, TITLE_HEIGHT + grid + margin
    with canvas(run, "reports/confusion.png", title, *size) as (image, pen):
        colours = (255 + fractions[..., None] * (np.array(_BLUE) - 255)).astype(np.uint8)
        cells = Image.fromarray(colours).resize((grid, grid), Image.Resampling.NEAREST)
        image.paste(cells, (margin, TITLE_HEIGHT))
        pen.rectangle((margin, TITLE_HEIGHT, margin + grid, TITLE_HEIGHT + grid), outline="grey")
        for row, column in zip(*np.nonzero(counts), strict=True):
            centre = margin + (column + 0.5) * cell, TITLE_HEIGHT + (row + 0.5) * cell
            colour = "white" if fractions[row, column] > 0.5 else "black"
            pen.text(centre, f"{counts[row, column]:.0f}", colour, font(11), "mm")
        image.paste(_axis(labels, "true", margin, cell), (0, TITLE_HEIGHT))
        below = _axis(labels, "predicted", margin, cell).rotate(90, expand=True)
        image.paste(below, (margin, TITLE_HEIGHT + grid + 1))


def _axis(labels: list[str], title: str, width: int, cell: int) -> Image.Image:
    """Draws an axis's title and class names, as a strip for the left of the matrix."""
    strip = Image.new("RGB", (cell * len(labels), width), "white")
    ImageDraw.Draw(strip).text((strip.width / 2, width - 12), title, "black", font(13), "mm")
    strip = strip.rotate(-90, expand=True)
    for row, label in enumerate(labels):
        ImageDraw.Draw(strip).text((width - 6, (row + 0.5) * cell), label, "black", font(12), "rm")
    return strip


def _draw_mistakes(run: Artifacts, evaluation: Evaluation, names: Sequence[str]) -> None:
    split, found = evaluation.split, evaluation.per_example
    worst, title = mistakes.worst_of(found["losses"], found["predicted"] != split.classes)
    if split.examples.original:
        columns: dict[str, Callable[[int], object]] = {
            "true": lambda position: names[split.classes[position]],
            "said": lambda position: names[found["predicted"][position]],
            "confidence": lambda position: f"{found['confidence'][position]:.0%}",
        }
        mistakes.report(run, split, worst, title, columns)
        return

    def cell(position: int) -> tuple[np.ndarray, str]:
        truth, guess = names[split.classes[position]], names[found["predicted"][position]]
        caption = f"true {truth}\nsaid {guess} {found['confidence'][position]:.0%}"
        return field_to_draw(split.take(np.array(position))), caption

    cells = list(map(cell, worst))
    rows = [cells[start : start + COLUMNS] for start in range(0, len(cells), COLUMNS)]
    draw_sheet(run, "reports/mistakes.png", title, rows)
