"""Finding what can be deleted without losing a record, a registered model or a resume."""

import os
import re
import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import psutil

from ropeway.conf.folders import cache_folder
from ropeway.pipelines.tracking import liveness, registry, shards
from ropeway.pipelines.tracking.journal import Journal
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.tracking.stored import ID_TAG, StoredRun

Kind = Literal["folders", "checkpoints", "caches"]
# Each cache folder, with a pattern for the entries that may be deleted: ROPEWAY_CACHE may also hold
# the user's own files. Downloads stay, as a machine without a network could not fetch them again.
_CACHES = {
    "xla": r".*-[0-9a-f]{64}-(cache|atime)",
    "images": r"[0-9a-f]{24}",
    "text": r"[0-9a-f]{24}(\.lock)?",
    "native": r"[0-9a-f]{24}\.(so|lock|sha256)",
    "ascend": r"kernels-[0-9a-f]{16}\.json",
}
_CHECKPOINTS = "checkpoints"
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
        runs = store.runs(f"tags.`{ID_TAG}` LIKE '%'", everywhere=True)
        self._runs = {run.id: run for run in runs if run.tags.get("mlflow.user") == user}
        self._registered = registry.registered_runs(store)
        journals = map(Journal, sorted(store.tracking.dir.glob("[!.]*")))
        self._journals = [journal for journal in journals if journal.first_record()]

    def folders(self) -> Iterator[Surplus]:
        """Yields the run folders in `tracking.dir`."""
        for journal in self._journals:
            reason, delete = self._why_folder_stays(journal), journal.remove
            yield Surplus("folders", str(journal.folder), reason, _files(journal.folder), 0, delete)

    def checkpoints(self) -> Iterator[Surplus]:
        """Yields the old checkpoints of each of this user's runs in `tracking.experiment`.

        The newest complete checkpoint is never listed, so that the run can still train on.
        """
        for run in (x for x in self._store.runs() if x.id in self._runs and "resumable" in x.tags):
            with self._store.artifacts(run, "the checkpoints") as artifacts:
                sizes = dict(artifacts.sizes(_CHECKPOINTS))
            groups = shards.grouped(sizes)
            newest = max((n for n, x in enumerate(groups) if shards.is_complete(x)), default=0)
            if old := [name for group in groups[:newest] for name in group]:
                folder = run.local_artifacts
                known_bytes = sum(sizes[name] for name in old if sizes[name] < 2**62)
                yield Surplus(
                    "checkpoints",
                    f"{len(groups[:newest])} of {run}",
                    self._why_run_stays(run),
                    [folder / name for name in old] if folder else (),
                    0 if folder else known_bytes,
                    partial(self._delete_checkpoints, run, old),
                )

    def caches(self) -> Iterator[Surplus]:
        """Yields the caches that Ropeway can rebuild. All of a user's projects share them."""
        is_busy, in_use = any(x.is_alive() for x in self._journals), _open_files()
        for name, pattern in _CACHES.items():
            folder = cache_folder(name)
            entries = [entry for entry in folder.glob("*") if re.fullmatch(pattern, entry.name)]
            if files := [file for entry in entries for file in _files(entry)]:
                reason = "in use" if is_busy or in_use & {*map(str, files)} else ""
                yield Surplus("caches", str(folder), reason, files, 0, partial(_remove, entries))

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
        if reason := self._why_run_stays(run):
            return reason
        if run.status != "FINISHED" and (journal.folder / "logs").exists():
            return "holds the logs of a failure"
        return "" if self._store_has_its_files(run, journal) else "has files that the store lacks"

    def _why_run_stays(self, run: StoredRun) -> str:
        if run.status == "RUNNING":
            return "running"
        if run.id in self._registered or registry.REGISTERED_TAG in run.tags:
            return "registered"
        if run.journal and run.journal.pending_mark.exists():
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
            return all(
                name in stored or name.startswith((_CHECKPOINTS, "model/")) for name in local
            )
        older = sorted(name for name in local if name.startswith(f"{_CHECKPOINTS}/"))[:-1]
        needed = {name: file for name, file in local.items() if name not in older}
        return all(stored.get(name, -1) >= file.stat().st_size for name, file in needed.items())

    def _delete_checkpoints(self, run: StoredRun, names: Sequence[str]) -> None:
        if self._store.find(run.id).status == run.status:  # the run was not resumed meanwhile
            with self._store.artifacts(run, "permission to delete checkpoints") as artifacts:
                for name in names:
                    artifacts.delete(name)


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
