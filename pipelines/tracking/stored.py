"""A run as it is read from the store, and the names of Ropeway's tags and files on it."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from ropeway.conf.tags import is_users_tag
from ropeway.pipelines.migrations import runs as migrations
from ropeway.pipelines.tracking import liveness
from ropeway.pipelines.tracking.goal import Goal
from ropeway.pipelines.tracking.journal import Journal

if TYPE_CHECKING:
    from mlflow.entities import Run
    from mlflow.store.entities import PagedList

ID_TAG = "ropeway.id"  # the first journal's id
OWNER_TAG = "ropeway.journal"  # the folder of the journal that currently writes to the run
WEIGHTS_TAG = "weights.run"  # on a pipeline, or a reused stage: the run that has its weights
PRUNED_TAG = "pruned_at"  # the step at which a search gave the trial up
DEFAULT_KERNELS = "default"  # the value of device.kernels if the compiler makes all kernels
TRAIN_SHARE_TAG = "data.train_share"  # of all the examples that were read
PLACES_TAG = "device.history"  # such as "cpu ×1 from step 0; ascend ×8 from step 400"
ARTIFACTS_TAG = "artifacts"  # JSON: each artifact's file count and bytes when the run finished
BEST_TAG = "sweep.best"  # on a sweep: the overrides of its best trial
MIXED_TAG = "identity.mixed"  # what a resume changed; a run with this tag is never reused
ATTEMPT_TAG = "ropeway.attempt."  # plus an attempt's id; other hosts find the run by this tag
FOLDER_TAG = "project.folder"  # the working folder of the command that started the run
VIEW_TAG = "sweep.view"  # on a sweep: the path of the UI's page that shows its trials
CHECKPOINTS = "checkpoints"  # the folder among a run's artifacts
CONFIG_FILE = "config/config.yaml"
TRIALS_FILE = "sweep/trials.json"  # on a sweep: the id of each trial's run, reused ones included
History = dict[str, dict[int, float]]  # by metric and step
_PAGE = 200
_Found = TypeVar("_Found")


@dataclass(frozen=True)
class StoredRun:
    """A snapshot of a run in the store: its status, params, tags and last metrics."""

    id: str
    experiment_id: str
    name: str
    status: str
    started: float  # seconds since 1970
    params: dict[str, str]
    metrics: dict[str, float]  # each metric's last value
    tags: dict[str, str]
    artifact_uri: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "params", migrations.params(self.params))
        object.__setattr__(self, "metrics", migrations.metrics(self.metrics))

    @classmethod
    def of(cls, run: "Run") -> "StoredRun":
        """Converts one of MLflow's `Run` objects."""
        info, data = run.info, run.data
        return cls(
            id=info.run_id,
            experiment_id=info.experiment_id,
            name=info.run_name,
            status=info.status,
            started=info.start_time / 1000,
            params=data.params,
            metrics=data.metrics,
            tags=data.tags,
            artifact_uri=info.artifact_uri,
        )

    def __str__(self) -> str:
        return f"{self.name} ({self.id[:8]})"

    @property
    def resumes(self) -> int:
        """The number of times that the run was resumed."""
        return sum(key.startswith("resume.") for key in self.params)

    @property
    def has_weights(self) -> bool:
        return {"weights.step", "weights.sha256"} <= self.tags.keys()

    @property
    def goal(self) -> Goal:
        return Goal.of(self.tags, self.params)

    @property
    def has_scores(self) -> bool:
        return bool({"test/loss", "best/val/loss"} & self.metrics.keys())

    @property
    def is_sweep(self) -> bool:
        return "sweep.key" in self.tags

    @property
    def has_ranked_its_trials(self) -> bool:
        """Whether a sweep has come to its end, even if some of its trials failed."""
        return self.status not in ("RUNNING", "KILLED")

    @property
    def was_pruned(self) -> bool:
        return PRUNED_TAG in self.tags

    @property
    def devices(self) -> set[str]:
        """The devices that the run trained on, such as "cpu ×2". A resume can add another."""
        places = self.tags.get(PLACES_TAG, "").split("; ")
        return {place.partition(" from")[0] for place in places if place}

    @property
    def kernels(self) -> str:
        """The kernels that the run last computed with, or was about to if it died before that."""
        planned = self.tags.get("identity.kernels") or DEFAULT_KERNELS
        return self.tags.get("device.kernels", planned)

    @property
    def users_tags(self) -> dict[str, str]:
        return {name: x for name, x in sorted(self.tags.items()) if is_users_tag(name)}

    def tags_under(self, prefix: str) -> dict[str, str]:
        """Returns the tags whose names start with a prefix, without that prefix."""
        return {k.removeprefix(prefix): v for k, v in self.tags.items() if k.startswith(prefix)}

    def choice(self, group: str) -> str | None:
        """Returns the option that the run chose in a config group, or that a resume changed to."""
        return self.tags.get(f"choice.{group}", self.params.get(group))

    @property
    def owner(self) -> str | None:
        """The id of the journal that writes to the run."""
        return Path(self.tags[OWNER_TAG]).name if OWNER_TAG in self.tags else None

    @property
    def has_pending_records(self) -> bool:
        return bool(self.journal and self.journal.pending_mark.exists())

    @property
    def journal(self) -> Journal | None:
        """The journal that writes to the run, or None if this machine cannot read it."""
        journal = Journal(Path(self.tags.get(OWNER_TAG, "")))
        return journal if OWNER_TAG in self.tags and journal.first_record() else None

    @property
    def local_artifacts(self) -> Path | None:
        """The folder of the run's artifacts, or None unless the store names a plain path."""
        is_plain = re.fullmatch(r"/[^%?#;]*", self.artifact_uri)
        return Path(self.artifact_uri) if is_plain else None

    def is_alive(self) -> bool:
        """Returns whether the run's process is alive, judged by its journal or its heartbeat."""
        if self.journal:
            return self.journal.is_alive()
        heartbeat = float(self.tags.get(liveness.HEARTBEAT_TAG, "inf"))
        return self.status == "RUNNING" and liveness.has_recent_heartbeat(self.tags, heartbeat)


def last_used_key() -> str:
    """Returns the name of the tag that says when this user last typed a sweep's command."""
    return "sweep.last_used." + re.sub(r"\W", "_", liveness.user_name())


def can_resume(tags: Mapping[str, str]) -> bool:
    """Returns whether a run's tags show that it is resumable and has not diverged."""
    return "resumable" in tags and "diverged_at" not in tags


def tally(sizes: Iterable[tuple[str, float]]) -> dict[str, tuple[int, float]]:
    """Returns the number of files and of bytes under each top-level name, from files' sizes."""
    totals: dict[str, tuple[int, float]] = {}
    for name, size in sizes:
        files, total = totals.get(top := name.partition("/")[0], (0, 0))
        totals[top] = files + 1, total + size
    return totals


def paged(search: Callable[..., "PagedList[_Found]"], *arguments: object) -> Iterator[_Found]:
    """Yields every result of an MLflow search function, page after page."""
    token = None
    while True:
        page = search(*arguments, max_results=_PAGE, page_token=token)
        yield from page
        if not (token := page.token):
            return
