"""What a stage records with. Every call is one append to the journal."""

import getpass
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from ropeway.conf.schema import TrackingConfig
from ropeway.conf.uris import without_credentials
from ropeway.errors import UserError
from ropeway.pipelines.tracking.journal import FORMAT, Journal

_MAX_KEY, _MAX_VALUE = 250, 6000  # MLflow's limits


class Run:
    def __init__(self, journal: Journal, name: str) -> None:
        self.journal, self.name = journal, name
        self.dataset_name = "data"

    def params(self, values: Mapping[str, object]) -> None:
        self.journal.append("params", values=_as_text(values))

    def tags(self, values: Mapping[str, object]) -> None:
        self.journal.append("tags", values=_as_text(values))

    def metrics(self, values: Mapping[str, float], step: int = 0) -> None:
        numbers = {_key(name): float(value) for name, value in values.items()}
        self.journal.append("metrics", values=numbers, step=step)

    def dataset(self, sha256: str, origin: str, profile: Mapping[str, object]) -> None:
        self.journal.append(
            "dataset", name=self.dataset_name, sha256=sha256, origin=origin, profile=profile
        )

    @contextmanager
    def artifact(self, name: str) -> Iterator[Path]:
        """A path to write a file or a folder to. It is logged when the block ends."""
        path = self.journal.artifacts / name
        path.parent.mkdir(parents=True, exist_ok=True)
        yield path
        self.journal.append("artifact", name=name)

    def text(self, name: str, content: str) -> None:
        with self.artifact(name) as path:
            path.write_text(without_credentials(content), encoding="utf-8", errors="replace")


@contextmanager
def start_run(
    tracking: TrackingConfig, journal: Journal, name: str, parent: str | None = None
) -> Iterator[Run]:
    """A run that ends as FINISHED, FAILED or KILLED, as the block does."""
    try:
        journal.folder.mkdir(parents=True, exist_ok=True)
        journal.pending_mark.parent.mkdir(exist_ok=True)
    except OSError as error:
        raise UserError(
            f"tracking.dir={tracking.dir} cannot be written: {error.strerror}. Choose another."
        ) from error
    run = Run(journal, name)
    with journal.writer_lock():
        journal.append(
            "start",
            format=FORMAT,
            store=without_credentials(tracking.uri),
            experiment=tracking.experiment,
            name=name,
            parent=parent,
            user=user_name(),
        )
        journal.pending_mark.touch()
        try:
            yield run
        except BaseException as error:
            run.tags({"error": str(error) or type(error).__name__})
            journal.append("end", status="FAILED" if isinstance(error, Exception) else "KILLED")
            raise
        journal.append("end", status="FINISHED")


def user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return "unknown"


def _key(name: str) -> str:
    """One key that MLflow rejects would lose the whole batch that it is sent in."""
    parts = (re.sub(r"[^\w.\- ]|^\.+", "_", part) for part in name.split("/") if part)
    return "/".join(parts)[:_MAX_KEY] or "_"


def _as_text(values: Mapping[str, object]) -> dict[str, str]:
    return {
        _key(name): without_credentials(str(value))[:_MAX_VALUE] for name, value in values.items()
    }
