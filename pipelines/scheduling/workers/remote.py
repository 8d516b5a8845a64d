"""What the launchers for clusters share."""

import os
import socket
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ropeway.conf.schema import TrackingConfig
from ropeway.conf.uris import sqlite_file
from ropeway.errors import UserError


@dataclass(frozen=True)
class Surroundings:
    """The leader's folders and import path, by which a worker finds modules, data and journals."""

    marker: Path  # a file in tracking.dir
    folder: Path = field(default_factory=Path.cwd)
    path: tuple[str, ...] = field(default_factory=lambda: tuple(sys.path))

    @classmethod
    def here(cls, tracking: TrackingConfig) -> "Surroundings":
        tracking.dir.mkdir(parents=True, exist_ok=True)
        (marker := tracking.dir / ".shared").touch()
        return cls(marker)

    def enter(self) -> None:
        if not (self.marker.exists() and self.folder.is_dir()):
            raise UserError(
                f"The worker on {socket.gethostname()} cannot see {self.folder} and tracking.dir="
                f"{self.marker.parent}. Work in a folder that every node has at the same path."
            )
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


def outcome(call: Callable[[], Any]) -> tuple[Any, BaseException | None]:
    """Calls a function, and returns `(result, None)` or `(None, exception)`.

    As a value, the exception passes through the cluster's own library unchanged.
    """
    try:
        return call(), None
    except BaseException as error:
        return None, error


def unwrapped(pair: tuple[Any, BaseException | None]) -> Any:
    """Returns the result in a pair from `outcome`, or raises its exception."""
    if pair[1]:
        raise pair[1]
    return pair[0]
