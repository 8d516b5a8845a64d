"""Draws examples as a sheet of captioned pictures."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from ropeway.pipelines.data.fields.values import fields_of
from ropeway.pipelines.data.splits import Batch
from ropeway.pipelines.reports.canvas import TITLE_HEIGHT, canvas, font
from ropeway.pipelines.tasks.task import Artifacts

COLUMNS = 8
_CELL, _SIDE, _CAPTION = 144, 120, 28  # pixels


def draw_sheet(
    run: Artifacts, name: str, title: str, rows: Sequence[Sequence[tuple[np.ndarray, str]]]
) -> None:
    """Logs rows of examples, each with its caption."""
    height = TITLE_HEIGHT + len(rows) * (_CAPTION + _CELL)
    with canvas(run, name, title, COLUMNS * _CELL, height) as (sheet, pen):
        for row, cells in enumerate(rows):
            top = TITLE_HEIGHT + row * (_CAPTION + _CELL) + _CAPTION
            for column, (example, caption) in enumerate(cells):
                picture = as_picture(example)
                is_small = max(picture.size) < _SIDE
                method = Image.Resampling.NEAREST if is_small else Image.Resampling.BILINEAR
                left = column * _CELL + (_CELL - _SIDE) // 2
                sheet.paste(picture.resize((_SIDE, _SIDE), method), (left, top))
                above = left + _SIDE / 2, top - 3
                pen.text(above, caption, "black", font(11), "md", align="center")


def field_to_draw(batch: Batch) -> np.ndarray:
    """Returns a batch's inputs or, if they are a dict, the field with the most axes."""
    return max(fields_of(batch["inputs"]).values(), key=np.ndim)


def as_picture(example: np.ndarray) -> Image.Image:
    """Returns an example of any shape as a grey or a colour picture."""
    return Image.fromarray((255 * _intensities(example)).round().astype(np.uint8))


def _intensities(example: np.ndarray) -> np.ndarray:
    """Returns an example as grey [height, width] or colour [height, width, 3], in [0, 1]."""
    values = example.astype(np.float32)
    if values.ndim > 2 and values.shape[2:] != (3,):
        values = values.mean(axis=tuple(range(2, values.ndim)))
    if example.dtype == np.uint8 and values.ndim == 3:
        return values / 255
    return np.atleast_2d((values - values.min()) / (np.ptp(values) or 1))
