"""A run's folder: its journal, its artifacts, and the files that track their delivery."""

import fcntl
import json
import os
import secrets
import shutil
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict, Unpack

from filelock import FileLock

from ropeway.conf.credentials import without_credentials
from ropeway.conf.schema import TrackingConfig
from ropeway.conf.uris import sqlite_file
from ropeway.pipelines.system.files import flush, make_shared_folder, shared_lock, write_whole
from ropeway.pipelines.tracking import liveness

FORMAT = 3
_REMOVED = ".removed"
Record = dict[str, Any]  # "kind" says which other keys it has


class Receipt(TypedDict, total=False):
    """How far a journal has been delivered, and to which of MLflow's runs."""

    run_id: str
    experiment_id: str
    leader: str  # the journal of another host's run, to which this one only adds artifacts
    offset: int  # the records before this byte are in the store
    ended: bool  # whether the last of those ends the run
    uploads: list[Record]  # the artifacts and models among them that still have to be sent


@dataclass(frozen=True)
class Journal:
    """A run's folder on disk, with the append-only file of its records and its artifacts."""

    folder: Path

    @classmethod
    def new(cls, root: Path) -> "Journal":
        """Returns a journal with a new id under `root`. Its folder is not created yet."""
        return cls(root / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}")

    @classmethod
    def pending(cls, root: Path) -> list["Journal"]:
        """Returns the pending journals under `root`, oldest first, so parents precede children.

        Another user's journals are left out, unless this user may write to them.
        """
        journals = [cls(root / mark.name) for mark in (root / ".pending").glob("*")]
        writable = [journal for journal in journals if journal.is_writable()]
        return sorted(writable, key=lambda journal: (journal.first_record() or {}).get("time", 0))

    @classmethod
    def pending_for(cls, tracking: TrackingConfig) -> list["Journal"]:
        """Returns the pending journals in `tracking.dir` whose records go to `tracking.uri`."""
        return [journal for journal in cls.pending(tracking.dir) if journal.is_for(tracking.uri)]

    @property
    def id(self) -> str:
        return self.folder.name

    @property
    def artifacts(self) -> Path:
        return self.folder / "artifacts"

    @property
    def pending_mark(self) -> Path:
        """The empty file that exists for as long as this journal is pending."""
        # The marks have their own folder, so that listing them stays fast as finished runs pile up.
        return self.folder.parent / ".pending" / self.id

    @property
    def _file(self) -> Path:
        return self.folder / "journal.jsonl"

    @property
    def _receipt_file(self) -> Path:
        return self.folder / "receipt.json"

    def writer_lock(self) -> FileLock:
        """Returns the lock that a live run holds. The system frees it however the process ends."""
        return FileLock(self.folder / ".writer.lock")

    def delivery_lock(self) -> FileLock:
        """Returns the lock that lets only one process at a time deliver this journal."""
        return shared_lock(self.folder / ".delivery.lock")

    def is_writable(self) -> bool:
        """Returns whether this user may write to the journal and its folder."""
        return os.access(self.folder, os.W_OK) and os.access(self._file, os.W_OK)

    def is_alive(self) -> bool:
        """Returns whether the run's process is alive, judged by its lock or else its heartbeat."""
        whereabouts = (self.first_record() or {}).get("whereabouts", {})
        if not liveness.is_here(whereabouts):  # a lock may not reach across a network file system
            return self._has_heartbeat(whereabouts)
        try:
            # A shared lock on a file opened for reading, so that any user can ask, and all at once.
            with (self.folder / ".writer.lock").open("rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            return False
        except OSError:  # the file system has no locks, or the file is private
            return self._has_heartbeat(whereabouts)
        return False

    def _has_heartbeat(self, whereabouts: dict[str, str]) -> bool:
        return not self.has_ended() and liveness.has_recent_heartbeat(
            whereabouts, self._file.stat().st_mtime
        )

    def has_ended(self) -> bool:
        """Returns whether the last record ends the run."""
        with self._file.open("rb") as file:
            file.seek(max(0, self._file.stat().st_size - 200))
            return b'"kind": "end"' in file.read().strip().rpartition(b"\n")[2]

    def is_for(self, uri: str) -> bool:
        """Returns whether the records go to this store. Without a start record, any store fits."""
        if (start := self.first_record()) is None:
            return True
        if (file := sqlite_file(uri)) and start.get("store_file"):
            moved = (self.folder / start["store_file"]).resolve()
            return file in (moved, sqlite_file(start["store"]))
        return without_credentials(uri) == start.get("store")

    def append(self, kind: str, **fields: object) -> None:
        """Appends a record, stamped with the current time in milliseconds."""
        record = {"kind": kind, "time": round(time.time() * 1000), **fields}
        with self._file.open("ab", buffering=0) as file:  # one write, so threads do not interleave
            # The line break comes first, so that a record cut off by a crash stays on its own line.
            line = f"\n{json.dumps(record)}\n".encode()
            while line:
                line = line[file.write(line) :]

    def read(self, offset: int = 0) -> list[tuple[Record, int]]:
        """Returns the complete records from a byte offset on, each with the offset after it."""
        records = []
        with self._file.open("rb") as file:
            file.seek(offset)
            for line in file:
                offset += len(line)
                if line.endswith(b"}\n") and (record := _parsed(line)):
                    records.append((record, offset))
        return records

    def history(self) -> dict[str, dict[int, float]]:
        """Returns the logged values, by metric and step."""
        return fold(self.read(), {}, defaultdict(dict))[1]

    def tags(self) -> dict[str, str]:
        """Returns the latest value of each tag that was set after the start record."""
        return fold(self.read(), {}, defaultdict(dict))[0]

    def first_record(self) -> Record | None:
        """Returns the start record, or None if the journal is missing or damaged."""
        try:
            with self._file.open("rb") as file:
                first = next(filter(None, map(_parsed, file)), None)
        except OSError:
            return None
        return first if first and first["kind"] == "start" else None

    def receipt(self) -> Receipt:
        """Returns MLflow's ids for the run, and the offset up to which records are delivered."""
        try:
            receipt = json.loads(self._receipt_file.read_bytes())
        except (FileNotFoundError, ValueError):
            return {}
        return Receipt(**receipt) if isinstance(receipt, dict) else {}

    def write_receipt(self, **fields: Unpack[Receipt]) -> None:
        """Updates these fields of the receipt, and keeps the others."""
        flush(self._file)  # or a power cut could leave a receipt for records that are gone
        write_whole(self._receipt_file, json.dumps(self.receipt() | fields))

    def remove(self) -> None:
        """Deletes the folder. An empty file stays, by which `started` still knows the run."""
        if run_id := self.receipt().get("run_id"):
            make_shared_folder(self.folder.parent / _REMOVED, self.folder.parent)
            (self.folder.parent / _REMOVED / f"{self.id}-{run_id}").touch()
        shutil.rmtree(self.folder)

    def started(self, run_id: str) -> bool:
        """Returns whether this journal is this user's, and became the store's run of that id."""
        is_its_run = self.receipt().get("run_id") == run_id
        proof = self._file if is_its_run else self.folder.parent / _REMOVED / f"{self.id}-{run_id}"
        return proof.is_file() and proof.stat().st_uid == os.getuid()

    def set_damage_aside(self) -> list[str]:
        """Gives up a damaged journal or moves a damaged receipt away, and returns what it did."""
        if self.first_record() is None:
            self.pending_mark.unlink(missing_ok=True)
            return [f"{self._file} is damaged, so no more of it is delivered. Its files stay."]
        if self._receipt_file.exists() and not self.receipt():
            aside = self._receipt_file.replace(self.folder / "receipt.json.damaged")
            return [f"A damaged receipt was set aside as {aside}. Its run is delivered again."]
        return []


def fold(
    records: list[tuple[Record, int]], tags: dict[str, str], history: dict[str, dict[int, float]]
) -> tuple[dict[str, str], dict[str, dict[int, float]]]:
    """Adds the records' tags and metrics to `tags` and `history` in place, and returns both."""
    for record, _ in records:
        if record["kind"] == "tags":
            tags |= record["values"]
        elif record["kind"] == "metrics":
            for name, value in record["values"].items():
                history[name][record["step"]] = value
    return tags, history


def _parsed(line: bytes) -> Record | None:
    try:
        record = json.loads(line)
    except ValueError:
        return None
    return record if isinstance(record, dict) and "kind" in record else None
