"""Charts, checked by the pixels that they colour."""

import math
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from ropeway.pipelines.reports import charts
from ropeway.pipelines.reports.charts import Panel, Series


def drawn(*series):
    run = SimpleNamespace(artifact=contextmanager(lambda name: iter([Path(name)])))
    charts.chart(run, "chart.png", "A title", [Panel("x", "y", series)])
    return np.asarray(Image.open("chart.png"))


def centre_of(pixels, colour):
    return np.argwhere((pixels == colour).all(axis=2)).mean(axis=0)


@pytest.mark.parametrize(
    ("across", "middle"), [([1, 2, 5], 0.25), ([1e-4, 1e-3, 1], 0.25), (["b", "a", "$c$"], 0.5)]
)
def test_points_lie_in_proportion_on_linear_logarithmic_and_named_axes(across, middle):
    colours = (255, 0, 0), (0, 255, 0), (0, 0, 255)
    points = zip(across, [0.9, 0.6, 0.5], colours, strict=True)
    pixels = drawn(*(Series([x], [y], f"rgb{colour}", scattered=True) for x, y, colour in points))
    first, second, last = (centre_of(pixels, colour) for colour in colours)
    assert (last > first).all()  # lower, and further right
    np.testing.assert_allclose((second - first) / (last - first), [0.75, middle], atol=0.01)


def test_a_caption_stands_above_its_point():
    plain = drawn(Series([1], [1], "red"))
    captioned = drawn(Series([1], [1], "red", captions=["100"]))
    top, left = np.argwhere((plain != captioned).any(axis=2)).mean(axis=0)
    row, column = centre_of(plain, (255, 0, 0))
    assert 5 < row - top < 20 and left == pytest.approx(column, abs=2)


@pytest.mark.parametrize(
    ("values", "labels"),
    [
        ([0, 1687], ["0", "500", "1,000", "1,500"]),
        ([1, 2], ["1", "2"]),
        ([0.9101, 0.9139], ["0.91", "0.911", "0.912", "0.913", "0.914"]),
    ],
)
def test_ticks_are_round_numbers(values, labels):
    assert [*charts._Axis(values).ticks.values()] == labels


@pytest.mark.parametrize(
    "values",
    [[], [0], [3, 3], [math.nan], [1, math.inf, 2], [-1e300, 1e300], [1, 1 + 2e-16, 1e-320]],
)
def test_any_values_can_be_drawn(values):
    assert drawn(Series(range(len(values)), values, "red", "a\nlabel")).min() == 0
