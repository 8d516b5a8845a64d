"""Keeping a run's folder, which its user may edit, apart from the files in the store."""

from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from ropeway.errors import RunFailed
from ropeway.pipelines.system.files import copy_whole, link_or_copy
from ropeway.pipelines.tracking.journal import Journal
from ropeway.pipelines.tracking.stored import StoredRun

CHECKPOINTS = "checkpoints"


def separate_from_store(run: StoredRun, root: Path) -> None:
    """Gives the run's folder under `root` its own copy of each file that has a hard link elsewhere.

    A checkpoint that is one file with the store's is left to the store, as delivery would leave it.
    """
    journal = Journal(root / run.owner) if run.owner else None
    if not (journal and journal.first_record()):
        journal = run.journal
    if not journal or not journal.is_writable() or journal.is_alive():
        return
    names: dict[int, list[Path]] = defaultdict(list)  # by inode
    for file in journal.artifacts.rglob("*"):
        if file.is_file() and not file.is_symlink():
            names[file.stat().st_ino].append(file)
    for first, *others in names.values():
        if first.stat().st_nlink == 1 + len(others):
            continue
        if _is_the_stores_checkpoint(first, run):
            first.unlink()
            continue
        try:
            copy_whole(first, first)
            for other in others:
                link_or_copy(first, other)
        except OSError as error:
            raise RunFailed(
                f"{first} is also the store's file, and cannot be replaced by a copy: "
                f"{error.strerror}. Mend that, or delete {journal.artifacts}."
            ) from error


def _is_the_stores_checkpoint(file: Path, run: StoredRun) -> bool:
    with suppress(OSError):
        if run.local_artifacts and file.parent.name == CHECKPOINTS:
            return file.samefile(run.local_artifacts / CHECKPOINTS / file.name)
    return False
