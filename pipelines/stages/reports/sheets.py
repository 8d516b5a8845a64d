"""Examples as a sheet of captioned pictures."""

from collections.abc import Sequence

import numpy as np

from ropeway.pipelines.tracking.run import Run

COLUMNS = 8


def draw_sheet(
    run: Run, name: str, title: str, rows: Sequence[Sequence[tuple[np.ndarray, str]]]
) -> None:
    height = max(1, len(rows))
    with run.figure(name, 1.3 * COLUMNS, 1.55 * height + 0.4) as drawing:
        axes = drawing.subplots()  # one for all the pictures, as each costs time
        axes.set(xlim=(0, COLUMNS), ylim=(1.2 * height, 0), title=title)
        axes.set_axis_off()
        for row, cells in enumerate(rows):
            top = 1.2 * row + 0.32
            for left, (example, caption) in enumerate(cells):
                extent = (left + 0.09, left + 0.91, top + 0.82, top)
                axes.imshow(
                    _picture(example),
                    cmap="gray",
                    vmin=0,
                    vmax=1,
                    extent=extent,
                    interpolation="nearest",
                )
                axes.text(left + 0.5, top - 0.03, caption, ha="center", va="bottom", size=7)


def _picture(example: np.ndarray) -> np.ndarray:
    """Any example as grey [height, width] or colour [height, width, 3], in [0, 1]."""
    values = example.astype(np.float32)
    if values.ndim > 2 and values.shape[2:] != (3,):
        values = values.mean(axis=tuple(range(2, values.ndim)))
    if example.dtype == np.uint8 and values.ndim == 3:
        return values / 255
    return np.atleast_2d((values - values.min()) / (np.ptp(values) or 1))
