"""`dataset=image_folder`: a folder for each class, or a manifest that lists the files."""

from itertools import compress
from pathlib import Path
from typing import Any

from ropeway.errors import UserError
from ropeway.pipelines.data.fields.classes import Classes
from ropeway.pipelines.data.fields.schema import Schema
from ropeway.pipelines.data.readers import files, image_cache
from ropeway.pipelines.data.readers.class_folders import Listing, from_folders, split_of_folder
from ropeway.pipelines.data.readers.decoding import Encodings
from ropeway.pipelines.data.readers.image_tables import from_manifest, side_labels
from ropeway.pipelines.data.readers.images import Channels, Fitting, ImageSettings, Sizes
from ropeway.pipelines.data.source import Examples, Source


def load(
    path: Path,
    image_size: Sizes,
    fit: Fitting,
    channels: Channels,
    encoding: Encodings,
    scale_each_image: bool = False,
    trained_with: Schema | None = None,
) -> Source:
    """Reads images from a folder for each class, or from a manifest, through the cache."""
    is_folder = files.require(path).is_dir()
    listings, notes = _from_folders(path) if is_folder else from_manifest(path, encoding)
    if "train" not in listings:
        raise UserError(
            f"dataset.path={path} has no training images. It needs a folder for each class, "
            "or a manifest."
        )
    settings = ImageSettings(
        image_size, channels, fit, trained_with, has_one_scale=not scale_each_image
    )
    field = settings.propose("inputs", listings["train"].paths, path, notes)
    classes = Classes.among(listings["train"].labels, path, notes)
    splits: dict[str, Any] = {}
    unreadable: dict[str, str] = {}
    for split, listing in listings.items():
        decoded = image_cache.decode_images(listing.paths, field.format, f"{path} {split}")
        columns = listing.paths, listing.labels, listing.keys
        paths, labels, keys = (list(compress(column, decoded.is_read)) for column in columns)
        indices = classes.encode(labels, paths.__getitem__)
        splits[split] = Examples(decoded.stored, indices, paths, keys)
        unreadable |= decoded.unreadable
    return Source(
        **splits,
        class_names=classes.class_names,
        max_value=255,
        origin=str(path),
        notes=tuple(notes),
        unreadable=unreadable,
        schema=Schema((field,)),
    )


def _from_folders(root: Path) -> tuple[dict[str, Listing], list[str]]:
    """Lists each split's images. A split without class folders may have a file of labels."""
    found = from_folders(root, "images", files.is_image)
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
