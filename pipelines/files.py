"""Files that survive a power cut, and folders that several users share."""

import os
import secrets
import shutil
import stat
from contextlib import suppress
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


def write_whole(file: Path, text: str) -> None:
    """Replaces a file so that a crash or a power cut leaves either the old text or the new."""
    draft = file.with_name(f".{file.name}.draft")
    draft.write_text(text)
    flush(draft)
    draft.replace(file)


def link_or_copy(source: Path, destination: Path) -> None:
    """Gives a file a second name, or copies it where a hard link is not possible."""
    if destination.exists() and destination.samefile(source):
        return flush(destination)
    draft = destination.with_name(f".{secrets.token_hex(4)}.draft")
    try:
        try:
            draft.hardlink_to(source.resolve())
        except OSError:
            shutil.copyfile(source, draft)
        flush(draft)
        draft.replace(destination)
    finally:
        draft.unlink(missing_ok=True)
    return flush(destination.parent)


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
