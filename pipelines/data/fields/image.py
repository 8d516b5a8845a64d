"""An image for each example, from a file or as an array of pixels."""

import base64
import binascii
import io
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, Self

import numpy as np

from . import pictures
from .field import Input, Selection
from .pictures import Fit, ImageFormat, Levels
from .preprocessing import Preprocessing, Wish
from .resizing import Resizing
from .values import Indexable, Misfit, View, blocks, whole


class Pixels(NamedTuple):
    """Image files that are decoded already, as `Image.format` asks."""

    images: Indexable  # uint8 [examples, height, width, channels]


@dataclass(frozen=True, kw_only=True)
class Image(Input):
    """An image [height, width, 1 or 3], with the way in which files are brought to that shape."""

    preprocessing: Preprocessing
    resizing: Fit = "pad"
    levels: Levels | None = None  # the values of black and white in files of floats
    published: Resizing | None = None
    bit_depth: int = pictures.FULL_DEPTH  # how many bits the values in a 16-bit file use

    @classmethod
    def of_files(cls, name: str, image_format: ImageFormat) -> "Image":
        """Returns the field for files that are decoded into this format."""
        shape = image_format.height, image_format.width, image_format.channels
        return cls(
            name=name,
            preprocessing=Preprocessing(shape, shape, 255),
            resizing=image_format.fit,
            levels=image_format.levels,
            published=image_format.published,
            bit_depth=image_format.bit_depth,
        )

    @property
    def format(self) -> ImageFormat:
        height, width, channels = self.preprocessing.stored_shape
        return ImageFormat(
            height, width, channels, self.resizing, self.levels, self.published, self.bit_depth
        )

    @property
    def arrays(self) -> dict[str, Preprocessing]:
        return {self.name: self.preprocessing}

    def fit(self, values: Indexable, rows: np.ndarray, wish: Wish) -> Self:
        return replace(self, preprocessing=self.preprocessing.fit(values, rows, wish))

    def read(self, given: Any) -> Indexable:
        """Reads arrays of pixels, or files as paths, bytes or base64.

        A `str` is always base64 and never a path, so that a request cannot name a server's file.
        """
        if isinstance(given, Pixels):
            scale = np.float32(self._white / 255)
            return given.images if scale == 1 else View(given.images, lambda x: x * scale)
        if isinstance(given, Selection):
            table, (index,) = given.table, given.indices
            given = table.items(index)
            for row in (n for n, x in enumerate(given) if not (_is_file(x) or np.ndim(x))):
                raise Misfit(f"{table.place(row, index)} has no image. Fill it in.")
        is_array = getattr(given, "ndim", 0) == 1  # such as a pandas Series
        if not ((is_array or isinstance(given, list | tuple)) and any(map(_is_file, given))):
            return self._in_range(self.preprocessing.conformed(given))
        each = (Pixels(self._decoded(x)[None]) if _is_file(x) else [x] for x in given)
        return np.concatenate([whole(self.read(x)) for x in each])

    @property
    def _white(self) -> float:
        """The stored value of white. A dataset may hold 8-bit pixels without saying so."""
        like = self.preprocessing
        has_8_bits = like.max_value == 1 and (like.dtype == "uint8" or fmean(like.mean) > 2)
        return 255 if has_8_bits else like.max_value

    def _decoded(self, file: str | bytes | Path) -> np.ndarray:
        try:
            file = base64.b64decode(file) if isinstance(file, str) else file
            stream = str(file) if isinstance(file, Path) else io.BytesIO(file)
            return pictures.decode(stream, self.format)
        except (binascii.Error, ValueError, pictures.Unreadable) as error:
            raise Misfit(
                f"An image cannot be read: {error}. Send it in base64, or give a Path."
            ) from error

    def _in_range(self, images: np.ndarray) -> np.ndarray:
        """Refuses values of about 1 where the training data's white is 255, and the reverse."""
        kind, white = self.preprocessing.kind, self.preprocessing.max_value
        if kind == "features" or (kind == "tokens" and white == 1) or not len(images):
            return images
        pixels = images[blocks(images)[0]]
        low, high = pixels.min(initial=0), pixels.max(initial=0)
        mean = fmean(self.preprocessing.mean)
        are_small = 0 < high <= (2 if low >= 0 else 10)  # standardised pixels reach further
        if white > 2 and are_small and (mean * white > 2 or (pixels != pixels.round()).any()):
            fix = f"Multiply them by {white:g}" if low >= 0 else "Do not standardise them"
        elif self._white == 1 and mean <= 1 and low >= 0 and 2 < high <= 255:
            fix = "Divide them by 255"
        elif white == 255 and 2 * white < high < 2**self.bit_depth:  # a 16-bit file's own values
            fix = f"Divide them by {(2**self.bit_depth - 1) / 255:.4g}"
        else:
            return images
        raise Misfit(
            f"The images have values up to {high:.3g}, and the model reads values from 0 to "
            f"{white:g}. {fix}."
        )


def _is_file(example: object) -> bool:
    return isinstance(example, str | bytes | Path)
