"""`dataset=image_folder`: a folder for each class, or a manifest that lists the files."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from ropeway.errors import UserError
from ropeway.pipelines.data.fields.classes import Classes
from ropeway.pipelines.data.fields.schema import Schema
from ropeway.pipelines.data.fields.values import Misfit
from ropeway.pipelines.data.readers.files import finding
from ropeway.pipelines.data.readers.files.class_folders import Listing, list_folders
from ropeway.pipelines.data.readers.files.opening import Encodings
from ropeway.pipelines.data.readers.images import cache
from ropeway.pipelines.data.readers.images.settings import (
    BitDepth,
    Channels,
    Fitting,
    ImageSettings,
    Sizes,
)
from ropeway.pipelines.data.readers.tables.formats import Dialect
from ropeway.pipelines.data.readers.tables.headers import LABEL_NAMES
from ropeway.pipelines.data.readers.tables.kinds import na_is_a_code
from ropeway.pipelines.data.readers.tables.roles import split_names
from ropeway.pipelines.data.source import Source

_PATH_NAMES = ("path", "file", "filename", "filepath", "image", "imagepath")
_SIDE_SUFFIXES = (".txt", ".csv", ".tsv")


def load(
    path: Path,
    image_size: Sizes,
    fit: Fitting,
    channels: Channels,
    encoding: Encodings,
    scale_each_image: bool = False,
    trained_with: Schema | None = None,
    bit_depth: BitDepth = None,
) -> Source:
    """Reads images from a folder for each class, or from a manifest, through the cache."""
    is_folder = finding.require(path).is_dir()
    listings, notes = _from_folders(path) if is_folder else _from_manifest(path, encoding)
    if "train" not in listings:
        raise UserError(
            f"dataset.path={path} has no training images. It needs a folder for each class, "
            "or a manifest."
        )
    settings = ImageSettings(
        image_size, channels, fit, trained_with, bit_depth, has_one_scale=not scale_each_image
    )
    field = settings.propose("inputs", listings["train"].paths, path, notes)
    classes = Classes.among(listings["train"].labels, path, notes)
    splits = {}
    unreadable: dict[str, str] = {}
    for split, listing in listings.items():
        decoded = cache.decode_images(listing.paths, field.format, f"{path} {split}")
        splits[split] = listing.where(decoded.is_read).examples(decoded.stored, classes)
        unreadable |= decoded.unreadable
    return Source(
        splits["train"],
        classes.class_names,
        max_value=255,
        origin=str(path),
        notes=tuple(notes),
        unreadable=unreadable,
        schema=Schema((field,)),
    ).with_parts(splits)


def _from_folders(root: Path) -> tuple[dict[str, Listing], list[str]]:
    """Lists each split's images. A split without class folders may have a file of labels."""
    found = list_folders(root, "images", finding.is_image)
    classes = {*found.listings.get("train", Listing()).labels}
    for folder, images in found.unlabelled.items():
        if side := _side_labels(folder, images.paths, classes):
            labels_file, labels = side
            listing = found.listings.setdefault(
                finding.split_of_folder(folder.name) or "", Listing()
            )
            for image in zip(images.paths, labels, images.keys, strict=True):
                listing.add(*image)
            found.notes.append(f"The labels of {folder.name} are taken from {labels_file.name}.")
        else:
            found.notes.append(
                f"{folder.name} has images outside any class's folder ({len(images.paths):,}) and "
                "no file of their labels, so it is left for pipeline=predict."
            )
    return found.listings, found.notes


def _side_labels(
    folder: Path, images: Sequence[str], classes: Collection[str]
) -> tuple[Path, list[str]] | None:
    """Looks for a file in or beside a split's folder that labels its images.

    Returns that file and each image's label, or None if there is no such file.
    """
    split, known = finding.split_of(folder.name), {name.casefold() for name in classes}
    beside = [
        x for x in finding.files_under(folder.parent, 0) if finding.split_of(Path(x).name) == split
    ]
    stems = {Path(image).stem for image in images}
    for file in map(Path, [*finding.files_under(folder, 1), *beside]):
        if file.suffix.lower() not in _SIDE_SUFFIXES:
            continue
        columns = _columns(file)
        names = next((x for x in columns if _mostly_in({*map(_stem, x)}, stems)), None)
        others = (x for x in columns if x is not names)
        labels = next((x for x in others if _mostly_in([*map(str.casefold, x)], known)), None)
        if names and labels:
            found: dict[str, str] = {}
            for name, label in zip(names, labels, strict=True):
                if found.setdefault(_stem(name), label) != label:
                    raise UserError(f"{file} gives {name} two labels. Keep one.")
            if unlabelled := [image for image in images if not found.get(Path(image).stem)]:
                raise UserError(
                    f"{file} has no label for {unlabelled[0]}. Add it, or remove the image."
                )
            return file, [found[Path(image).stem] for image in images]
    return None


def _columns(file: Path) -> list[list[str]]:
    """Returns a file's columns, or none if the file is not a table.

    A header is left among the rows, which is harmless because it matches no image.
    """
    with suppress(UserError, Misfit):
        table = Dialect(header=False).open(file)
        if table.width > 1:
            return list(map(table.texts, range(table.width)))
        pairs = (line.partition(" ") for line in table.texts(0))
        return [list(map(str.strip, column)) for column in zip(*pairs, strict=True)]
    return []


def _stem(name: str) -> str:
    path = Path(name.replace("\\", "/"))
    return path.stem if finding.is_image(name) else path.name


def _mostly_in(values: Collection[str], known: Collection[str]) -> bool:
    return 2 * sum(value in known for value in values) >= len(values)


def _from_manifest(file: Path, encoding: Encodings) -> tuple[dict[str, Listing], list[str]]:
    """Lists each split's images from a table of paths and labels, with notes for the user."""
    table = Dialect(header=True, encoding=encoding).open(file)
    path, label = table.named(_PATH_NAMES), table.named(LABEL_NAMES)
    if path is None or label is None:
        raise UserError(
            f"The manifest {file} needs a header with path and label, and may have group and split."
        )
    group, split = table.named(["group", "groupid"]), table.named(["split", "subset", "set"])
    for column in path, label, group, split:
        if column is not None:
            table.require_single_lines(column)
            table.require_filled(column, na_is_value=na_is_a_code(table.columns[column]))
    names = [text.replace("\\", "/").removeprefix("./") for text in table.texts(path)]
    keys = names if group is None else [text.casefold() for text in table.texts(group)]
    splits = ["train"] * len(table) if split is None else split_names(table, split).tolist()
    rows = list(zip(names, table.texts(label), keys, splits, strict=True))
    first_with_key: dict[str, int] = {}
    group_of: dict[str, str] = {}
    for row, (name, _, key, row_split) in enumerate(rows):
        if splits[first := first_with_key.setdefault(key, row)] != row_split:
            raise UserError(
                f"{file} puts {key} in {splits[first]} (row {table.lines[first]}) and in "
                f"{row_split} (row {table.lines[row]}). Choose one."
            )
        if group_of.setdefault(name, key) != key:
            raise UserError(f"{table.place(row, path)} is in two groups. Keep one.")
    listings: dict[str, Listing] = {}
    for name, text, key, row_split in sorted(rows):  # so that sorting the sheet changes nothing
        listings.setdefault(row_split, Listing()).add(str(file.parent / name), text, key)
    unused = [x for i, x in enumerate(table.names) if x and i not in (path, label, group, split)]
    notes = [f"Columns that are not used: {', '.join(unused)}."] if unused else []
    return listings, [*table.notes, *notes]
