"""Listing files, with the label and the split that their folders give them."""

import re
import sys
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path

import numpy as np

from ropeway.errors import UserError
from ropeway.pipelines.data.fields.classes import Classes
from ropeway.pipelines.data.fields.values import Indexable
from ropeway.pipelines.data.readers.files import finding
from ropeway.pipelines.data.readers.files.finding import folder_words, split_of_folder
from ropeway.pipelines.data.source import Examples

_GENERIC_FOLDER = re.compile(r"images?|imgs?|texts?|data|files|unknown|unlabell?ed", re.IGNORECASE)


@dataclass
class Listing:
    """The files of one split, with the label of each."""

    paths: list[str] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)  # the `split_keys` of `Examples`

    def add(self, path: str, label: str, key: str) -> None:
        self.paths.append(path)
        self.labels.append(sys.intern(label))
        self.keys.append(unicodedata.normalize("NFC", key))

    def where(self, chosen: np.ndarray) -> "Listing":
        """Returns the listing of the files for which `chosen` is true."""
        return Listing(*(list(compress(x, chosen)) for x in (self.paths, self.labels, self.keys)))

    def examples(self, inputs: Indexable, classes: Classes) -> Examples:
        """Returns the files as examples, given what was read from each."""
        indices = classes.encode(self.labels, self.paths.__getitem__)
        return Examples(inputs, indices, self.paths, self.keys)


@dataclass
class Folders:
    """The files under a folder: those in a class's folder by split, and those without a class."""

    listings: dict[str, Listing]
    unlabelled: dict[Path, Listing]  # by the folder of a validation or test split
    notes: list[str]


def list_folders(root: Path, kind: str, is_example: Callable[[str], bool]) -> Folders:
    """Lists each split's examples, labelled by their folders, with notes on what was left out."""
    everything = list(finding.files_under(root))
    examples = list(filter(is_example, everything))
    start = len(str(root)) + 1
    # An archive often unpacks into one more folder.
    while len(tops := _top_folders(examples, start)) == 1 and any(*tops.values()):
        if split_of_folder(*tops):
            break
        start += len(*tops) + 1
    has_splits = _are_splits(tops)
    _refuse_unclear_splits(root, tops, has_splits)

    found = Folders({}, {}, [])
    held_out = [name for name in tops if split_of_folder(name) != "train"] if has_splits else []
    without_classes = {name for name in held_out if _has_no_classes(tops[name], tops)}
    for path in examples:
        *folders, _ = path[start:].split("/")
        top = folders.pop(0) if has_splits and folders else ""
        split = split_of_folder(top) or "train"
        if top and len(folders) > 1 and split_of_folder(folders[0]) == split:  # train/train/cat
            folders.pop(0)
        key = path[start:].removeprefix(f"{top}/")
        if top in without_classes:
            found.unlabelled.setdefault(Path(path[:start], top), Listing()).add(path, "", key)
        elif folders:
            found.listings.setdefault(split, Listing()).add(path, folders[0], key)
    listed = sum(len(x.paths) for x in (*found.listings.values(), *found.unlabelled.values()))
    counts = {
        f"{kind} outside any class's folder": len(examples) - listed,
        f"files that are not named as {kind}": len(everything) - len(examples),
    }
    found.notes += finding.left_out(counts)
    trains = [name for name in tops if split_of_folder(name) == "train"]
    if len(trains) > (1 if has_splits else 0):
        role = "the training split" if has_splits else "classes, and not as splits"
        found.notes.append(f"The folders are read as {role}: {', '.join(trains)}.")
    return found


def _top_folders(examples: Sequence[str], start: int) -> dict[str, set[str]]:
    """Maps each top-level folder to its subfolders, with "" for files that lie directly in it."""
    tops: dict[str, set[str]] = {}
    for path in examples:
        if folders := path[start:].split("/")[:-1]:
            tops.setdefault(folders[0], set()).add("".join(folders[1:2]))
    return tops


def _are_splits(tops: Mapping[str, set[str]]) -> bool:
    """Returns whether the top-level folders are splits, and not classes such as freight_train."""
    trains = [name for name in tops if split_of_folder(name) == "train"]
    subfolders = [folder for name in trains for folder in tops[name] if folder]
    if not subfolders:  # no train folder has class folders in it
        qualifiers = {tuple(folder_words(name)[:-1]) for name in tops}
        is_plain = len(trains) == 1 and (len(qualifiers) == 1 or len(folder_words(trains[0])) == 1)
        return is_plain and all(map(split_of_folder, tops))
    have_classes_in_common = len({*subfolders}) < len(subfolders)
    return (
        len(trains) == 1 or have_classes_in_common or any(len(folder_words(x)) == 1 for x in trains)
    )


def _refuse_unclear_splits(root: Path, tops: Mapping[str, set[str]], has_splits: bool) -> None:
    if has_splits and (strays := sorted(name for name in tops if not split_of_folder(name))):
        raise UserError(
            f"{root} has {strays[0]} beside its train folder, which is not a split. Move it away."
        )
    first = next(iter(tops.values()), set())
    are_alike = len(first) > 1 and "" not in first and all(x == first for x in tops.values())
    if are_alike and not has_splits:
        raise UserError(
            f"{' and '.join(list(tops)[:2])} in {root} hold the same folders, so they look like "
            "splits, not classes. Name them train, val and test, or list the files in a manifest."
        )


def _has_no_classes(subfolders: set[str], tops: Mapping[str, set[str]]) -> bool:
    """Returns whether a split's files all lie in its own folder, or in one such as `images`."""
    name = next(iter(subfolders))
    is_a_class = any(name in x for top, x in tops.items() if split_of_folder(top) == "train")
    return len(subfolders) == 1 and (
        not name or (bool(_GENERIC_FOLDER.fullmatch(name)) and not is_a_class)
    )
