"""Proposing the field for a list of image files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Interval

from ropeway.errors import UserError
from ropeway.pipelines.data.fields import pictures
from ropeway.pipelines.data.fields.image import Image
from ropeway.pipelines.data.fields.schema import Schema
from ropeway.pipelines.data.readers.images import cache

Size = tuple[int, int]
Sizes = Size | Mapping[str, Size] | None  # for all images, or by the input's name
Fitting = pictures.Fit | Literal["auto"]  # which is as any given weights had it, or else "pad"
Channels = Literal[1, 3] | None
BitDepth = Annotated[int, Interval(ge=8, le=pictures.FULL_DEPTH)] | None
_LARGEST_KEPT_SIDE = 224  # images that all have one size keep it, up to this many pixels a side
_SAMPLED_FILES = 256
_DARK_BITS = 14  # values of so few bits keep at most a quarter of the 256 levels


@dataclass(frozen=True)
class ImageSettings:
    """How the user and any trained weights want image files read. What is unset is measured."""

    sizes: Sizes
    channels: Channels
    fit: Fitting
    trained_with: Schema | None
    bit_depth: BitDepth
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
        depth = self.bit_depth or (trained.bit_depth if trained else pictures.FULL_DEPTH)
        if depth < pictures.FULL_DEPTH:
            notes.append(f"In 16-bit images, {2**depth - 1:,} is white.")
        elif not self.bit_depth:
            _refuse_dark_files(paths, root)
        image_format = pictures.ImageFormat(*size, channels, fit, levels, published, depth)
        return Image.of_files(name, image_format)


def _refuse_dark_files(paths: Sequence[str], root: object) -> None:
    """Refuses 16-bit images that leave their upper bits unused, as a 12-bit sensor's do.

    The user states the depth, because some of these files may become the test split.
    """
    sample = paths[:: 1 + len(paths) // _SAMPLED_FILES]
    found = cache.inspect_files(sample, pictures.brightest_of_16_bits, [str(root), "brightest"])
    if not (peaks := sorted(x for x in found if isinstance(x, int))):
        return
    peak = peaks[(len(peaks) - 1) * 9 // 10]  # as a few images may have a hot pixel
    if (bits := max(peak.bit_length(), 8)) <= _DARK_BITS:
        raise UserError(
            f"Most 16-bit images of {root} reach only {peak:,} of 65,535, and would keep "
            f"{round(peak / 257) + 1} of 256 levels. Set dataset.bit_depth to the bits that they "
            f"use, such as {bits}, or to 16 to keep them dark."
        )


def _measured_levels(paths: Sequence[str], root: object) -> pictures.Levels | None:
    """Returns the black and the white of those images that hold floats, if any do."""
    if not (tiffs := [path for path in paths if path.lower().endswith((".tif", ".tiff"))]):
        return None
    found = cache.inspect_files(tiffs, pictures.value_range, [str(root), "values"])
    if not (ranges := [x for x in found if isinstance(x, list)]):
        return None
    return pictures.levels_for(min(low for low, _ in ranges), max(high for _, high in ranges))
