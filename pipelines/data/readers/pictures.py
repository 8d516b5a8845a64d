"""An image file as a person sees it, whatever the camera, scanner or export tool did.

Every logged model carries a copy of this file, so it imports nothing of Ropeway's.
"""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import Image, ImageCms, ImageOps

if TYPE_CHECKING:
    from ropeway.pipelines.data.source import Fit

MAX_PIXELS = 120_000_000
# HEIC is here so that it is reported as unreadable, not passed over.
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".heic", ".heif"),
)
# Not EPS, which is a program.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM", "JPEG2000")
_GREY_MODES = ("1", "L", "LA", "I", "F")
_LIGHT_INK = 224  # a drawing lighter than this would vanish on white
_ORIENTATION = 0x0112

warnings.filterwarnings("ignore", module=r"PIL\.")  # our own limit and errors speak for it


class Unreadable(Exception):
    pass


@dataclass(frozen=True)
class Layout:
    height: int
    width: int
    channels: int  # 1 or 3
    fit: "Fit"


class Box(NamedTuple):
    """The pixels of a layout that an image covers. The rest is padding."""

    top: int
    left: int
    height: int
    width: int


def describe(path: str) -> tuple[int, int, bool] | None:
    """Its upright height and width, and whether it is grey, from the header alone."""
    with suppress(Exception), _open(path) as image:
        is_sideways = image.getexif().get(_ORIENTATION, 1) > 4
        height, width = image.size if is_sideways else image.size[::-1]
        return height, width, image.mode.partition(";")[0] in _GREY_MODES
    return None


def geometry(path: str, layout: Layout) -> tuple[tuple[int, int], Box, bool]:
    """An image's upright height and width, where `decode` puts it, and whether EXIF turns it."""
    with opened(path) as image:
        orientation = image.getexif().get(_ORIENTATION, 1)
        # Pillow gives a TIFF's size upright, and any other format's as it is stored.
        is_sideways = 5 <= orientation <= 8 and image.format != "TIFF"

        def upright() -> tuple[int, int]:
            return image.size if is_sideways else image.size[::-1]

        size = upright()
        _draft(image, layout)  # which rounds the sides, and can move the padding by a pixel
        return size, _box(*upright(), layout), 2 <= orientation <= 8


def decode(path: str | IO[bytes], layout: Layout) -> np.ndarray:
    """An image file's pixels, as uint8 [height, width, channels]."""
    with opened(path) as stored:
        _draft(stored, layout)
        image = _as_seen(ImageOps.exif_transpose(stored)).convert(
            "L" if layout.channels == 1 else "RGB"
        )
    if image.size != (layout.width, layout.height):
        image = _fitted(image, layout)
    return np.asarray(image).reshape(layout.height, layout.width, layout.channels)


@contextmanager
def opened(path: str | IO[bytes]) -> Iterator[Image.Image]:
    """Opens an image, and turns whatever goes wrong while it is read into `Unreadable`."""
    try:
        # From a stream: given a name, Pillow maps a raw TIFF, and scrambles one that is sideways.
        with (
            Path(path).open("rb") if isinstance(path, str) else nullcontext(path) as stream,
            _open(stream) as image,
        ):
            yield image
    except Unreadable:
        raise
    except Image.UnidentifiedImageError as error:
        raise Unreadable("it is not an image in a format that can be read") from error
    except Exception as error:  # Pillow's decoders raise nearly every kind
        raise Unreadable(getattr(error, "strerror", None) or f"it is damaged ({error})") from error


def _draft(image: Image.Image, layout: Layout) -> None:
    """Lets a JPEG shrink as it decodes."""
    image.draft(None, (2 * max(layout.height, layout.width),) * 2)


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


def _as_seen(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255
        values = np.nan_to_num(np.asarray(image, np.float32))
        whites = [1, 255, 65535] if image.mode == "F" else [255, 65535]
        if image.mode != "F" and (";" in image.mode or image.format == "PPM"):
            whites = [65535]  # the file says that it has 16 bits
        white = next((level for level in whites if values.max() <= 1.5 * level), values.max())
        return Image.fromarray((values * (255 / white)).clip(0, 255).round().astype(np.uint8))
    if (profile := image.info.get("icc_profile")) and image.mode in ("RGB", "RGBA", "CMYK"):
        with suppress(ImageCms.PyCMSError, OSError):  # a viewer ignores a broken profile too
            own = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            screen, mode = ImageCms.createProfile("sRGB"), image.mode.replace("CMYK", "RGB")
            image = ImageCms.profileToProfile(image, own, screen, outputMode=mode) or image
    if not image.has_transparency_data:
        return image
    image = image.convert("RGBA")
    ink, cover = np.asarray(image.convert("LA"), np.float32).reshape(-1, 2).T
    is_light = ink @ cover > _LIGHT_INK * cover.sum()
    return Image.alpha_composite(
        Image.new("RGBA", image.size, "black" if is_light else "white"), image
    )


def _box(height: int, width: int, layout: Layout) -> Box:
    if layout.fit != "pad":
        return Box(0, 0, layout.height, layout.width)
    scale = min(layout.width / width, layout.height / height)
    height, width = max(1, round(height * scale)), max(1, round(width * scale))
    return Box((layout.height - height) // 2, (layout.width - width) // 2, height, width)


def _fitted(image: Image.Image, layout: Layout) -> Image.Image:
    size, method = (layout.width, layout.height), Image.Resampling.BILINEAR
    if layout.fit == "crop":
        return ImageOps.fit(image, size, method)
    box = _box(image.height, image.width, layout)
    padded = Image.new(image.mode, size)
    padded.paste(image.resize((box.width, box.height), method), (box.left, box.top))
    return padded
