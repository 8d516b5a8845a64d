"""A Pillow canvas for the pictures of every run, which Matplotlib draws ten times as slowly."""

import functools
import importlib.metadata
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image, ImageDraw, ImageFont

from ropeway.pipelines.reports.formats import Destination

TITLE_HEIGHT = 40


@functools.cache
def font(size: int) -> ImageFont.FreeTypeFont:
    """Returns Matplotlib's font, which covers more alphabets than Pillow's own."""
    file = "matplotlib/mpl-data/fonts/ttf/DejaVuSans.ttf"
    return ImageFont.truetype(
        str(importlib.metadata.distribution("matplotlib").locate_file(file)), size
    )


@contextmanager
def canvas(
    run: Destination, name: str, title: str, width: int, height: int
) -> Iterator[tuple[Image.Image, ImageDraw.ImageDraw]]:
    """Yields a white image with a title, and a pen for it. Logs the image when the block ends."""
    image = Image.new("RGB", (width, height), "white")
    pen = ImageDraw.Draw(image)
    pen.text((width / 2, TITLE_HEIGHT / 2), title, "black", font(16), "mm")
    yield image, pen
    with run.artifact(name) as file:
        image.save(file, compress_level=1)
