"""Proposing the field for a list of image files, and finding those that a table's column names."""

import functools
import os
import re
from collections import defaultdict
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
Fitting = pictures.Fit | Literal["auto"]  # which is as any given weights had it, or else "pad"
Channels = Literal[1, 3] | None
_LARGEST_KEPT_SIDE = 224  # images that all have one size keep it, up to this many pixels a side
_TRIED_NAMES, _SEARCHED_DEPTH = 20, 2
_OF_MASKS = re.compile(r"(?i)mask|label|annot|segm|ground.?truth")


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
        fit = (trained.resizing if trained else "pad") if self.fit == "auto" else self.fit
        if published := trained.published if trained and self.fit == "auto" else None:
            notes.append(f"Images get the preprocessing of the weights: {published.describe()}.")
        return Image.of_files(name, pictures.ImageFormat(*size, channels, fit, levels, published))


def paths_in(table: Table, column: int, notes: list[str]) -> list[str]:
    """Returns the image file that each of a column's cells names.

    A cell is a path from the table's folder. If most are not, each is looked for below that folder,
    with or without its suffix.
    """
    table.require_filled(column, na_is_value=True)
    base = os.path.normpath(table.file.parent / table.folder)
    texts = (x.replace("\\", "/") for x in table.texts(column))
    names = [os.path.normpath(os.path.expanduser(x)) for x in texts]  # noqa: PTH111
    paths = [os.path.normpath(f"{base}/{name}") if name[0] != "/" else name for name in names]
    tried = paths[:: -(-len(paths) // _TRIED_NAMES)]
    if 2 * sum(map(os.path.isfile, tried)) > len(tried):
        return paths
    by_name = defaultdict[str, list[str]](list)
    below = files.files_under(Path(base), _SEARCHED_DEPTH + names[0].count("/"))
    beside = files.files_under(x, 0) if (x := Path(paths[0]).parent).is_dir() else ()
    for path in filter(files.is_image, {*below, *beside}):
        for key in (name := path.rpartition("/")[2]), name.rpartition(".")[0]:
            by_name[key].append(path)
    split = files.split_of(table.file.name)

    @functools.cache
    def rank(folder: str) -> int:
        """Returns 2 for a folder of the table's own split, and 0 for one that cannot be meant."""
        folder = folder.removeprefix(base)
        is_for_training = (split, files.split_of(folder)) == ("test", "train")
        if is_for_training or _OF_MASKS.search(folder):
            return 0
        return 2 if split and files.split_of(folder) == split else 1

    def found(name: str, direct: str) -> str | None:
        ends = f"/{name.lstrip('./')}", direct
        alike = by_name.get(name.rpartition("/")[2], ())
        alike = [x for x in alike if x.endswith(ends) or x.rpartition(".")[0].endswith(ends)]
        ranks = {
            x: 3 if direct == x.rpartition(".")[0] else rank(x.rpartition("/")[0]) for x in alike
        }
        best = sorted(x for x, value in ranks.items() if value == max(1, *ranks.values()))
        if len(best) > 1:
            raise UserError(
                f"{name} in {table.file} may be {best[0]} or {best[1]}. Write the folder and the "
                "suffix into each cell."
            )
        return best[0] if best else None

    located = list(map(found, names, paths))
    if not (folders := sorted({Path(x).parent.name for x in filter(None, located)})):
        fix = f"Give paths that start from {base}, such as ../images/1.jpg."
        raise table.cell_error(0, column, f", which is no image file. {fix}")
    notes.append(f"The images of {table.file.name} are in {', '.join(folders[:5])}.")
    return [x or path for x, path in zip(located, paths, strict=True)]
