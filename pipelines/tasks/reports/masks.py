"""Reports for segmentation: scores by class, and masks laid over their images."""

import colorsys
from collections.abc import Sequence

import numpy as np
from PIL import Image

from ropeway.pipelines.data.splits import Split
from ropeway.pipelines.reports.canvas import TITLE_HEIGHT, canvas, font
from ropeway.pipelines.tasks.metrics import Counts
from ropeway.pipelines.tasks.reports import scores
from ropeway.pipelines.tasks.reports.sheets import as_picture, field_to_draw
from ropeway.pipelines.tasks.task import Artifacts

_EXAMPLES, _NAMED_CLASSES = 6, 24
_SIDE, _GAP, _MARGIN, _LEGEND_ROW, _LEGEND_COLUMN = 176, 8, 76, 22, 130  # pixels
_OPACITY = 0.45
_WRONG = (255, 0, 0)


def tabulate(run: Artifacts, names: Sequence[str], counts: Counts) -> None:
    """Logs each class's scores."""
    columns = {
        "iou": counts.iou,
        "dice": counts.f1,
        "precision": counts.precision,
        "recall": counts.recall,
        "pixels": counts.true.astype(int),
        "predicted": counts.predicted.astype(int),
    }
    scores.tabulate(run, "class", names, columns)


def sample_of(split: Split) -> Split:
    """Returns as many evenly spaced examples as a sheet of overlays holds."""
    return split.select(np.unique(np.linspace(0, len(split) - 1, _EXAMPLES).astype(int)))


def draw_overlays(
    run: Artifacts,
    name: str,
    split: Split,
    values: np.ndarray,
    names: Sequence[str],
    predicted: np.ndarray | None = None,
) -> None:
    """Logs a sheet with a column for each example: its image, true mask and any predicted mask."""
    batch = split.take(np.arange(len(split)))
    matches = batch["labels"][..., None] == values
    truth, counted = matches.argmax(axis=-1), matches.any(axis=-1)
    # Steps of the golden angle keep neighbouring classes apart in hue.
    hues = (0.6 + 0.382 * np.arange(len(names))) % 1
    colours = 255 * np.array([colorsys.hsv_to_rgb(hue, 0.9, 1) for hue in hues])
    size = truth.shape[:0:-1]  # (width, height), as Pillow takes it
    resized = [as_picture(x).convert("RGB").resize(size) for x in field_to_draw(batch)]
    images = np.stack(list(map(np.asarray, resized)))

    def over(colour: np.ndarray, where: np.ndarray, opacity: float = _OPACITY) -> np.ndarray:
        return np.where(where[..., None], images + opacity * (colour - images), images)

    rows = {"image": images, "true": over(colours[truth], counted)}
    if predicted is not None:
        rows["predicted"] = over(colours[predicted], np.ones_like(counted))
        rows["wrong"] = over(np.array(_WRONG), counted & (predicted != truth), 0.8)

    step, named = _SIDE + _GAP, names[:_NAMED_CLASSES]
    width, bottom = _MARGIN + max(len(split), 3) * step, TITLE_HEIGHT + len(rows) * step
    across = (width - _MARGIN) // _LEGEND_COLUMN
    height = bottom + -(-len(named) // across) * _LEGEND_ROW + _GAP
    wide, tall = (max(1, round(side * _SIDE / max(size))) for side in size)
    title = f"Masks of {len(split)} {name} examples"
    with canvas(run, "reports/overlays.png", title, width, height) as (sheet, pen):
        for row, (heading, pictures) in enumerate(rows.items()):
            top = TITLE_HEIGHT + row * step
            pen.text((_MARGIN - _GAP, top + tall / 2), heading, "black", font(13), "rm")
            for column, pixels in enumerate(pictures.astype(np.uint8)):
                picture = Image.fromarray(pixels).resize((wide, tall), Image.Resampling.NEAREST)
                sheet.paste(picture, (_MARGIN + column * step, top))
        for index, label in enumerate(named):
            row, column = divmod(index, across)
            left, top = _MARGIN + column * _LEGEND_COLUMN, bottom + row * _LEGEND_ROW
            pen.rectangle((left, top, left + 14, top + 14), tuple(map(int, colours[index])))
            pen.text((left + 20, top + 7), label[:14], "black", font(12), "lm")
