"""The code that the Ray and Slurm launchers share."""

import os
import socket
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

from ropeway.conf.schema import TrackingConfig
from ropeway.conf.uris import sqlite_file
from ropeway.errors import UserError
from ropeway.pipelines.system.files import make_shared_folder

# The prefixes of the variables that workers get: for MLflow, Hugging Face and artifact stores.
_PASSED_ON = (
    *("MLFLOW_", "HF_", "HUGGING_FACE_", "HUGGINGFACE_", "ROPEWAY_CACHE"),
    *("AWS_", "AZURE_", "DATABRICKS_", "GOOGLE_APPLICATION_CREDENTIALS"),
)


@dataclass(frozen=True)
class Surroundings:
    """The leader's working folder, import path and variables, which a remote worker adopts."""

    marker: Path  # a file in tracking.dir, by which a worker checks that it sees that folder
    folder: Path = field(default_factory=Path.cwd)
    path: tuple[str, ...] = field(default_factory=lambda: tuple(sys.path))
    variables: dict[str, str] = field(default_factory=dict, repr=False)

    @classmethod
    def here(cls, tracking: TrackingConfig) -> "Surroundings":
        """Returns the leader's surroundings, without variables, and creates the marker file."""
        make_shared_folder(tracking.dir, tracking.dir)
        if not (marker := tracking.dir / ".shared").exists():
            marker.touch()
        return cls(marker)

    def for_call(self) -> "Surroundings":
        """Returns a copy with the environment variables for the store and for Hugging Face."""
        variables = {name: x for name, x in os.environ.items() if name.startswith(_PASSED_ON)}
        return replace(self, variables=variables)

    def enter(self) -> None:
        """Adopts the surroundings in this worker, or refuses if it cannot see the folders."""
        if not (self.marker.exists() and self.folder.is_dir()):
            raise UserError(
                f"The worker on {socket.gethostname()} cannot see {self.folder} and tracking.dir="
                f"{self.marker.parent}. Work in a folder that every node has at the same path."
            )
        os.environ.update(self.variables)
        os.chdir(self.folder)
        sys.path[:] = dict.fromkeys([*self.path, *sys.path])


def require_reachable_store(tracking: TrackingConfig, hosts: Collection[str]) -> None:
    """Refuses a SQLite or loopback store if any of these hosts is another machine."""
    others = sorted({x.partition(".")[0] for x in hosts} - {socket.gethostname().partition(".")[0]})
    is_file = sqlite_file(tracking.uri)
    if others and (is_file or urlsplit(tracking.uri).hostname in ("localhost", "127.0.0.1")):
        raise UserError(
            f"tracking.uri={tracking.uri} is {'a SQLite file' if is_file else 'on loopback'}, "
            f"which workers on other machines, such as {others[0]}, cannot share safely. "
            "Use tracking=server tracking.uri=http://HOST:PORT."
        )


@dataclass(frozen=True)
class Outcome:
    """A call's result or exception. As a value, either passes a cluster's library unchanged."""

    result: Any = None
    error: BaseException | None = None

    @classmethod
    def of(cls, call: Callable[[], object]) -> Self:
        try:
            return cls(call())
        except BaseException as error:
            return cls(error=error)

    def unwrapped(self) -> Any:
        """Returns the result, or raises the exception."""
        if self.error:
            raise self.error
        return self.result
