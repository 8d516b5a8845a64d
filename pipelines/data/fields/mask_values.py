"""Reading a mask's values exactly as they are stored: never blended, scaled or colour-managed."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from . import pictures

IGNORED = 255  # the label of a pixel that does not count
WHITE = 255
GREY_STEP = 0x010101  # a colour is the number 0xRRGGBB, so a grey is a multiple of this
_MOST_VALUES, _MOST_JPEG_VALUES = 256, 32
# What a value is: a grey level, an index into a palette, or a colour.
Kind = Literal["grey", "palette", "colour"]


class Contents(NamedTuple):
    """A summary of the values that one mask holds, at its full size."""

    size: tuple[int, int]  # upright height and width
    kind: Kind
    is_jpeg: bool
    has_transparency: bool
    distinct: int  # the number of values. With too many, or with fractions, the lists are empty
    values: list[int]
    colours: list[int]  # each value's colour, if there is a palette
    pixels: list[int]  # each value's number of pixels
    interior: list[int]  # how many of those pixels equal all four of their neighbours


class _Mask(NamedTuple):
    """The pixels of one mask file, and the way in which the file stores them."""

    values: np.ndarray  # [height, width]
    kind: Kind
    palette: np.ndarray | None  # colours [256]
    is_jpeg: bool
    has_transparency: bool


def inspect(path: str, threshold: float | None) -> Contents:
    """Counts the values of a mask."""
    mask = _read(path, threshold)
    x = mask.values
    values, pixels = np.unique(x, return_counts=True)
    facts = (x.shape[0], x.shape[1]), mask.kind, mask.is_jpeg, mask.has_transparency, len(values)
    are_whole = np.isfinite(values).all() and (values == values.round()).all()
    if len(values) > (_MOST_JPEG_VALUES if mask.is_jpeg else _MOST_VALUES) or not are_whole:
        return Contents(*facts, [], [], [], [])
    centre = x[1:-1, 1:-1]
    neighbours = x[:-2, 1:-1], x[2:, 1:-1], x[1:-1, :-2], x[1:-1, 2:]
    inside = centre[np.logical_and.reduce([centre == other for other in neighbours])]
    interior = dict(zip(*np.unique(inside, return_counts=True), strict=True))
    return Contents(
        *facts,
        values.astype(np.int64).tolist(),
        [] if mask.palette is None else mask.palette[values].tolist(),
        pixels.tolist(),
        [int(interior.get(value, 0)) for value in values],
    )


def decode(
    path: str,
    threshold: float | None,
    indices: Mapping[int, int],
    box: pictures.Box,
    size: tuple[int, int],
) -> np.ndarray:
    """Returns a mask as class indices, uint8 [height, width], resized into `box` like its image.

    `indices` gives the class index of each value that the file stores.
    """
    stored = _read(path, threshold).values
    # Each new pixel takes the value under its centre, which is where the image is sampled too.
    rows, columns = (
        (2 * np.arange(new) + 1) * old // (2 * new)
        for old, new in zip(stored.shape, (box.height, box.width), strict=True)
    )
    values, places = np.unique(stored[np.ix_(rows, columns)], return_inverse=True)
    if not indices.keys() >= set(values.tolist()):
        raise pictures.Unreadable("it changed while it was read")
    classes = np.array([indices[value] for value in values.tolist()], np.uint8)
    mask = np.full(size, IGNORED, np.uint8)
    inner = mask[box.top : box.top + box.height, box.left : box.left + box.width]
    inner[:] = classes[places].reshape(inner.shape)
    return mask


def _read(path: str, threshold: float | None) -> _Mask:
    with pictures.opened(path) as stored:
        is_jpeg = stored.format in ("JPEG", "MPO")
        if not is_jpeg and (pages := getattr(stored, "n_frames", 1)) > 1:
            raise pictures.Unreadable(f"it has {pages} pages, and a mask has one")
        image = ImageOps.exif_transpose(stored)
    if image.mode == "P" and threshold is None:
        palette = np.zeros((256, 3), np.uint8)
        entries = np.reshape(image.getpalette() or [], (-1, 3))
        palette[: len(entries)] = entries
        return _Mask(np.asarray(image), "palette", _pack_rgb(palette), is_jpeg, False)
    if image.mode.startswith(("1", "I", "F")) or image.mode == "L":
        values = np.asarray(image.convert("L") if image.mode == "1" else image)
        has_transparency = False
    else:
        values, has_transparency = _without_alpha(image)
    if threshold is not None:
        brightest = values.max(axis=-1) if values.ndim == 3 else values
        values = np.where(brightest >= threshold, np.uint8(WHITE), np.uint8(0))
    if values.ndim == 3:
        return _Mask(_pack_rgb(values), "colour", None, is_jpeg, has_transparency)
    return _Mask(values, "grey", None, is_jpeg, has_transparency)


def _without_alpha(image: Image.Image) -> tuple[np.ndarray, bool]:
    """Returns the colours [height, width, 3], and whether any pixel is transparent.

    Transparent pixels become black.
    """
    rgba = np.asarray(image.convert("RGBA"))
    colours, alpha = rgba[..., :3], rgba[..., 3:]
    if not alpha.any():  # an empty layer, or else a tool that never set the alpha channel
        is_empty = bool((colours == colours[0, 0]).all())
        return np.zeros_like(colours) if is_empty else colours, is_empty
    is_painted = alpha > alpha.max() // 2
    if is_painted.all():
        return colours, False
    colours = colours * is_painted
    # If all the paint is black, like the background, the alpha channel is the mask.
    return colours if colours.any() else np.where(is_painted, np.uint8(WHITE), colours), True


def _pack_rgb(colours: np.ndarray) -> np.ndarray:
    red, green, blue = (colours[..., channel].astype(np.int32) for channel in range(3))
    return red << 16 | green << 8 | blue
