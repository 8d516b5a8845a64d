"""`dataset=image_folder`: a folder for each class, or a manifest that lists the files."""

import re
import sys
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ropeway.errors import UserError
from ropeway.pipelines.data.readers import files, image_cache, pictures
from ropeway.pipelines.data.readers.guesses import LABEL_NAMES
from ropeway.pipelines.data.readers.labels import Classes
from ropeway.pipelines.data.readers.table import Table
from ropeway.pipelines.data.source import Examples, Fit, Source

_LARGEST_KEPT_SIDE, _DEFAULT_SIDE = 224, 64
_PATH_NAMES = ("path", "file", "filename", "filepath", "image", "imagepath")


@dataclass
class Listing:
    paths: list[str] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)  # by which each is given its split

    def add(self, path: str, label: str, key: str) -> None:
        self.paths.append(path)
        self.labels.append(sys.intern(label))
        self.keys.append(unicodedata.normalize("NFC", key))


def load(
    path: Path,
    image_size: tuple[int, int] | None,
    fit: Fit,
    channels: Literal[1, 3] | None,
    encoding: str | None,
) -> Source:
    listings, notes = (
        _from_folders(path) if files.require(path).is_dir() else _from_manifest(path, encoding)
    )
    if "train" not in listings:
        raise UserError(
            f"dataset.path={path} has no training images. It needs a folder for each class, "
            "or a manifest."
        )
    if image_size is None or channels is None:
        common_size, is_grey = image_cache.survey(listings["train"].paths, str(path))
        channels = channels or (1 if is_grey else 3)
        if image_size is None and not (common_size and max(common_size) <= _LARGEST_KEPT_SIDE):
            common_size = _DEFAULT_SIDE, _DEFAULT_SIDE
            notes.append(
                f"Images are brought to {_DEFAULT_SIDE} pixels a side; "
                "dataset.image_size changes that."
            )
        image_size = image_size or common_size
    assert image_size
    layout = pictures.Layout(*image_size, channels, fit)
    decoded = {
        split: image_cache.decoded(x.paths, layout, f"{path} {split}")
        for split, x in listings.items()
    }
    classes = Classes(listings["train"].labels, path)

    def examples(split: str) -> Examples:
        listing, images = listings[split], decoded[split]
        paths, labels, keys = (
            [column[i] for i in images.kept] for column in vars(listing).values()
        )
        return Examples(
            images.inputs, classes.numbers(labels, paths.__getitem__), paths, keys, images.digests
        )

    parts = {split: examples(split) for split in listings}
    unreadable = {
        file: why for images in decoded.values() for file, why in images.unreadable.items()
    }
    return Source(
        parts["train"],
        classes.names,
        parts.get("val"),
        parts.get("test"),
        max_value=255,
        origin=str(path),
        fit=fit,
        notes=(*notes, *classes.notes),
        unreadable=unreadable,
    )


def is_image(path: str) -> bool:
    return path.lower().endswith(pictures.SUFFIXES)


def _from_folders(root: Path) -> tuple[dict[str, Listing], list[str]]:
    everything = list(files.files_under(root))
    images = list(filter(is_image, everything))
    start = len(str(root)) + 1

    def tops() -> set[str]:
        return {path[start:].partition("/")[0] for path in images if "/" in path[start:]}

    # An archive often unpacks into one more folder.
    while (
        len(tops()) == 1
        and not _is_split(*tops())
        and any(path[start:].count("/") > 1 for path in images)
    ):
        start += len(*tops()) + 1
    has_splits = "train" in map(_is_split, tops())
    if has_splits and (strays := sorted(name for name in tops() if not _is_split(name))):
        if not any(path[start:].count("/") > 1 for path in images):
            has_splits = False  # a class that is called train
        else:
            raise UserError(
                f"{root} has {strays[0]} beside its train folder, and that is no split. "
                "Move it away."
            )

    listings: dict[str, Listing] = {}
    beneath: dict[str, set[str]] = {}  # each class's own folders
    for path in images:
        *folders, _ = path[start:].split("/")
        split = _is_split(folders.pop(0)) if has_splits and folders else "train"
        if has_splits and len(folders) > 1 and _is_split(folders[0]) == split:  # train/train/cat
            folders.pop(0)
        if folders and split:
            beneath.setdefault(folders[0], set()).add("".join(folders[1:2]))
            key = path[start:].partition("/")[2] if has_splits else path[start:]
            listings.setdefault(split, Listing()).add(path, folders[0], key)
    inner = next(iter(beneath.values()), set())
    if (
        not has_splits
        and len(inner) > 1
        and "" not in inner
        and all(x == inner for x in beneath.values())
    ):
        raise UserError(
            f"{' and '.join(list(beneath)[:2])} in {root} hold the same folders, so they look like "
            "splits, not classes. Name them train, val and test, or list the files in a manifest."
        )
    counts = {
        "images outside any class's folder": len(images)
        - sum(len(x.paths) for x in listings.values()),
        "files that are not named as images": len(everything) - len(images),
    }
    return listings, [f"Left out: {what} ({count:,})." for what, count in counts.items() if count]


def _is_split(name: str) -> str | None:
    """For train, Training, seg_train, trainset or val2017, and not for a class like test tube."""
    plain = re.sub(r"([ _-]?(set|data|dataset|dir|images|\d+))+$", "", name.lower())
    return files.SPLIT_WORDS.get("".join(files.words(plain)[-1:]))


def _from_manifest(file: Path, encoding: str | None) -> tuple[dict[str, Listing], list[str]]:
    table = Table(file, encoding)
    table.take_header()
    path, label = table.named(_PATH_NAMES), table.named(LABEL_NAMES)
    if path is None or label is None:
        raise UserError(
            f"The manifest {file} needs a header with path and label, and may have group and split."
        )
    group, split = table.named(["group", "groupid"]), table.named(["split", "subset", "set"])
    rows: list[tuple[str, str, str, str]] = []
    group_of: dict[str, str] = {}
    first_seen: dict[str, tuple[str, int]] = {}
    for line, cells in table.rows():
        for column in filter(lambda column: column is not None, (path, label, group, split)):
            table.word((line, cells), column or 0)
        name = cells[path].strip().replace("\\", "/").removeprefix("./")
        own_split = (
            "train" if split is None else files.SPLIT_WORDS.get(cells[split].strip().lower())
        )
        if own_split is None:
            raise UserError(
                f"{table.place(line, split or 0)} is {cells[split or 0]}. Use train, val or test."
            )
        key = name if group is None else cells[group].strip().casefold()
        other_split, other_line = first_seen.setdefault(key, (own_split, line))
        if other_split != own_split:
            raise UserError(
                f"{file} puts {key} in {other_split} (row {other_line}) and in {own_split} (row "
                f"{line}). Choose one."
            )
        if group_of.setdefault(name, key) != key:
            raise UserError(f"{table.place(line, path)} is in two groups. Keep one.")
        rows.append((name, cells[label], key, own_split))
    listings: dict[str, Listing] = {}
    for name, text, key, own_split in sorted(rows):  # so that sorting the sheet changes nothing
        listings.setdefault(own_split, Listing()).add(str(file.parent / name), text, key)
    unused = [x for i, x in enumerate(table.names) if x and i not in (path, label, group, split)]
    return listings, [
        *table.notes,
        *[f"Columns that are not used: {', '.join(unused)}."] * bool(unused),
    ]
