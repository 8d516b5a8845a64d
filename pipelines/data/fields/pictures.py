"""Decoding an image file as a viewer shows it, whatever the camera, scanner or export tool did."""

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal, NamedTuple

import numpy as np
from PIL import Image, ImageCms, ImageOps

from .resizing import Resizing

MAX_PIXELS = 120_000_000
FULL_DEPTH = 16
# HEIC is here so that it is reported as unreadable, not passed over.
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".heic", ".heif"),
)
# EPS is left out, because decoding it runs the PostScript program in the file.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM", "JPEG2000")
_GREY_MODES = ("1", "L", "LA", "I", "F")
_LIGHT_INK = 224  # a drawing lighter than this would vanish on white
_ORIENTATION = 0x0112
_WHITES = (1, 255, 65535)
_NO_DATA = 1e30  # satellite images mark pixels without data with float32's extremes
Fit = Literal["pad", "stretch", "crop"]  # how an image is brought to another shape
Levels = tuple[float, float]  # the values of black and white

warnings.filterwarnings("ignore", module=r"PIL\.")  # this module's own errors cover them


class Unreadable(Exception):
    """The error for an image file that cannot be used. Its message gives the reason."""


@dataclass(frozen=True)
class ImageFormat:
    """The size and channels that images are decoded to, and how other shapes are fitted."""

    height: int
    width: int
    channels: int  # 1 or 3
    fit: Fit
    levels: Levels | None = None  # for files that state no scale. None guesses it for each file
    published: Resizing | None = None  # how pretrained weights want it, in place of `fit`
    bit_depth: int = FULL_DEPTH  # how many bits the values in a 16-bit file use


class Box(NamedTuple):
    """The rectangle that an image covers once it is fitted to a format. The rest is padding."""

    top: int
    left: int
    height: int
    width: int


def describe(path: str) -> tuple[int, int, bool] | None:
    """Returns an image's upright height and width and whether it is grey, from its header.

    An unreadable file gives None.
    """
    with suppress(Exception), _open(path) as image:
        return *_upright_size(image), image.mode.partition(";")[0] in _GREY_MODES
    return None


def value_range(path: str) -> Levels | None:
    """Returns the least and the greatest value of an image of floats or of 32-bit integers."""
    with opened(path) as image:
        values = np.asarray(image, np.float32) if image.mode in ("F", "I") else np.zeros(0)
    values = values[np.abs(values) < _NO_DATA]
    return (float(values.min()), float(values.max())) if values.size else None


def brightest_of_16_bits(path: str) -> int | None:
    """Returns the greatest value of a 16-bit image, and None for any other image."""
    with opened(path) as image:
        if _loses_low_bits(image):
            return int(np.asarray(image.convert("RGB")).max()) * 256 + 255
        return int(np.asarray(image).max()) if _is_grey_of_16_bits(image) else None


def _is_grey_of_16_bits(image: Image.Image) -> bool:
    # Pillow widens the 16 bits of a PGM file to 32.
    return image.mode.startswith("I;") or (image.format, image.mode) == ("PPM", "I")


def _loses_low_bits(image: Image.Image) -> bool:
    """Returns whether a file has several channels of 16 bits, of which Pillow reads the upper 8."""
    layouts = str(getattr(image, "tile", ""))
    return len(image.getbands()) > 1 and bool(re.search(r";16[BLN]", layouts))


def levels_for(low: float, high: float) -> Levels:
    """Returns the black and white levels for a range of values.

    They are a usual scale, such as 0 to 1, if the range suits one, and otherwise follow the range.
    """
    black = low if low < -0.05 * high else 0.0
    usual = [white for white in _WHITES if white / 4 <= high <= 1.05 * white and not black]
    if usual:
        return black, float(usual[0])
    return black, high if high > black else black + 1


def _upright_size(image: Image.Image) -> tuple[int, int]:
    """Returns the height and width after any EXIF rotation, which Pillow applies only to a TIFF."""
    is_sideways = 5 <= image.getexif().get(_ORIENTATION, 1) <= 8 and image.format != "TIFF"
    return image.size if is_sideways else image.size[::-1]


def geometry(path: str, image_format: ImageFormat) -> tuple[tuple[int, int], Box, bool]:
    """Returns an image's upright size, where `decode` puts it, and whether EXIF turns it."""
    with opened(path) as image:
        size, is_turned = _upright_size(image), 2 <= image.getexif().get(_ORIENTATION, 1) <= 8
        _draft(image, image_format)  # this rounds the sides, and can move the padding by a pixel
        return size, covered(*_upright_size(image), image_format), is_turned


def decode(path: str | IO[bytes], image_format: ImageFormat) -> np.ndarray:
    """Returns an image file's pixels, as uint8 [height, width, channels]."""
    with opened(path) as stored:
        _draft(stored, image_format)
        depth = image_format.bit_depth
        if depth < FULL_DEPTH and _loses_low_bits(stored):
            raise Unreadable(f"its {depth}-bit colours must be saved with 8 bits, and not 16")
        levels = (0, 2**depth - 1) if _is_grey_of_16_bits(stored) else image_format.levels
        image = _as_seen(ImageOps.exif_transpose(stored), levels)
        image = image.convert("L" if image_format.channels == 1 else "RGB")
    if image_format.published:
        image = image_format.published(image, image_format.height, image_format.width)
    elif image.size != (image_format.width, image_format.height):
        image = _resized(image, image_format)
    return np.asarray(image).reshape(image_format.height, image_format.width, image_format.channels)


@contextmanager
def opened(path: str | IO[bytes]) -> Iterator[Image.Image]:
    """Opens an image, and turns whatever goes wrong while it is read into `Unreadable`."""
    try:
        # Pillow gets a stream. Given a name, it maps a raw TIFF, and scrambles a rotated one.
        with (
            Path(path).open("rb") if isinstance(path, str) else nullcontext(path) as stream,
            _open(stream) as image,
        ):
            yield image
    except Unreadable:
        raise
    except Image.UnidentifiedImageError as error:
        raise Unreadable("it is not an image in a format that can be read") from error
    except Exception as error:  # Pillow's decoders raise errors of nearly every type
        raise Unreadable(getattr(error, "strerror", None) or f"it is damaged ({error})") from error


def _draft(image: Image.Image, image_format: ImageFormat) -> None:
    """Lets a JPEG be decoded at a reduced size, which is faster."""
    image.draft(None, (2 * max(image_format.height, image_format.width),) * 2)


def _open(path: str | IO[bytes]) -> Image.Image:
    too_large = Unreadable(f"it has over {MAX_PIXELS:,} pixels")
    try:
        image = Image.open(path, formats=_FORMATS)
    except Image.DecompressionBombError as error:
        raise too_large from error
    if image.width * image.height > MAX_PIXELS:
        image.close()
        raise too_large
    return image


def _as_seen(image: Image.Image, levels: Levels | None) -> Image.Image:
    """Scales an image to 8 bits, applies its colour profile, and fills in any transparency."""
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255
        values = np.nan_to_num(np.asarray(image, np.float32))
        whites = _WHITES if image.mode == "F" else _WHITES[1:]
        own_white = next((level for level in whites if values.max() <= 1.5 * level), values.max())
        black, white = levels or (0, own_white)
        values = (values.clip(black, white) - black) * (255 / (white - black))
        return Image.fromarray(values.round().astype(np.uint8))
    if (profile := image.info.get("icc_profile")) and image.mode in ("RGB", "RGBA", "CMYK"):
        with suppress(ImageCms.PyCMSError, OSError):  # a viewer ignores a broken profile too
            embedded = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            screen, mode = ImageCms.createProfile("sRGB"), image.mode.replace("CMYK", "RGB")
            image = ImageCms.profileToProfile(image, embedded, screen, outputMode=mode) or image
    if not image.has_transparency_data:
        return image
    image = image.convert("RGBA")
    ink, alpha = np.asarray(image.convert("LA"), np.float32).reshape(-1, 2).T
    is_light = ink @ alpha > _LIGHT_INK * alpha.sum()
    background = Image.new("RGBA", image.size, "black" if is_light else "white")
    return Image.alpha_composite(background, image)


def covered(height: int, width: int, image_format: ImageFormat) -> Box:
    """Returns where an image of this size lies once it is fitted to a format."""
    rows, columns = image_format.height, image_format.width
    if image_format.fit != "pad":
        return Box(0, 0, rows, columns)
    scale = min(columns / width, rows / height)
    height, width = max(1, round(height * scale)), max(1, round(width * scale))
    return Box((rows - height) // 2, (columns - width) // 2, height, width)


def _resized(image: Image.Image, image_format: ImageFormat) -> Image.Image:
    size, method = (image_format.width, image_format.height), Image.Resampling.BILINEAR
    if image_format.fit == "crop":
        return ImageOps.fit(image, size, method)
    box = covered(image.height, image.width, image_format)
    padded = Image.new(image.mode, size)
    padded.paste(image.resize((box.width, box.height), method), (box.left, box.top))
    return padded
