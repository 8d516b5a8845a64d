"""Proposing the field for a list of image files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from ropeway.pipelines.data.fields import pictures
from ropeway.pipelines.data.fields.image import Image
from ropeway.pipelines.data.fields.schema import Schema
from ropeway.pipelines.data.readers.images import cache

Size = tuple[int, int]
Sizes = Size | Mapping[str, Size] | None  # for all images, or by the input's name
Fitting = pictures.Fit | Literal["auto"]  # which is as any given weights had it, or else "pad"
Channels = Literal[1, 3] | None
_LARGEST_KEPT_SIDE = 224  # images that all have one size keep it, up to this many pixels a side


@dataclass(frozen=True)
class ImageSettings:
    """How the user and any trained weights want image files read. What is unset is measured."""

    sizes: Sizes
    channels: Channels
    fit: Fitting
    trained_with: Schema | None
    default_side: int = 64
    has_one_scale: bool = True  # whether all files of floats have the same black and white

    def propose(self, name: str, paths: Sequence[str], root: object, notes: list[str]) -> Image:
        """Returns the field for these training images, and appends what was chosen to `notes`."""
        fields = self.trained_with.inputs if self.trained_with else ()
        trained = next(
            (x for x in fields if isinstance(x, Image) and (x.name == name or len(fields) == 1)),
            None,
        )
        size = self.sizes.get(name) if isinstance(self.sizes, Mapping) else self.sizes
        channels: int | None = self.channels
        if trained and len(fields) > 1:  # one setting cannot give each column its channels
            channels = channels or trained.format.channels
        levels = None
        if self.has_one_scale:
            levels = (trained.levels if trained else None) or _measured_levels(paths, root)
        if levels:
            black, white = levels
            notes.append(f"In all images of floats, {black:g} is black and {white:g} is white.")
        if size is None or channels is None:
            common_size, is_grey = cache.survey(paths, str(root))
            channels = channels or (1 if is_grey else 3)
            if size is None and not (common_size and max(common_size) <= _LARGEST_KEPT_SIDE):
                common_size = self.default_side, self.default_side
                subject = "Images" if name == "inputs" else f"The images in {name}"
                notes.append(
                    f"{subject} are brought to {self.default_side} pixels a side; "
                    "dataset.image_size changes that."
                )
            size = size or common_size
        assert size
        fit = (trained.resizing if trained else "pad") if self.fit == "auto" else self.fit
        if published := trained.published if trained and self.fit == "auto" else None:
            notes.append(f"Images get the preprocessing of the weights: {published.describe()}.")
        return Image.of_files(name, pictures.ImageFormat(*size, channels, fit, levels, published))


def _measured_levels(paths: Sequence[str], root: object) -> pictures.Levels | None:
    """Returns the black and the white of those images that hold floats, if any do."""
    if not (tiffs := [path for path in paths if path.lower().endswith((".tif", ".tiff"))]):
        return None
    found = cache.inspect_files(tiffs, pictures.value_range, [str(root), "values"])
    if not (ranges := [x for x in found if isinstance(x, list)]):
        return None
    return pictures.levels_for(min(low for low, _ in ranges), max(high for _, high in ranges))
