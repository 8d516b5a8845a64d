"""A run's folder: the journal of its records, and the marks that show how far they have come."""

import json
import secrets
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ropeway.conf.credentials import without_credentials
from ropeway.conf.uris import SQLITE
from ropeway.pipelines.tracking import liveness

FORMAT = 1
Record = dict[str, Any]  # "kind" says which other keys it has


@dataclass(frozen=True)
class Journal:
    """A run's folder on disk, with the append-only file of its records and its artifacts."""

    folder: Path

    @classmethod
    def new(cls, root: Path) -> "Journal":
        return cls(root / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}")

    @classmethod
    def pending(cls, root: Path) -> list["Journal"]:
        """Those that MLflow does not hold whole, parents before their children."""
        marks = (root / ".pending").glob("*")
        journals = [cls(root / mark.name) for mark in marks]
        found = [(start["time"], j) for j in journals if (start := j.first_record())]
        return [journal for _, journal in sorted(found, key=lambda pair: pair[0])]

    @property
    def id(self) -> str:
        return self.folder.name

    @property
    def artifacts(self) -> Path:
        return self.folder / "artifacts"

    @property
    def pending_mark(self) -> Path:
        # Kept apart, so that finding them does not slow down as finished runs pile up.
        return self.folder.parent / ".pending" / self.id

    @property
    def _file(self) -> Path:
        return self.folder / "journal.jsonl"

    def writer_lock(self) -> FileLock:
        """Held for as long as the run is alive. The system frees it however the process ends."""
        return FileLock(self.folder / ".writer.lock")

    def delivery_lock(self) -> FileLock:
        return FileLock(self.folder / ".delivery.lock")

    def is_alive(self) -> bool:
        whereabouts = (self.first_record() or {}).get("whereabouts", {})
        if not liveness.is_here(whereabouts):  # a lock may not reach across a network file system
            return not self.has_ended() and liveness.beats(whereabouts, self._file.stat().st_mtime)
        try:
            # With patience, or two processes that only ask would take each other for the writer.
            with self.writer_lock().acquire(timeout=0.1, poll_interval=0.02):
                return False
        except Timeout:
            return True

    def has_ended(self) -> bool:
        with self._file.open("rb") as file:
            file.seek(max(0, self._file.stat().st_size - 200))
            return b'"kind": "end"' in file.read().strip().rpartition(b"\n")[2]

    def is_for(self, uri: str) -> bool:
        start = self.first_record() or {}
        file = start.get("store_file")
        return without_credentials(uri) in (
            start.get("store"),
            file and f"{SQLITE}{(self.folder / file).resolve()}",
        )

    def append(self, kind: str, **fields: Any) -> None:
        record = {"kind": kind, "time": round(time.time() * 1000), **fields}
        with self._file.open("ab", buffering=0) as file:  # one write, so threads do not interleave
            # The line break comes first, so that a record cut off by a crash stays on its own line.
            line = f"\n{json.dumps(record)}\n".encode()
            while line:
                line = line[file.write(line) :]

    def read(self, offset: int = 0) -> list[tuple[Record, int]]:
        """The whole records from a byte offset on, each with the offset that follows it."""
        records = []
        with self._file.open("rb") as file:
            file.seek(offset)
            for line in file:
                offset += len(line)
                if line.endswith(b"}\n") and (record := _parsed(line)):
                    records.append((record, offset))
        return records

    def history(self) -> dict[str, dict[int, float]]:
        """By metric and step."""
        return fold(self.read(), {}, defaultdict(dict))[1]

    def tags(self) -> dict[str, str]:
        return fold(self.read(), {}, defaultdict(dict))[0]

    def first_record(self) -> Record | None:
        try:
            with self._file.open("rb") as file:
                return next(filter(None, map(_parsed, file)), None)
        except OSError:
            return None

    def receipt(self) -> dict[str, Any]:
        """MLflow's ids for the run, and the offset up to which it has the records."""
        file = self.folder / "receipt.json"
        return json.loads(file.read_text()) if file.exists() else {}

    def write_receipt(self, **fields: Any) -> None:
        draft = self.folder / "receipt.json.new"
        draft.write_text(json.dumps(self.receipt() | fields))
        draft.replace(self.folder / "receipt.json")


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
        return json.loads(line)
    except ValueError:
        return None
