"""Labels that give each pixel a class. `mask_classes` fits them, and `mask_values` reads files."""

import re
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageColor

from .field import Label
from .pictures import Fit, ImageFormat, covered
from .values import shapes_text


@dataclass(frozen=True, kw_only=True)
class Mask(Label):
    """A class index for each pixel. A class is named by its grey value or its colour in files."""

    size: tuple[int, ...] = ()  # as the model predicts it
    palette: tuple[tuple[int, int, int], ...] = ()  # each class's colour, if the files had one
    resizing: Fit = "pad"  # how the images were brought to the model's size

    def decode(self, predicted: np.ndarray, size: tuple[int, ...] | None = None) -> np.ndarray:
        """Maps logits [height, width, classes] to class indices, at the image's own `size`.

        It interpolates the logits, one class at a time, as class indices cannot be interpolated.
        """
        if size is None:
            return predicted.argmax(axis=-1)
        (height, width), (rows, columns) = size, predicted.shape[:2]
        box = covered(height, width, ImageFormat(rows, columns, 1, self.resizing))
        predicted = predicted[box.top : box.top + box.height, box.left : box.left + box.width]
        best = np.full((height, width), -np.inf, np.float32)
        indices = np.zeros((height, width), np.int32)
        for index, plane in enumerate(np.moveaxis(predicted, -1, 0)):
            resized = Image.fromarray(plane).resize((width, height), Image.Resampling.BILINEAR)
            indices[np.asarray(resized) > best] = index
            best = np.maximum(best, np.asarray(resized))
        return indices

    def picture(self, indices: np.ndarray) -> Image.Image:
        """Returns class indices as a picture in the training masks' own values or colours."""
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

    def describe(self) -> str:
        return super().describe() if self.class_names else f"{shapes_text(self.size)} labels"
