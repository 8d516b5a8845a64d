"""`dataset=image_folder`: a folder for each class, or a manifest that lists the files."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from ropeway.errors import UserError
from ropeway.pipelines.data.decoding import Encodings
from ropeway.pipelines.data.readers import files, image_cache, pictures
from ropeway.pipelines.data.readers.image_listing import Listing, from_folders, split_of_folder
from ropeway.pipelines.data.readers.image_tables import from_manifest, side_labels
from ropeway.pipelines.data.readers.labels import Classes
from ropeway.pipelines.data.source import Examples, Fit, Source

_LARGEST_KEPT_SIDE = 224  # images that all have one size keep it, up to this many pixels a side
_DEFAULT_SIDE = 64


def load(
    path: Path,
    image_size: tuple[int, int] | None,
    fit: Fit,
    channels: Literal[1, 3] | None,
    encoding: Encodings,
    scale_each_image: bool = False,
    trained_levels: pictures.Levels | None = None,
) -> Source:
    """Reads images from a folder for each class, or from a manifest, through the cache."""
    is_folder = files.require(path).is_dir()
    listings, notes = _from_folders(path) if is_folder else from_manifest(path, encoding)
    if "train" not in listings:
        raise UserError(
            f"dataset.path={path} has no training images. It needs a folder for each class, "
            "or a manifest."
        )
    image_format, format_notes = choose_format(
        listings["train"].paths, path, image_size, channels, fit
    )
    if not scale_each_image:
        image_format = with_levels(
            image_format, listings["train"].paths, path, trained_levels, notes
        )
    decoded = {
        split: image_cache.decode_images(x.paths, image_format, f"{path} {split}")
        for split, x in listings.items()
    }
    classes = Classes(listings["train"].labels, path)

    def examples(split: str) -> Examples:
        listing, images = listings[split], decoded[split]
        columns = listing.paths, listing.labels, listing.keys
        paths, labels, keys = ([column[i] for i in images.readable] for column in columns)
        return Examples(
            images.inputs, classes.numbers(labels, paths.__getitem__), paths, keys, images.digests
        )

    splits: dict[str, Any] = {split: examples(split) for split in listings}
    unreadable = {
        file: why for images in decoded.values() for file, why in images.unreadable.items()
    }
    return Source(
        **splits,
        class_names=classes.names,
        max_value=255,
        origin=str(path),
        fit=fit,
        notes=(*notes, *format_notes, *classes.notes),
        unreadable=unreadable,
        levels=image_format.levels,
    )


def _from_folders(root: Path) -> tuple[dict[str, Listing], list[str]]:
    """Lists each split's images. A split without class folders may have a file of labels."""
    found = from_folders(root)
    classes = {*found.listings.get("train", Listing()).labels}
    for folder, images in found.unlabelled.items():
        if side := side_labels(folder, images.paths, classes):
            labels_file, labels = side
            listing = found.listings.setdefault(split_of_folder(folder.name) or "", Listing())
            for image in zip(images.paths, labels, images.keys, strict=True):
                listing.add(*image)
            found.notes.append(f"The labels of {folder.name} are taken from {labels_file.name}.")
        else:
            found.notes.append(
                f"{folder.name} has images outside any class's folder ({len(images.paths):,}) and "
                "no file of their labels, so it is left for pipeline=predict."
            )
    return found.listings, found.notes


def with_levels(
    image_format: pictures.ImageFormat,
    paths: Sequence[str],
    root: Path,
    trained_levels: pictures.Levels | None,
    notes: list[str],
) -> pictures.ImageFormat:
    """Returns the format with one black and one white level for all images of floats.

    Such files state no scale. The levels are `trained_levels`, or else are measured on `paths`, and
    a note on them is appended to `notes`.
    """
    tiffs = [path for path in paths if path.lower().endswith((".tif", ".tiff"))]
    levels = trained_levels
    if tiffs and not levels:
        found = image_cache.inspect_files(tiffs, pictures.value_range, [str(root), "values"])
        if ranges := [x for x in found if isinstance(x, list)]:
            levels = pictures.levels_for(min(x[0] for x in ranges), max(x[1] for x in ranges))
    if levels:
        notes.append("In all images of floats, {:g} is black and {:g} is white.".format(*levels))
    return replace(image_format, levels=levels)


def choose_format(
    paths: Sequence[str],
    root: Path,
    image_size: tuple[int, int] | None,
    channels: Literal[1, 3] | None,
    fit: Fit,
    default_side: int = _DEFAULT_SIDE,
) -> tuple[pictures.ImageFormat, list[str]]:
    """Returns the format to decode images into, and notes for the user.

    A size or a number of channels that is unset is chosen from the training images.
    """
    notes = []
    if image_size is None or channels is None:
        common_size, is_grey = image_cache.survey(paths, str(root))
        channels = channels or (1 if is_grey else 3)
        if image_size is None and not (common_size and max(common_size) <= _LARGEST_KEPT_SIDE):
            common_size = default_side, default_side
            notes.append(
                f"Images are brought to {default_side} pixels a side; "
                "dataset.image_size changes that."
            )
        image_size = image_size or common_size
    assert image_size
    return pictures.ImageFormat(*image_size, channels, fit), notes
