"""The files, variables and runs that the user's code has read, each with its state at the time."""

import enum
import functools
import hashlib
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ropeway.pipelines.system.hashes import digest

ABSENT = "absent"
PRIVATE = "private:"  # marks the hash of so little text that it could be guessed from the hash
_PRIVATE_BYTES = 4096
_LARGEST_HASHED = 2**26  # bytes; a larger file is known by its size and time
_SMALLEST_CACHED = 2**20  # bytes; a smaller file can change twice within one tick of the clock
_MOST_IN_A_FOLDER = 50  # beyond so many of its entries, a folder counts as a whole
# Variables that differ between two shells, nodes or starts of a job, or that a process is given by
# Ropeway or its libraries. They count only if the user's code names them.
_OF_THE_SESSION = re.compile(
    r"_|SHLVL|(OLD)?PWD|COLUMNS|LINES|HOST(NAME)?|DISPLAY|TE?MP(DIR)?|ENVIRONMENT|STY|WINDOW(ID)?"
    r"|PATH|PS\d|LS_COLORS|(COLOR)?TERM.*|.*_(PID|SOCK|TTY|SESSION|SESSION_ID|VISIBLE_DEVICES)"
    r"|(SLURMD?|SRUN|SBATCH|SUBMITIT|PBS|LSB|PMIX?|OMPI|RAY|SSH|XDG|DBUS|TMUX|WAYLAND|VSCODE|ITERM"
    r"|KITTY|GNOME|KRB5|JPY|PYTEST|ROPEWAY|_?MLFLOW|JAX|XLA|TF|TPU|KMP|PJRT)(_.*|CCNAME)?"
)


class Kind(enum.StrEnum):
    """The kinds of thing that code reads."""

    FILE = "file"
    LISTING = "listing"  # the names in a folder
    FOLDER = "folder"  # all the files below a folder
    VARIABLE = "variable"
    ENVIRONMENT = "environment"  # all the variables at once
    RUN = "run"  # a call of `ropeway.load`
    STORE = "store"  # any other use of the store, which is never the same twice


ON_DISK = Kind.FILE, Kind.LISTING, Kind.FOLDER


class Read(NamedTuple):
    """One thing that was read: its kind, and its path or name."""

    kind: Kind
    name: str


class Reads:
    """What has been read since this object was made, with the state in which it was first found."""

    def __init__(self) -> None:
        self.states: dict[Read, str] = {}
        self._variables = dict(os.environ)  # before the user's code sets any
        self._entries: dict[Path, set[str]] = defaultdict(set)  # those that were read, by folder

    def add(self, read: Read, state: str | None = None) -> bool:
        """Records a read, and returns whether it is new. A use of the store must give its state."""
        if self._is_covered(read):
            return False
        if read.kind in ON_DISK and (folder := self._busy_folder(Path(read.name))):
            for inner in (x for x in list(self.states) if Path(x.name).is_relative_to(folder)):
                self.states.pop(inner, None)
            read = Read(Kind.FOLDER, str(folder))
        self.states[read] = state or state_of(read, self._variables)
        return True

    def changed_files(self) -> list[str]:
        """Returns the files and folders that have changed since they were read."""
        on_disk = ((read, x) for read, x in list(self.states.items()) if read.kind in ON_DISK)
        return [read.name for read, state in on_disk if state_of(read, {}) != state]

    def _is_covered(self, read: Read) -> bool:
        """Returns whether a read is recorded, alone or with its folder or the environment."""
        wholes = [read]
        if read.kind in ON_DISK:
            path = Path(read.name)
            wholes += [Read(Kind.FOLDER, str(folder)) for folder in (path, *path.parents)]
        elif read.kind is Kind.VARIABLE and not is_of_the_session(read.name):
            wholes.append(Read(Kind.ENVIRONMENT, ""))
        return any(whole in self.states for whole in wholes)

    def _busy_folder(self, path: Path) -> Path | None:
        """Counts a path as read, and returns a folder above it of which much is read, if any."""
        for entry, folder in itertools.pairwise((path, *path.parents)):
            self._entries[folder].add(entry.name)
            is_busy = len(self._entries[folder]) > _MOST_IN_A_FOLDER
            if is_busy and not Path.cwd().is_relative_to(folder):  # which every run changes
                return folder
        return None


def is_of_the_session(variable: str) -> bool:
    """Returns whether a variable describes the shell or the job that a command runs in."""
    return bool(_OF_THE_SESSION.fullmatch(variable))


def is_no_input(name: str) -> bool:
    """Returns whether an entry of a folder is hidden, or is one that every run changes."""
    return bool(re.fullmatch(r"\.[^.].*|outputs|mlruns|mlflow\.db.*|__pycache__", name))


def state_of(read: Read, variables: Mapping[str, str]) -> str:
    """Returns a hash of a file or folder as it is now, or of one or all of these variables."""
    if read.kind is Kind.VARIABLE:
        return PRIVATE + digest(variables[read.name]) if read.name in variables else ABSENT
    if read.kind is Kind.ENVIRONMENT:
        return PRIVATE + digest({k: x for k, x in variables.items() if not is_of_the_session(k)})
    path = Path(read.name)
    try:
        if read.kind is Kind.LISTING:
            return digest(sorted(x.name for x in path.iterdir() if not is_no_input(x.name)))
        if read.kind is Kind.FOLDER:
            return digest(sorted(_stamps_below(path)))
        found = path.stat()
        if found.st_size > _LARGEST_HASHED:
            return digest([found.st_size, found.st_mtime_ns])
        if found.st_size > _SMALLEST_CACHED:
            return _cached_sha256(path, found.st_ctime_ns)
        sha256 = hashlib.sha256(path.read_bytes()).hexdigest()
        return PRIVATE + sha256 if found.st_size <= _PRIVATE_BYTES else sha256
    except (OSError, ValueError):
        return ABSENT


def _stamps_below(root: Path) -> list[tuple[str, int, int]]:
    stamps, visited = [], set()
    for folder, folders, names in os.walk(root, followlinks=True):
        if (real := Path(folder).resolve()) in visited:  # a link may lead back up
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted({*folders} - {"__pycache__"})
        for file in filter(Path.exists, (Path(folder, name) for name in names)):
            found = file.stat()
            stamps.append((str(file.relative_to(root)), found.st_size, found.st_mtime_ns))
    return stamps


@functools.lru_cache(maxsize=4096)
def _cached_sha256(file: Path, changed_at: int) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()
