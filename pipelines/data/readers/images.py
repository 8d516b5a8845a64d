"""Proposing the field for a list of image files, and finding those that a table's column names."""

import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ropeway.errors import UserError
from ropeway.pipelines.data.fields import pictures
from ropeway.pipelines.data.fields.image import Image
from ropeway.pipelines.data.fields.schema import Schema
from ropeway.pipelines.data.fields.table import Table
from ropeway.pipelines.data.readers import files, image_cache

Size = tuple[int, int]
Sizes = Size | Mapping[str, Size] | None  # for all images, or by the input's name
Channels = Literal[1, 3] | None
_LARGEST_KEPT_SIDE = 224  # images that all have one size keep it, up to this many pixels a side
_SEARCHED = ("", "*/", "*/*/")  # the folders below a table's in which its images may lie
_TRIED_NAMES = 5


@dataclass(frozen=True)
class ImageSettings:
    """How the user and any trained weights want image files read. What is unset is measured."""

    sizes: Sizes
    channels: Channels
    fit: pictures.Fit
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
        levels = trained.levels if trained else None
        tiffs = [path for path in paths if path.lower().endswith((".tif", ".tiff"))]
        if tiffs and self.has_one_scale and not levels:
            found = image_cache.inspect_files(tiffs, pictures.value_range, [str(root), "values"])
            if ranges := [x for x in found if isinstance(x, list)]:
                levels = pictures.levels_for(min(x[0] for x in ranges), max(x[1] for x in ranges))
        if levels := levels if self.has_one_scale else None:
            notes.append(
                "In all images of floats, {:g} is black and {:g} is white.".format(*levels)
            )
        if size is None or channels is None:
            common_size, is_grey = image_cache.survey(paths, str(root))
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
        return Image.of_files(name, pictures.ImageFormat(*size, channels, self.fit, levels))


def paths_in(table: Table, column: int, notes: list[str]) -> list[str]:
    """Returns the image file that each of a column's cells names, with or without its suffix."""
    table.require_filled(column, na_is_value=True)
    names = [text.replace("\\", "/") for text in table.texts(column)]
    base, by_stem = table.file.parent / table.folder, functools.cache(_images_by_stem)

    def path(folder: Path, name: str) -> str:
        joined = os.path.normpath(os.path.join(folder, os.path.expanduser(name)))  # noqa: PTH111, PTH118
        if files.is_image(name):
            return joined
        parent, _, stem = joined.rpartition("/")
        if len(found := by_stem(parent).get(stem, [joined])) > 1:
            raise UserError(f"{name} in {table.file} may be {' or '.join(found)}. Add its suffix.")
        return found[0]

    for pattern in _SEARCHED:
        folders = sorted(base.glob(pattern)) if pattern else [base]
        folders = [
            folder
            for folder in folders
            if not any(map(files.is_junk, folder.relative_to(base).parts))
            and any(os.path.isfile(path(folder, x)) for x in names[:_TRIED_NAMES])  # noqa: PTH113
        ]
        split = files.split_of(table.file.name)
        alike = [x for x in folders if files.split_of(str(x.relative_to(base))) == split]
        if len(folders := alike or folders) > 1:
            raise UserError(
                f"The images of column {table.name(column)} of {table.file} may be those in "
                f"{folders[0]} or in {folders[1]}. Put the folder's name into each cell."
            )
        if folders:
            if pattern:
                notes.append(f"The images of {table.file.name} are in {folders[0].name}.")
            return [path(folders[0], name) for name in names]
    fix = f"Give paths that start from {os.path.normpath(base)}."
    raise table.cell_error(0, column, f", which is no image file. {fix}")


def _images_by_stem(folder: str) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for path in files.files_under(Path(folder), depth=0) if Path(folder).is_dir() else ():
        if files.is_image(path):
            found.setdefault(Path(path).stem, []).append(path)
    return found
