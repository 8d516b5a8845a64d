"""A run in progress. Each call that logs something appends one record to the run's journal."""

import itertools
import json
import os
import re
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from ropeway.conf.credentials import TYPED_PREFIX, redacted, redacted_error, without_credentials
from ropeway.conf.schema import TrackingConfig
from ropeway.conf.uris import sqlite_file
from ropeway.errors import DISK_FULL, CutOff, UserError
from ropeway.pipelines.reports.formats import figure
from ropeway.pipelines.system.files import make_shared_folder
from ropeway.pipelines.tracking import liveness
from ropeway.pipelines.tracking.client import import_mlflow
from ropeway.pipelines.tracking.journal import FORMAT, Journal
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.tracking.stored import (
    ARTIFACTS_TAG,
    CHECKPOINTS,
    FOLDER_TAG,
    ID_TAG,
    History,
    StoredRun,
    tally,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_KEY, _MAX_VALUE = 250, 6000  # MLflow's limits
_LISTED_ARTIFACTS = 20  # the names of this many always fit into one tag
_MAX_NAME = 100
_NOT_THE_EXPERIMENT = ("tracking", "hydra", "launcher", "sweep")
if TYPE_CHECKING:
    from mlflow.system_metrics.metrics.base_metrics_monitor import BaseMetricsMonitor

_SYSTEM = "system/"
_INTERVAL_VARIABLE = "MLFLOW_SYSTEM_METRICS_SAMPLING_INTERVAL"


@dataclass(frozen=True)
class RunSpec:
    """A run that is about to start: its journal, name, parent, tags and any run it resumes."""

    journal: Journal
    name: str
    parent: str | None = None  # the id of the parent's first journal
    resumes: StoredRun | None = None
    tags: dict[str, str] = field(default_factory=dict)
    attached_to: str | None = None  # the journal id of another process's run, which gets the files

    @property
    def run_id(self) -> str:
        """The id by which `Store.find` finds the run."""
        return self.resumes.tags[ID_TAG] if self.resumes else self.journal.id


class Run:
    """A run in progress, to which a stage or a callback logs params, tags, metrics and artifacts.

    Example:
        >>> run.metrics({"mine/margin": 0.5}, step=10)
        >>> run.text("notes.txt", "The margin looks fine.")
        >>> run.history()["mine/margin"]
        {10: 0.5}
    """

    def __init__(self, spec: RunSpec, earlier: History) -> None:
        self.journal, self.name, self.resumes = spec.journal, spec.name, spec.resumes
        self.given_tags = spec.tags
        self.dataset_name = "data"
        self._earlier = earlier
        self._lasting: set[Path] = set()  # the artifacts that no later one replaces

    def params(self, values: Mapping[str, object]) -> None:
        """Logs params, which cannot be changed afterwards."""
        self.journal.append("params", values=_as_text(values))

    def tags(self, values: Mapping[str, object]) -> None:
        """Sets tags. A later value replaces an earlier one."""
        self.journal.append("tags", values=_as_text(values))

    def metrics(self, values: Mapping[str, float], step: int = 0) -> None:
        """Logs metrics at a step. A value that was logged there before a resume is kept."""
        numbers = {_key(name): float(value) for name, value in values.items()}
        if new := {key: x for key, x in numbers.items() if step not in self._earlier.get(key, ())}:
            self.journal.append("metrics", values=new, step=step)

    def history(self) -> History:
        """Returns each metric's values so far, by step."""
        history = self.journal.history()
        for name, points in self._earlier.items():
            history[name] = dict(sorted((history[name] | points).items()))
        return history

    def dataset(self, sha256: str, origin: str, profile: Mapping[str, object]) -> None:
        """Logs the dataset that the run uses, with its hash, its origin and figures about it."""
        fields = {"name": self.dataset_name, "sha256": sha256, "origin": redacted(origin)}
        self.journal.append("dataset", **fields, profile=profile)

    def model(self, artifact: str) -> None:
        """Lists an artifact, which must be an MLflow model, among the logged models."""
        self.journal.append("model", name=artifact)

    @contextmanager
    def artifact(self, name: str, keep: int | None = None) -> Iterator[Path]:
        """Yields a path to write a file or a folder to, and logs it when the block ends.

        With `keep`, its folder keeps only that many files: this one and those that sort before it.
        """
        path = self.journal.artifacts / name
        path.parent.mkdir(parents=True, exist_ok=True)
        yield path
        self.journal.append("artifact", name=name, keep=keep)
        if keep:
            for old in sorted(file for file in path.parent.iterdir() if file <= path)[:-keep]:
                old.unlink()
        else:
            self._lasting.add(path)

    @contextmanager
    def figure(self, name: str, width: float, height: float) -> Iterator["Figure"]:
        """Yields a Matplotlib figure of a size in inches, and logs it when the block ends."""
        with self.artifact(name) as file, figure(file, width, height) as drawing:
            yield drawing

    def text(self, name: str, content: str) -> None:
        """Logs a text file as an artifact."""
        with self.artifact(name) as path:
            path.write_text(redacted(content), encoding="utf-8", errors="replace")

    def _list_artifacts(self) -> None:
        """Records the run's artifacts, so that a later reuse can tell whether any is gone."""
        files = {x for path in self._lasting for x in (path, *path.rglob("*")) if x.is_file()}
        root = self.journal.artifacts
        totals = tally((str(file.relative_to(root)), file.stat().st_size) for file in files)
        totals.pop(CHECKPOINTS, None)
        listed = dict(sorted(totals.items())[:_LISTED_ARTIFACTS])
        self.tags({ARTIFACTS_TAG: json.dumps(listed, ensure_ascii=False)})


@contextmanager
def start_run(tracking: TrackingConfig, spec: RunSpec) -> Iterator[Run]:
    """Starts or resumes a run for the block, and ends it as FINISHED, FAILED or KILLED."""
    journal = spec.journal
    try:
        make_shared_folder(journal.pending_mark.parent, journal.folder.parent)
        journal.folder.mkdir(exist_ok=True)
        lock = journal.writer_lock().acquire()
    except OSError as error:
        raise UserError(
            f"tracking.dir={tracking.dir} cannot be written: {error.strerror}. Choose another."
        ) from error
    with lock, _full_disk_explained(journal):
        run = _begin(tracking, spec)
        try:
            with _heartbeat(run):
                yield run
        except BaseException as error:
            with suppress(OSError):  # the next command will find that the run is dead
                run.tags({"error": redacted_error(str(error)) or type(error).__name__})
                was_stopped = isinstance(error, KeyboardInterrupt)
                journal.append("end", status="KILLED" if was_stopped else "FAILED")
            raise
        run._list_artifacts()
        journal.append("end", status="FINISHED")


def _begin(tracking: TrackingConfig, spec: RunSpec) -> Run:
    journal, file = spec.journal, sqlite_file(tracking.uri)
    tags = tracking.run_tags | spec.tags
    if not spec.resumes or Store(tracking).started_here(spec.resumes):  # not from another folder
        tags[FOLDER_TAG] = str(Path.cwd())
    journal.append(
        "start",
        format=FORMAT,
        store=without_credentials(tracking.uri),
        store_file=file and os.path.relpath(file, journal.folder),  # still right after a move
        experiment=tracking.experiment,
        name=spec.name,
        parent=spec.parent,
        attached_to=spec.attached_to,
        tags=_as_text({"mlflow.user": liveness.user_name()} | tags),
        whereabouts=liveness.whereabouts(),
    )
    try:
        earlier = Store(tracking).take_over(spec.resumes, journal) if spec.resumes else {}
    except UserError:
        shutil.rmtree(journal.folder)
        raise
    if spec.resumes:
        journal.append("tags", values=_as_text(tags))
    try:
        journal.pending_mark.touch()
    except PermissionError as error:
        raise UserError(
            f"{journal.pending_mark.parent} belongs to another user. Have them make it writable "
            "for you, or choose another tracking.dir."
        ) from error
    return Run(spec, earlier)


@contextmanager
def _heartbeat(run: Run) -> Iterator[None]:
    def beat(ended: threading.Event) -> None:
        while not ended.wait(liveness.HEARTBEAT_SECONDS):
            with suppress(OSError):
                run.tags(liveness.whereabouts())

    with _in_the_background(beat):
        yield


@contextmanager
def _full_disk_explained(journal: Journal) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in DISK_FULL:
            raise
        raise CutOff(
            f"Cannot write to {journal.folder}: {error.strerror}. Earlier checkpoints are whole. "
            "Free some space, or choose another tracking.dir."
        ) from error


def _key(name: str) -> str:
    """Returns a key that MLflow accepts, as one bad key would lose a whole batch of records."""
    words = (re.sub(r"[^\w.\- ]|^\.+", "_", word) for word in name.split("/") if word)
    return "/".join(words)[:_MAX_KEY] or "_"


def _as_text(values: Mapping[str, object]) -> dict[str, str]:
    def storable(value: object) -> str:  # a file name need not be valid Unicode
        return redacted(str(value)).encode(errors="replace").decode()[:_MAX_VALUE]

    return {_key(name): storable(value) for name, value in values.items()}


def run_name(
    lead: Iterable[str], overrides: Iterable[str], choices: Mapping[str, str], id_: str
) -> str:
    """Returns a run's name, made from its overrides, such as `lenet5-digits-lr_0.003-9f3a`.

    The name starts with the words in `lead`. It ends with the end of the id, which tells repeats
    apart.
    """
    words = list(lead)
    for line in redacted(list(overrides)):
        key, _, value = line.lstrip("+~").partition("=")
        if key.split(".")[0] in _NOT_THE_EXPERIMENT or TYPED_PREFIX in value:
            continue
        value = value.strip("'\"").rstrip("/").rpartition("/")[2]
        if re.fullmatch(r"[0-9a-f]{32}", value) or key == "from_run":  # a run's id
            value = value[:8]
        is_self_evident = key in choices and key != "parallel"
        word = value if is_self_evident else f"{key.rpartition('.')[2]}_{value}"
        if word not in words:
            words.append(word)
    safe = (re.sub(r"[^A-Za-z0-9._-]+", "_", word).strip("_") for word in words)
    return "-".join(filter(None, ["-".join(safe)[:_MAX_NAME].strip("-."), id_[-4:]]))


@contextmanager
def logging_system_metrics(run: Run) -> Iterator[None]:
    """Logs the machine's load with MLflow's monitors: every ten seconds, and as the block ends."""
    monitors, seconds = _monitors(), float(os.environ.get(_INTERVAL_VARIABLE, 10))
    earlier = run.history().get(f"{_SYSTEM}cpu_utilization_percentage", {})

    def sample_until_ended(ended: threading.Event) -> None:
        for step in itertools.count(max(earlier, default=-1) + 1):
            is_last = ended.wait(seconds)
            for monitor in monitors:
                monitor.collect_metrics()
                values = monitor.aggregate_metrics()
                monitor.clear_metrics()
                with suppress(OSError):  # a full disk is for the run itself to report
                    run.metrics({_SYSTEM + name: x for name, x in values.items()}, step)
            if is_last:
                return

    with _in_the_background(sample_until_ended):
        yield


@contextmanager
def _in_the_background(work: Callable[[threading.Event], None]) -> Iterator[None]:
    """Runs `work` in a thread. When the block ends, it sets the event and waits for the thread."""
    ended = threading.Event()
    thread = threading.Thread(target=work, args=[ended], daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def _monitors() -> list["BaseMetricsMonitor"]:
    import_mlflow()
    from mlflow.system_metrics.metrics import (
        cpu_monitor,
        disk_monitor,
        gpu_monitor,
        network_monitor,
    )

    monitors: list[BaseMetricsMonitor] = [
        cpu_monitor.CPUMonitor(),
        disk_monitor.DiskMonitor(),
        network_monitor.NetworkMonitor(),
    ]
    with suppress(ImportError, RuntimeError):  # without nvidia-ml-py, or without a card
        monitors.append(gpu_monitor.GPUMonitor())
    return monitors
