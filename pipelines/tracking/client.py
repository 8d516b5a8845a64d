"""A quiet MLflow client, on a store that many processes may be creating at once."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from ropeway.conf.credentials import redacted
from ropeway.conf.uris import SQLITE, sqlite_file
from ropeway.errors import UserError
from ropeway.pipelines.tracking.relocation import follow_move

if TYPE_CHECKING:
    from mlflow import MlflowClient

QUIET = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",  # or its server fetches a list of language models
    "MLFLOW_DISABLE_AGENT_HINT": "1",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}
# MLflow's own retries take minutes. The journal keeps the records, so we can give up early.
_IMPATIENT = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1", "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "0"}


def import_mlflow() -> "type[MlflowClient]":
    """Imports MLflow with quiet defaults and few retries, and returns its client class."""
    for name, value in (QUIET | _IMPATIENT).items():
        os.environ.setdefault(name, value)
    from mlflow import MlflowClient

    return MlflowClient


def check_store(uri: str) -> None:
    """Refuses a SQLite path that can never work. A server is not checked: it may come back."""
    if (file := sqlite_file(uri)) is None:
        return
    nearest = next(path for path in (file, *file.parents) if path.exists())
    if not os.access(nearest, os.W_OK) or (nearest != file and not nearest.is_dir()):
        raise UserError(f"tracking.uri={uri} cannot be written. Choose another place.")
    if file.exists():
        with file.open("rb") as stored:
            if stored.read(15) not in (b"", b"SQLite format 3"):
                raise UserError(
                    f"tracking.uri={uri} is not a SQLite database. Choose another file."
                )


def connect(uri: str) -> "MlflowClient":
    """Returns an MLflow client, after creating a SQLite store or mending a moved one's paths."""
    if file := sqlite_file(uri):
        follow_move(file, artifact_root(file)) if file.exists() else _create(file)
    return import_mlflow()(uri, registry_uri=uri)


def _create(file: Path) -> None:
    """MLflow's migrations survive neither a rival process nor a kill, so they run on a draft."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(file.with_name(f".{file.name}.lock")):
        if file.exists():
            return
        import_mlflow()
        from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

        draft = file.with_name(f".{file.name}.draft")
        for leftover in draft, draft.with_name(f"{draft.name}-journal"):
            leftover.unlink(missing_ok=True)
        SqlAlchemyStore(f"{SQLITE}{draft}", str(artifact_root(file))).engine.dispose()
        draft.replace(file)


def artifact_root(file: Path) -> Path:
    """Returns the folder for a SQLite store's artifacts, which lies beside the database.

    MLflow's default is in whatever folder the process runs in.
    """
    return file.parent / "mlruns"


def reason(error: BaseException) -> str:
    """Returns the message of an error's innermost cause, as one short line without secrets."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    return redacted(str(error) or type(error).__name__).splitlines()[0][:300]
