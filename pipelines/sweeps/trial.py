"""One point of a sweep, as the leading process follows it."""

import enum
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path

from ropeway.conf.job import Job
from ropeway.pipelines.goal import Goal
from ropeway.pipelines.identity import Identity, settings
from ropeway.pipelines.tracking.journal import Journal, fold
from ropeway.pipelines.tracking.run import RunSpec
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.tracking.stored import ID_TAG, History, StoredRun
from ropeway.pipelines.workers.reuse import Verdict


class State(enum.StrEnum):
    """The state of a trial."""

    WAITING = "waiting"
    RUNNING = "running"
    FINISHED = "finished"
    PRUNED = "pruned"
    FAILED = "FAILED"


@dataclass(eq=False)
class Trial:
    """One point of a sweep, with its job, its state, and what its run has logged so far."""

    number: int  # from 0
    point: tuple[str, ...]  # the overrides that vary
    job: Job
    identity: Identity | None  # a pipeline of stages has one for each
    state: State = State.WAITING
    reason: str = ""  # why it runs, or why it does not
    earlier: StoredRun | None = None  # the run that it resumes, or that stands in for it
    journal: Journal | None = None  # once it has been started
    log: Path | None = None
    error: str = ""
    tags: dict[str, str] = field(default_factory=dict)
    history: History = field(default_factory=lambda: defaultdict(dict))
    _offsets: dict[Journal, int] = field(default_factory=dict)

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
    def goal(self) -> Goal:
        """What it is judged by. Only its run can tell, as the task may follow from the data."""
        return Goal.of(self.tags, settings(self.job.config))

    @property
    def progress(self) -> str:
        steps, total = list(self.history.get("train/loss", ())), self.tags.get("train.total_steps")
        return f"{max(steps) / int(total):.0%}" if steps and total else ""

    def repeated(self, number: int) -> "Trial":
        return replace(self, number=number, reason=f"as trial {self.number + 1}", journal=None)

    def settle(self, verdict: Verdict, store: Store) -> None:
        """Take from the store what it holds of this trial."""
        self.reason, self.earlier = verdict.reason, verdict.earlier
        if (run := verdict.earlier) is None:
            return
        self.tags = dict(run.tags)
        curves = {"train/loss", "val/loss", f"val/{self.goal.monitor}"}
        self.history |= {name: {0: x} for name, x in run.metrics.items()}
        self.history |= store.history(run, curves & run.metrics.keys())
        if verdict.is_done:
            self.state = State.PRUNED if run.was_pruned else State.FINISHED
        elif verdict.is_hopeless:
            self.state, self.error = State.FAILED, run.tags.get("error", "It diverged.")

    def retry(self, spec: RunSpec) -> None:
        self.earlier, self.reason = spec.resumes, "resumed after its worker was lost"
        self.journal = spec.journal

    def last(self, metric: str) -> float | None:
        points = self.history.get(metric)
        return points[max(points)] if points else None

    def follow(self) -> None:
        """Read what its worker has added to the journal."""
        if (journal := self.journal) is None or not journal.first_record():
            return
        if records := journal.read(self._offsets.get(journal, 0)):
            self._offsets[journal] = records[-1][1]
            fold(records, self.tags, self.history)
