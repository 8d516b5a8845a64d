"""Writes predicted masks as PNG files, at their images' size and in the training masks' values."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageColor

from ropeway.pipelines.data.readers import pictures
from ropeway.pipelines.data.source import Fit


@dataclass(frozen=True)
class MaskWriter:
    """Writes a mask file for each example into a folder."""

    folder: Path
    class_names: Sequence[str]  # grey values or colours; other names are written as class indices
    palette: Sequence[Sequence[int]]
    fit: Fit  # how each image was brought to the model's size

    def write(self, logits: np.ndarray, image: str) -> str:
        """Writes the mask for logits [height, width, classes], and returns the file's name."""
        file = self._free_file(image)
        file.parent.mkdir(parents=True, exist_ok=True)
        self._picture(class_indices(logits, image, self.fit)).save(file)
        return file.name

    def _free_file(self, image: str) -> Path:
        """Returns an unused path named after the image, with a number if the name is taken."""
        stem = Path(image).stem
        stems = itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2)))
        return next(file for x in stems if not (file := self.folder / f"{x}.png").exists())

    def _picture(self, indices: np.ndarray) -> Image.Image:
        names = self.class_names
        if all(re.fullmatch("#[0-9a-f]{6}", name) for name in names):
            return Image.fromarray(np.array(list(map(ImageColor.getrgb, names)), np.uint8)[indices])
        are_values = all(name.isdecimal() and int(name) < 2**16 for name in names)
        values = np.array(list(map(int, names))) if are_values else np.arange(len(names))
        picture = Image.fromarray(values.astype("u1" if values.max() < 256 else "u2")[indices])
        if self.palette:
            colours = np.zeros((256, 3), np.uint8)
            colours[values] = self.palette
            picture.putpalette(colours.tobytes())
        return picture


def class_indices(logits: np.ndarray, image: str, fit: Fit) -> np.ndarray:
    """Returns each pixel's likeliest class, at the original size if `image` names a file."""
    facts = pictures.describe(image)
    return at_size(logits, fit, *facts[:2]) if facts else logits.argmax(axis=-1)


def at_size(logits: np.ndarray, fit: Fit, height: int, width: int) -> np.ndarray:
    """Undoes the image's resizing and padding, and returns class indices [height, width].

    It interpolates the logits, one class at a time, because class indices cannot be interpolated.
    """
    rows, columns = logits.shape[:2]
    if fit == "pad":
        scale = min(rows / height, columns / width)
        inner = max(1, round(height * scale)), max(1, round(width * scale))
        top, left = (rows - inner[0]) // 2, (columns - inner[1]) // 2
        logits = logits[top : top + inner[0], left : left + inner[1]]
    best = np.full((height, width), -np.inf, np.float32)
    indices = np.zeros((height, width), np.int32)
    for index, plane in enumerate(np.moveaxis(logits, -1, 0)):
        resized = Image.fromarray(plane).resize((width, height), Image.Resampling.BILINEAR)
        indices[np.asarray(resized) > best] = index
        best = np.maximum(best, np.asarray(resized))
    return indices
