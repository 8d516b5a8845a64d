"""Charts of lines and points, drawn with Pillow, as Matplotlib would outlast a short trial."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from ropeway.pipelines.reports.canvas import TITLE_HEIGHT, canvas, font
from ropeway.pipelines.reports.formats import Destination

COLOURS = "#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd"
_WIDTH, _HEIGHT = 400, 280  # of the area inside the axes, in pixels
_LEFT, _RIGHT, _TOP, _BOTTOM, _LINE = 70, 24, 22, 48, 18
_FINE = 2  # lines are drawn so many times as large and then reduced, which smooths them
_MARKED_POINTS = 50
_LOG_SPAN = 20  # an axis may be logarithmic if its largest value is this many times its smallest


@dataclass(frozen=True)
class Series:
    """Points, which are joined by a line unless they are `scattered`."""

    x: Sequence[float] | Sequence[str]
    y: Sequence[float]
    colour: str
    label: str = ""
    scattered: bool = False
    captions: Sequence[str] = ()  # written above the points


@dataclass(frozen=True)
class Panel:
    """One pair of axes. Later series lie on top of earlier ones."""

    x_label: str
    y_label: str
    series: Sequence[Series]
    mark: tuple[float, str] | None = None  # a vertical line, and its label


class _Axis:
    """Places values between 0 and 1, and chooses the ticks, by their place."""

    def __init__(self, values: Sequence[Any], *, may_be_log: bool = False) -> None:
        self._names = [*dict.fromkeys(x for x in values if isinstance(x, str))]
        finite = [x for x in values if not self._names and math.isfinite(x)]
        low, high = min(finite, default=0), max(finite, default=0)
        self._is_log = may_be_log and low > 0 and high >= _LOG_SPAN * low
        ends = self._scaled([self._names[0], self._names[-1]] if self._names else [low, high])
        margin = 0.5 if self._names else 0.05 * (np.ptp(ends) or abs(ends[0]) or 1)
        self._low, self._high = ends[0] - margin, ends[1] + margin
        ticks: list[Any] = self._names
        if self._is_log:
            powers = range(math.ceil(self._low), math.floor(self._high) + 1)
            ticks = [10.0**n for n in powers[:: 1 + len(powers) // 8]]
        elif not self._names:
            ticks = _round_numbers(self._low, self._high, all(x == int(x) for x in finite))
        self.ticks = {at: _label(x) for at, x in zip(self.places(ticks), ticks, strict=True)}

    def places(self, values: Sequence[float | str]) -> np.ndarray:
        return (self._scaled(values) - self._low) / (self._high - self._low)

    def _scaled(self, values: Sequence[Any]) -> np.ndarray:
        numbers = np.array([*map(self._names.index, values)] if self._names else values, float)
        return np.log10(numbers) if self._is_log else numbers


def _round_numbers(low: float, high: float, are_whole: bool) -> list[float]:
    least = max((high - low) / 7, float(are_whole))
    step = next(x for n in (1, 2, 5, 10) if (x := n * 10 ** math.floor(math.log10(least))) >= least)
    return [n * step for n in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _label(tick: float | str) -> str:
    return tick if isinstance(tick, str) else f"{tick:,.7g}"


def chart(run: Destination, name: str, title: str, panels: Sequence[Panel]) -> None:
    """Logs panels side by side, above a legend of all their labels."""
    legend = {x.label: x.colour for panel in panels for x in panel.series if x.label}
    legend |= {panel.mark[1]: "grey" for panel in panels if panel.mark}
    step, bottom = _LEFT + _WIDTH + _RIGHT, TITLE_HEIGHT + _TOP + _HEIGHT + _BOTTOM
    size = step * len(panels), bottom + _LINE * len(legend) + 8
    with canvas(run, name, title, *size) as (image, pen):
        for index, panel in enumerate(panels):
            _draw_panel(image, pen, panel, index * step + _LEFT, TITLE_HEIGHT + _TOP)
        for index, (label, colour) in enumerate(legend.items()):
            y = bottom + _LINE * (index + 0.5)
            pen.line((_LEFT, y, _LEFT + 20, y), colour, 3)
            pen.text((_LEFT + 28, y), " ".join(label.split()), "black", font(12), "lm")


def _draw_panel(
    image: Image.Image, pen: ImageDraw.ImageDraw, panel: Panel, left: int, top: int
) -> None:
    across = _Axis(
        [*(x for each in panel.series for x in each.x), *(panel.mark or ())[:1]],
        may_be_log=all(each.scattered for each in panel.series),
    )
    up = _Axis([y for each in panel.series for y in each.y])
    image.paste(_plot(panel, across, up).reduce(_FINE), (left, top))
    bottom, room = top + _HEIGHT, _WIDTH / max(len(across.ticks), 1)
    pen.line((left, top, left, bottom, left + _WIDTH, bottom), "black")
    for at, label in across.ticks.items():
        shown = " ".join(label.split())
        while font(11).getlength(shown) > room and len(shown) > 2:  # names often differ at the end
            shown = f"…{shown[2:]}"
        pen.text((left + at * _WIDTH, bottom + 5), shown, "black", font(11), "ma")
    for at, label in up.ticks.items():
        pen.text((left - 6, bottom - at * _HEIGHT), label, "black", font(11), "rm")
    for series in panel.series:
        points = zip(across.places(series.x), up.places(series.y), series.captions, strict=False)
        for x, y, caption in points:
            above = left + x * _WIDTH, bottom - y * _HEIGHT - 7
            pen.text(above, caption, series.colour, font(10), "ms")
    pen.text((left + _WIDTH / 2, bottom + 24), panel.x_label, "black", font(13), "ma")
    pen.text((left, top - 5), panel.y_label, "black", font(13), "ld")


def _plot(panel: Panel, across: _Axis, up: _Axis) -> Image.Image:
    width, height = _FINE * _WIDTH, _FINE * _HEIGHT
    pen = ImageDraw.Draw(plot := Image.new("RGB", (width, height), "white"))
    for at in across.ticks:
        pen.line((at * width, 0, at * width, height), "#e8e8e8", _FINE)
    for at in up.ticks:
        pen.line((0, (1 - at) * height, width, (1 - at) * height), "#e8e8e8", _FINE)
    for at in across.places(panel.mark[:1]) if panel.mark else ():
        pen.line((at * width, 0, at * width, height), "grey", _FINE)
    for series in panel.series:
        points = np.stack([across.places(series.x) * width, (1 - up.places(series.y)) * height], 1)
        points = points[np.isfinite(points).all(axis=1)]
        if not series.scattered:
            pen.line(points.ravel().tolist(), series.colour, 2 * _FINE)
        for point in points.tolist() if series.scattered or len(points) <= _MARKED_POINTS else ():
            pen.circle(point, (4 if series.scattered else 3) * _FINE, series.colour)
    return plot
