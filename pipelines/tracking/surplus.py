"""Finding what can be deleted without losing a record, a registered model, an input or a resume."""

import filecmp
import math
import os
import re
import shutil
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal, get_args

import psutil

from ropeway import disk_cache
from ropeway.errors import RunFailed
from ropeway.pipelines.migrations.caches import OUTDATED
from ropeway.pipelines.system.files import copy_whole, link_or_copy
from ropeway.pipelines.tracking import liveness, registry, shards
from ropeway.pipelines.tracking.client import reason
from ropeway.pipelines.tracking.journal import Journal
from ropeway.pipelines.tracking.named_paths import NamedPaths
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.tracking.stored import CHECKPOINTS, ID_TAG, StoredRun

Kind = Literal["folders", "checkpoints", "caches"]
_IS_AN_INPUT = "named in a run's settings"
_RUN_FOLDER_FILE = re.compile(
    r"artifacts/.*|logs/[^/]*\.log|journal\.jsonl|\.?receipt\.json.*|\.\w+\.lock|\.checkpoint-.*"
)


@dataclass(frozen=True)
class Surplus:
    """A run folder, a run's old checkpoints or a cache, deletable unless `kept_because` is set."""

    kind: Kind
    name: str
    kept_because: str = ""
    files: Sequence[Path] = ()
    remote_bytes: float = 0  # of files that are not on this machine
    delete: Callable[[], object] = lambda: None


def freed_bytes(surplus: Sequence[Surplus]) -> int:
    """Returns the space that deleting gives back. A file counts only if its last link goes."""
    stats = [file.lstat() for each in surplus for file in each.files]
    links = Counter((x.st_dev, x.st_ino) for x in stats)
    gone = {
        (x.st_dev, x.st_ino): x.st_size for x in stats if links[x.st_dev, x.st_ino] == x.st_nlink
    }
    return sum(gone.values()) + int(sum(each.remote_bytes for each in surplus))


class Survey:
    """A listing of this user's run folders, checkpoints and caches. It deletes nothing itself."""

    def __init__(self, store: Store) -> None:
        self._store, user = store, liveness.user_name()
        runs = list(store.runs(f"tags.`{ID_TAG}` LIKE '%'", everywhere=True))
        self._runs = {run.id: run for run in runs if run.tags.get("mlflow.user") == user}
        self._registered = registry.registered_runs(store)
        journals = map(Journal, sorted(store.tracking.dir.glob("[!.]*")))
        self._journals = [journal for journal in journals if journal.first_record()]
        # The store does not list a run that is deleted, not yet delivered, or another store's.
        listed = {run.owner for run in runs}
        others = [x for x in self._journals if x.id not in listed or x.pending_mark.exists()]
        self._named = NamedPaths(runs, others)

    def folders(self) -> Iterator[Surplus]:
        """Yields the run folders in `tracking.dir`."""
        for journal in self._journals:
            why, delete = self._why_folder_stays(journal), journal.remove
            yield Surplus("folders", str(journal.folder), why, _files(journal.folder), 0, delete)

    def checkpoints(self) -> Iterator[Surplus]:
        """Yields the old checkpoints of each of this user's runs in `tracking.experiment`.

        The newest complete checkpoint is never listed, so that the run can still train on.
        """
        for run in (x for x in self._store.runs() if x.id in self._runs and "resumable" in x.tags):
            with self._store.artifacts(run, "the checkpoints") as artifacts:
                sizes = dict(artifacts.sizes(CHECKPOINTS))
            groups = shards.grouped(sizes)
            newest = max((n for n, x in enumerate(groups) if shards.is_complete(x)), default=0)
            if old := [name for group in groups[:newest] for name in group]:
                folder = run.local_artifacts
                known_bytes = sum(sizes[name] for name in old if sizes[name] < 2**62)
                is_named = self._named.includes(run.id, CHECKPOINTS)
                yield Surplus(
                    "checkpoints",
                    f"{len(groups[:newest])} of {run}",
                    self._why_run_stays(run) or (_IS_AN_INPUT if is_named else ""),
                    [folder / name for name in old] if folder else (),
                    0 if folder else known_bytes,
                    partial(self._delete_checkpoints, run, old),
                )

    def caches(self) -> Iterator[Surplus]:
        """Yields the caches that Ropeway can rebuild. All of a user's projects share them.

        Downloads stay, as a machine without a network could not fetch them again.
        """
        is_busy, in_use = any(x.is_alive() for x in self._journals), _open_files()
        for name in get_args(disk_cache.Kind):
            folder = disk_cache.cache_folder(name)
            # ROPEWAY_CACHE may also hold the user's own files.
            pattern = "|".join(filter(None, [disk_cache.NAME_PATTERN, OUTDATED.get(name)]))
            entries = [entry for entry in folder.glob("*") if re.fullmatch(pattern, entry.name)]
            entries = [entry for entry in entries if not self._named.includes(entry.name)]
            if files := [file for entry in entries for file in _files(entry)]:
                why = "in use" if is_busy or in_use & {*map(str, files)} else ""
                yield Surplus("caches", str(folder), why, files, 0, partial(_remove, entries))

    def separate_folders(self) -> None:
        """Ends any sharing of files between the store and the folders of this user's runs."""
        for run in self._runs.values():
            _separate_from_store(run, self._store.tracking.dir)

    def _why_folder_stays(self, journal: Journal) -> str:
        if journal.is_alive():
            return "running"
        if not journal.is_for(self._store.tracking.uri):
            return "for another store"
        receipt = journal.receipt()
        is_sent = receipt.get("ended") and not journal.read(receipt["offset"])
        if journal.pending_mark.exists() or receipt.get("uploads") or not is_sent:
            return "not delivered"
        if (run := self._runs.get(receipt["run_id"])) is None:
            return "deleted in the store, or another user's"
        if why := self._why_run_stays(run):
            return why
        if self._named.includes(journal.id):
            return _IS_AN_INPUT
        if run.status != "FINISHED" and (journal.folder / "logs").exists():
            return "holds the logs of a failure"
        return "" if self._store_has_its_files(run, journal) else "has files that the store lacks"

    def _why_run_stays(self, run: StoredRun) -> str:
        if run.status == "RUNNING":
            return "running"
        if run.id in self._registered or registry.REGISTERED_TAG in run.tags:
            return "registered"
        if run.has_pending_records:
            return "not delivered"
        return "can be resumed" if run.status != "FINISHED" and "resumable" in run.tags else ""

    def _store_has_its_files(self, run: StoredRun, journal: Journal) -> bool:
        names = (str(file.relative_to(journal.folder)) for file in _files(journal.folder))
        if not all(map(_RUN_FOLDER_FILE.fullmatch, names)):
            return False
        with self._store.artifacts(run, "the artifacts") as artifacts:
            stored = dict(artifacts.sizes())
        local = {str(x.relative_to(journal.artifacts)): x for x in _files(journal.artifacts)}
        if run.owner != journal.id:  # a resume has replaced some, and has dropped checkpoints
            return all(name in stored or name.startswith((CHECKPOINTS, "model/")) for name in local)
        older = sorted(name for name in local if name.startswith(f"{CHECKPOINTS}/"))[:-1]
        needed = {name: file for name, file in local.items() if name not in older}
        if not all(stored.get(name) in (x.stat().st_size, math.inf) for name, x in needed.items()):
            return False
        folder = run.local_artifacts  # where an edit that keeps a file's size can be seen too
        return not folder or all(filecmp.cmp(folder / name, x, False) for name, x in needed.items())

    def _delete_checkpoints(self, run: StoredRun, names: Sequence[str]) -> None:
        if self._store.find(run.id).status != run.status:  # the run was resumed meanwhile
            return
        with self._store.artifacts(run, "the checkpoints") as artifacts:
            try:
                for name in names:
                    artifacts.delete(name)
            except Exception as error:  # each store refuses in its own way
                raise RunFailed(
                    f"The store does not delete the checkpoints of {run}: {reason(error)}."
                ) from error


def _files(entry: Path) -> list[Path]:
    return [path for path in (entry, *entry.rglob("*")) if path.is_file() or path.is_symlink()]


def _remove(entries: Sequence[Path]) -> None:
    for entry in entries:
        if entry.is_dir() and not entry.is_symlink():
            shutil.rmtree(entry)
        else:
            entry.unlink()


def _open_files() -> set[str]:
    """Returns the paths that this user's processes have open or mapped."""
    found: set[str] = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error, AttributeError):  # macOS does not tell what is mapped
            if process.uids().real == os.getuid():
                found.update(file.path for file in process.open_files())
                found.update(file.path for file in process.memory_maps())
    return found


def _separate_from_store(run: StoredRun, root: Path) -> None:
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
