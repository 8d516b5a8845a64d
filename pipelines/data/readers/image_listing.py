"""Which image has which label and split: from a folder for each class, or from a manifest."""

import re
import sys
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path

from ropeway.errors import UserError
from ropeway.pipelines.data.readers import files, pictures
from ropeway.pipelines.data.readers.guesses import LABEL_NAMES
from ropeway.pipelines.data.readers.table import Table

_PATH_NAMES = ("path", "file", "filename", "filepath", "image", "imagepath")


@dataclass
class Listing:
    """The image files of one split, with the label of each."""

    paths: list[str] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)  # by which each is given its split

    def add(self, path: str, label: str, key: str) -> None:
        self.paths.append(path)
        self.labels.append(sys.intern(label))
        self.keys.append(unicodedata.normalize("NFC", key))


def is_image(path: str) -> bool:
    """Returns whether a path has the suffix of an image format."""
    return path.lower().endswith(pictures.SUFFIXES)


def from_folders(root: Path) -> tuple[dict[str, Listing], list[str]]:
    """Lists each split's images, labelled by their folders, with notes on what was left out."""
    everything = list(files.files_under(root))
    images = list(filter(is_image, everything))
    start = len(str(root)) + 1

    def tops() -> set[str]:
        return {path[start:].partition("/")[0] for path in images if "/" in path[start:]}

    # An archive often unpacks into one more folder.
    while (
        len(tops()) == 1
        and not split_of_folder(*tops())
        and any(path[start:].count("/") > 1 for path in images)
    ):
        start += len(*tops()) + 1
    has_splits = "train" in map(split_of_folder, tops())
    if has_splits and (strays := sorted(name for name in tops() if not split_of_folder(name))):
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
        split = split_of_folder(folders.pop(0)) if has_splits and folders else "train"
        if (
            has_splits and len(folders) > 1 and split_of_folder(folders[0]) == split
        ):  # train/train/cat
            folders.pop(0)
        if folders and split:
            beneath.setdefault(folders[0], set()).add("".join(folders[1:2]))
            key = path[start:].partition("/")[2] if has_splits else path[start:]
            listings.setdefault(split, Listing()).add(path, folders[0], key)
    inner = next(iter(beneath.values()), set())
    are_alike = len(inner) > 1 and "" not in inner and all(x == inner for x in beneath.values())
    if are_alike and not has_splits:
        raise UserError(
            f"{' and '.join(list(beneath)[:2])} in {root} hold the same folders, so they look like "
            "splits, not classes. Name them train, val and test, or list the files in a manifest."
        )
    listed = sum(len(listing.paths) for listing in listings.values())
    counts = {
        "images outside any class's folder": len(images) - listed,
        "files that are not named as images": len(everything) - len(images),
    }
    return listings, [f"Left out: {what} ({count:,})." for what, count in counts.items() if count]


def split_of_folder(name: str) -> str | None:
    """Returns the split that a folder's name means, such as Training or val2017, if any.

    Only the last word counts, so seg_train is a split and test_tube is not.
    """
    plain = re.sub(r"([ _-]?(set|data|dataset|dir|images|\d+))+$", "", name.lower())
    return files.SPLIT_WORDS.get("".join(files.words(plain)[-1:]))


def from_manifest(file: Path, encoding: str | None) -> tuple[dict[str, Listing], list[str]]:
    """Lists each split's images from a table of paths and labels, with notes for the user."""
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
        for column in path, label, group, split:
            if column is not None:
                table.word((line, cells), column)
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
    notes = [f"Columns that are not used: {', '.join(unused)}."] if unused else []
    return listings, [*table.notes, *notes]
