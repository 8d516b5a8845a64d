"""Files that survive a power cut, and folders that several users share."""

import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

_OTHERS_WRITE = stat.S_IWGRP | stat.S_IWOTH


def flush(path: Path) -> None:
    """Returns once a file's content, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with suppress(OSError):  # some network file systems do not support fsync
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_whole(file: Path, text: str | bytes) -> None:
    """Replaces a file so that a crash or a power cut leaves either the old text or the new."""
    draft = file.with_name(f".{file.name}.draft")
    draft.write_bytes(text.encode() if isinstance(text, str) else text)
    flush(draft)
    draft.replace(file)


def link_or_copy(source: Path, destination: Path) -> None:
    """Gives a file a second name, or copies it where a hard link is not possible."""
    with _replacing(destination) as draft:
        try:
            draft.hardlink_to(source.resolve())
        except OSError:
            _copy(source, draft)


def copy_whole(source: Path, destination: Path) -> None:
    """Replaces a file with a copy of another, so that editing either leaves the other as it is."""
    with _replacing(destination) as draft:
        _copy(source, draft)


def move_whole(source: Path, destination: Path) -> None:
    """Moves a file, so that a crash or a power cut leaves it whole in at least one place."""
    link_or_copy(source, destination)
    source.unlink(missing_ok=True)


@contextmanager
def _replacing(file: Path) -> Iterator[Path]:
    """Yields a free path, whose file takes the place of `file` after the block."""
    draft = file.with_name(f".{secrets.token_hex(4)}.draft")
    try:
        yield draft
        flush(draft)
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)
    flush(file.parent)


def _copy(source: Path, destination: Path) -> None:
    """Copies a file. On Btrfs and XFS, the copy takes no room until one of the two is changed."""
    with source.open("rb") as reader, destination.open("wb") as writer:
        # macOS lacks the call, and Linux refuses it between some file systems.
        with suppress(AttributeError, OSError):
            while os.copy_file_range(reader.fileno(), writer.fileno(), 2**30):
                pass
        shutil.copyfileobj(reader, writer)  # whatever is left


def shared_lock(file: Path) -> FileLock:
    """Returns a lock that every user who can reach its folder may take."""
    return FileLock(file, mode=0o666)


def inherit_write_permissions(path: Path) -> None:
    """Makes a new file or folder writable by all who may write in its parent, whatever the umask.

    It does nothing in a sticky folder such as /tmp, where everyone may write.
    """
    folder_mode = path.parent.stat().st_mode
    if not folder_mode & stat.S_ISVTX:
        _add_mode(path, folder_mode & _OTHERS_WRITE)


def make_shared_folder(folder: Path, root: Path) -> None:
    """Makes `root` and the folders from there down to `folder`, writable by the same users."""
    if folder.is_dir():
        return
    if folder != root:
        make_shared_folder(folder.parent, root)
    folder.mkdir(parents=True, exist_ok=True)
    if folder == root:
        inherit_write_permissions(folder)
    else:
        _add_mode(folder, folder.parent.stat().st_mode & (_OTHERS_WRITE | stat.S_ISVTX))


def _add_mode(path: Path, bits: int) -> None:
    with suppress(OSError):  # another user made it first, or the file system has no modes
        if bits:
            path.chmod(path.stat().st_mode | bits)
