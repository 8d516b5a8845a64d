"""One point of a sweep, as the leading process follows it."""

import enum
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path

from ropeway.conf.schema import Job
from ropeway.pipelines.identity import Identity
from ropeway.pipelines.tracking.journal import Journal
from ropeway.pipelines.tracking.stored import ID_TAG, History, StoredRun


class State(enum.StrEnum):
    WAITING = "waiting"
    RUNNING = "running"
    FINISHED = "finished"
    PRUNED = "pruned"
    FAILED = "FAILED"


@dataclass(eq=False)
class Trial:
    number: int  # from 0
    point: tuple[str, ...]  # the overrides that vary
    job: Job
    identity: Identity
    state: State = State.WAITING
    reason: str = ""  # why it runs, or why it does not
    earlier: StoredRun | None = None  # the run that it resumes, or that stands in for it
    journal: Journal | None = None  # once it has been started
    log: Path | None = None
    error: str = ""
    tags: dict[str, str] = field(default_factory=dict)
    history: History = field(default_factory=lambda: defaultdict(dict))
    _offset: int = 0

    @property
    def label(self) -> str:
        return " ".join(self.point) or "(no overrides)"

    @property
    def run_id(self) -> str | None:
        """By which `Store.find` finds its run."""
        if self.earlier:
            return self.earlier.tags[ID_TAG]
        return self.journal.id if self.journal and self.journal.first_record() else None

    @property
    def progress(self) -> str:
        steps, total = list(self.history.get("train/loss", ())), self.tags.get("train.total_steps")
        return f"{max(steps) / int(total):.0%}" if steps and total else ""

    def repeated(self, number: int) -> "Trial":
        return replace(self, number=number, reason=f"as trial {self.number + 1}", journal=None)

    def last(self, metric: str) -> float | None:
        points = self.history.get(metric)
        return points[max(points)] if points else None

    def follow(self) -> None:
        """Read what its worker has added to the journal."""
        if self.journal is None or not self.journal.first_record():
            return
        for record, self._offset in self.journal.read(self._offset):  # noqa: B020
            if record["kind"] == "tags":
                self.tags |= record["values"]
            elif record["kind"] == "metrics":
                for name, value in record["values"].items():
                    self.history[name][record["step"]] = value
