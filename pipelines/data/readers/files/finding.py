"""Finding users' files, and reading from their names which split and role they have."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from ropeway.errors import UserError
from ropeway.pipelines.data.fields import pictures

_JUNK_NAMES = {
    "__macosx",
    "__pycache__",
    "@eadir",
    "$recycle.bin",
    "system volume information",
    "lost+found",
    "thumbs.db",
    "desktop.ini",
}
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "t10k"), "test"),
}
_ROLE_WORDS = {
    **dict.fromkeys(("x", "images", "image", "imgs", "inputs", "data", "features"), "inputs"),
    **dict.fromkeys(("y", "labels", "label", "targets", "target"), "labels"),
}


def is_junk(name: str) -> bool:
    """Returns whether a file is hidden, or was left behind by an operating system or editor."""
    return name.startswith((".", "~$")) or name.lower() in _JUNK_NAMES


def is_image(path: str) -> bool:
    """Returns whether a path has the suffix of an image format."""
    return path.lower().endswith(pictures.SUFFIXES)


def require(path: Path, key: str = "dataset.path") -> Path:
    """Returns the path if it exists, and otherwise raises a `UserError` that names `key`."""
    if not path.exists():
        raise UserError(f"{key}={path} does not exist. Check the path.")
    return path


def files_under(folder: Path, depth: int = 64) -> Iterator[str]:
    """Yields the paths of the files in a folder and up to `depth` levels of folders below it.

    The paths are sorted by name. Links are followed, and hidden and system files are skipped.
    """

    def walk(current: str, ancestors: frozenset[str]) -> Iterator[str]:
        try:
            entries = sorted((entry.name, entry.is_dir()) for entry in os.scandir(current))
        except OSError as error:
            raise UserError(f"{current} cannot be read: {error.strerror}.") from error
        for name, is_folder in entries:
            if is_junk(name):
                continue
            path = f"{current}/{name}"
            if not is_folder:
                yield path
            elif len(ancestors) <= depth and (real := os.path.realpath(path)) not in ancestors:
                yield from walk(path, ancestors | {real})

    return walk(str(folder), frozenset([os.path.realpath(folder)]))


def stamp(path: str | Path) -> tuple[int, int, int] | None:
    """Returns a file's size and dates, which change with it even if it is copied with an old date.

    A file that cannot be reached gives None.
    """
    try:
        status = os.stat(path)  # noqa: PTH116 (a Path costs more than the call)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def left_out(counts: Mapping[str, int]) -> list[str]:
    """Returns a note for each kind of file or row of which some are left out."""
    return [f"Left out: {what} ({count:,})." for what, count in counts.items() if count]


def words(name: str) -> list[str]:
    """Splits a name into lower-case words: `xTrain.npy` gives x, train and npy."""
    return re.findall(
        r"[a-z0-9]+",
        re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=^[xyXY])(?=train|val|test)", " ", name).lower(),
    )


def split_of(name: str) -> str | None:
    """Returns "train", "val" or "test" if a word in the name means that split."""
    return next((SPLIT_WORDS[word] for word in reversed(words(name)) if word in SPLIT_WORDS), None)


def split_of_folder(name: str) -> str | None:
    """Returns the split that a folder's name means, such as Training or val2017, if any.

    Only the last word counts, so seg_train is a split and test_tube is not.
    """
    return SPLIT_WORDS.get("".join(folder_words(name)[-1:]))


def folder_words(name: str) -> list[str]:
    """Returns the words of a folder's name, without endings such as `set`, `data` or a number."""
    return words(re.sub(r"([ _-]?(set|data|dataset|dir|images|\d+))+$", "", name.lower()))


def role_of(name: str) -> str | None:
    """Returns "inputs" or "labels" if a word in the name means that, such as x or y."""
    return next((_ROLE_WORDS[word] for word in reversed(words(name)) if word in _ROLE_WORDS), None)
