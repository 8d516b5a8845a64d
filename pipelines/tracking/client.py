"""Opening a quiet MLflow client, even while other processes are creating the same store."""

import importlib.metadata
import logging
import os
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

from ropeway.conf.credentials import redacted, without_credentials
from ropeway.conf.uris import sqlite_file, sqlite_uri
from ropeway.errors import UserError
from ropeway.interpreter import environment
from ropeway.pipelines.system.files import (
    inherit_write_permissions,
    make_shared_folder,
    shared_lock,
)
from ropeway.pipelines.tracking.relocation import artifact_root, follow_move, location_of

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
_ATTEMPTS = 4
_FEW_RETRIES = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": str(_ATTEMPTS - 1),
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "0",
    "MLFLOW_HTTP_REQUEST_BACKOFF_JITTER": "0.5",
    "MLFLOW_HTTP_RESPECT_RETRY_AFTER_HEADER": "false",
}
_CONNECTING = threading.Lock()  # MLflow's imports are circular, so two threads may not make them
_TIMEOUT = "MLFLOW_HTTP_REQUEST_TIMEOUT"
_PATIENT_SECONDS = 120  # MLflow's own default
_SLOWEST_BYTES_A_SECOND = 100_000  # at which a server may pass a file on before it answers
_BUILT_IN_SCHEMES = r"https?|sqlite|postgresql|mysql|mssql|databricks(-uc)?|uc"


def import_mlflow() -> "type[MlflowClient]":
    """Imports MLflow with quiet defaults and few retries, and returns its client class."""
    for name, value in (QUIET | _FEW_RETRIES).items():
        os.environ.setdefault(name, value)
    warnings.filterwarnings("ignore", "IProgress not found")  # tqdm warns of it in a notebook
    from mlflow import MlflowClient

    # It logs a traceback for each error that it raises, even for a store that is only busy.
    logging.getLogger("mlflow.store.db.utils").disabled = True
    return MlflowClient


def give_up_after(seconds: float) -> None:
    """Sets MLflow's timeout so that a request and its retries take about `seconds` in all."""
    os.environ.setdefault(_TIMEOUT, str(max(1, int(seconds / _ATTEMPTS))))


def patiently() -> AbstractContextManager[None]:
    """Gives each request in the block at least two minutes, however short `tracking.wait` is."""
    return environment({_TIMEOUT: str(max(_timeout(), _PATIENT_SECONDS))})


def time_to_pass_on(size: int) -> AbstractContextManager[None]:
    """Gives each request in the block the extra time that a server may need for so many bytes."""
    return environment({_TIMEOUT: str(_timeout() + size // _SLOWEST_BYTES_A_SECOND)})


def _timeout() -> int:
    return int(os.environ.get(_TIMEOUT, _PATIENT_SECONDS))


def check_store(uri: str) -> None:
    """Refuses a store that can never work. A server is not contacted, as an outage may pass."""
    if (file := sqlite_file(uri)) is None:
        return check_scheme(uri)
    nearest = next(path for path in (file, *file.parents) if path.exists())
    if not os.access(nearest, os.W_OK) or (nearest != file and not nearest.is_dir()):
        raise UserError(f"tracking.uri={uri} cannot be written. Choose another place.")
    if file.exists():
        with file.open("rb") as stored:
            if stored.read(15) not in (b"", b"SQLite format 3"):
                raise UserError(
                    f"tracking.uri={uri} is not a SQLite database. Choose another file."
                )
    return None


def check_scheme(uri: str) -> None:
    """Refuses a URI whose scheme neither MLflow nor one of its plugins knows."""
    if re.fullmatch(_BUILT_IN_SCHEMES, scheme := uri.partition(":")[0].partition("+")[0]):
        return
    if scheme not in importlib.metadata.entry_points(group="mlflow.tracking_store").names:
        raise UserError(
            f"tracking.uri={without_credentials(uri)}: neither MLflow nor an installed plugin "
            f"knows {scheme}://. Check the spelling, or install the plugin."
        )


def connect(uri: str) -> "MlflowClient":
    """Returns an MLflow client.

    A SQLite store is created first if it is missing, and its artifact paths are updated if it has
    moved.
    """
    with _CONNECTING:
        if file := sqlite_file(uri):
            if file.exists():
                follow_move(file)
            else:
                _create(file)
        return import_mlflow()(uri, registry_uri=os.environ.get("MLFLOW_REGISTRY_URI") or uri)


def _create(file: Path) -> None:
    """Creates a SQLite store under a temporary name, and renames it once it is complete.

    MLflow's migrations survive neither a concurrent process nor a kill.
    """
    file.parent.mkdir(parents=True, exist_ok=True)
    with shared_lock(file.with_name(f".{file.name}.lock")):
        if file.exists():
            return
        import_mlflow()
        from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

        draft = file.with_name(f".{file.name}.draft")
        for leftover in draft, draft.with_name(f"{draft.name}-journal"):
            leftover.unlink(missing_ok=True)
        make_shared_folder(root := artifact_root(file), root)
        SqlAlchemyStore(sqlite_uri(draft), location_of(root)).engine.dispose()
        inherit_write_permissions(draft)
        draft.replace(file)


def reason(error: BaseException) -> str:
    """Returns the message of an error's innermost cause, as one short line without secrets."""
    *_, cause = _causes(error)
    return redacted(str(cause) or type(cause).__name__).splitlines()[0][:300]


def is_forbidden(error: BaseException) -> bool:
    """Returns whether a store refused a request for want of a login or a permission."""
    return any(
        getattr(cause, "error_code", None) in ("PERMISSION_DENIED", "UNAUTHENTICATED")
        or getattr(getattr(cause, "response", None), "status_code", None) in (401, 403)
        or "readonly database" in str(cause)
        for cause in _causes(error)
    )


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__
        if not isinstance(error, Exception):  # an interruption that was being handled is no cause
            return
