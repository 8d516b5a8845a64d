"""Watching what the user's code loads and reads in this process: modules, files and variables.

A worker keeps modules, data and traced models from job to job, so a later job may use what an
earlier one read without reading it again. A job therefore depends on all that its process has seen.
"""

import functools
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

from ropeway.conf import build
from ropeway.conf.job import Job
from ropeway.conf.nested import leaves
from ropeway.disk_cache import cache_folder
from ropeway.interpreter import environment
from ropeway.pipelines.tracking.imports import Imports, load_from_source
from ropeway.pipelines.tracking.reads import Kind, Reads, is_no_input, is_of_the_session
from ropeway.tracebacks import is_installed, is_ours, is_users_file

# Native libraries open such files unseen, so one counts if the code or a setting names it.
_READ_NATIVELY = (
    *(".safetensors", ".h5", ".hdf5", ".nc", ".parquet", ".arrow", ".feather"),
    *(".onnx", ".pt", ".pth", ".model", "tokenizer.json"),
)
_NOT_DATA = (
    "/proc/",
    "/sys/",
    "/dev/null",
    "/dev/tty",
    "/dev/urandom",
    "/dev/fd/",
    "/dev/shm/joblib",
)
_EVENTS = frozenset(("open", "os.listdir", "os.scandir", "sqlite3.connect", "tempfile.mkdtemp"))


class Watch:
    """All that the user's code has loaded and read since this object was made."""

    def __init__(self) -> None:
        self.on_change: Callable[[], object] = lambda: None
        self.imports = Imports(lambda: self.on_change())
        self.reads = Reads(lambda: self.on_change())
        self._packages: set[str] = set()  # a `_target_`'s package is the user's, even if installed
        self._made: set[str] = set()  # the files and folders that the current job has created
        self._thread = threading.get_ident()  # the one that runs the current job
        self._cache = f"{cache_folder('')}/"

    def outdated(self) -> list[str]:
        """Returns the modules and files that have changed since this process read them."""
        return self.imports.edited() + self.reads.changed_files()

    def begin(self, job: Job) -> None:
        """Takes note of the code and the files that a job's settings name."""
        self._made.clear()
        self._thread = threading.get_ident()
        if packages := {module.partition(".")[0] for module in job.users_modules}:
            self._packages |= packages
            _listen()
            config = job.config.model_dump(mode="json", exclude={"dataset", "input", "tracking"})
            given = (x for path, x in leaves(config) if path != ("model", "pretrained"))
            self._note_named((x for x in given if isinstance(x, str)), Path())

    def note_module(self, name: str, file: str, source: bytes) -> None:
        _listen()
        self.imports.add(name, file, source)
        if any(suffix.encode() in source for suffix in _READ_NATIVELY):
            texts = (x for each in self.imports.modules() if each.file == file for x in each.texts)
            self._note_named(texts, Path(), Path(file).parent)

    def note_event(self, event: str, arguments: tuple[Any, ...], frame: FrameType | None) -> None:
        given = "." if arguments[0] is None else arguments[0]
        if not isinstance(given, str | bytes | os.PathLike) or not self._is_for_the_user(frame):
            return
        path, flags = Path(os.fsdecode(given)).absolute(), arguments[2] if event == "open" else 0
        if event == "tempfile.mkdtemp" or (flags & (os.O_TRUNC | os.O_EXCL) and not path.is_dir()):
            self._made.add(str(path))
        elif flags & os.O_WRONLY or not self._is_data(path):
            return
        elif event in ("os.listdir", "os.scandir"):
            if not any(map(is_no_input, Path(os.path.relpath(path)).parts)):
                self.reads.add(Kind.LISTING, str(path))
        elif path.is_file() or not path.exists():
            self.reads.add(Kind.FILE, str(path))

    def note_variable(self, name: str, frame: FrameType | None) -> None:
        if not self._is_for_the_user(frame):
            return
        if not is_of_the_session(name) or any(name in x.texts for x in self.imports.modules()):
            self.reads.add(Kind.VARIABLE, name)

    def note_all_variables(self, frame: FrameType | None) -> None:
        while frame and frame.f_globals.get("__name__") in ("os", "collections.abc"):
            frame = frame.f_back
        if frame and self._is_users(frame):
            self.reads.add(Kind.ENVIRONMENT, "")

    def _note_named(self, texts: Iterable[str], *folders: Path) -> None:
        """Notes the files that these texts name, whole or as the end of a path that code builds."""
        ends = []
        for name in (text for text in texts if text.endswith(_READ_NATIVELY)):
            if not (files := [x / name for x in folders if os.path.isfile(x / name)]):  # noqa: PTH113
                ends.append(name)
            for path in files:
                self.reads.add(Kind.FILE, str(path.absolute()))
        for top in {folder.absolute() for folder in folders} if ends else ():
            for folder, inner, names in os.walk(top):
                inner[:] = [x for x in inner if not is_no_input(x) and x != "site-packages"]
                for file in (f"{folder}/{name}" for name in names):
                    if file.endswith(tuple(ends)) and self._is_data(Path(file)):
                        self.reads.add(Kind.FILE, file)

    def _is_data(self, path: Path) -> bool:
        file = str(path)
        is_made = not self._made.isdisjoint(map(str, (path, *path.parents)))
        is_code = is_installed(file) or is_ours(file) or self.imports.has(file)
        return not (is_made or is_code or file.startswith((*_NOT_DATA, self._cache)))

    def _is_for_the_user(self, frame: FrameType | None) -> bool:
        """Returns whether the user's code made a call, itself or through libraries.

        What Ropeway reads is in a job's identity already, and what an import reads is a library's.
        """
        may_ask = threading.get_ident() != self._thread
        while frame:
            module, file = frame.f_globals.get("__name__") or "", frame.f_code.co_filename
            if self._is_users(frame) or file == build.__file__:  # it calls a library's `_target_`
                return True
            is_import = file.startswith("<frozen importlib") or module.startswith(_IMPORTING)
            if is_import or module.partition(".")[0] == "ropeway":
                return False
            # As in `pool.map(np.load, files)`: a pool works for whoever is waiting for it.
            if module == "concurrent.futures.thread" and may_ask:
                frame, may_ask = sys._current_frames().get(self._thread), False
            else:
                frame = frame.f_back
        return False

    def _is_users(self, frame: FrameType) -> bool:
        package = (frame.f_globals.get("__name__") or "").partition(".")[0]
        return package in self._packages or _is_users_file(frame.f_code.co_filename)


_IMPORTING = ("importlib.metadata", "importlib_metadata", "zipimport", "linecache")
_is_users_file = functools.cache(is_users_file)
_watches: list[Watch] = []  # the current one, if there is any


def current() -> Watch | None:
    """Returns the watch of this process, or None if it runs no job."""
    return _watches[0] if _watches else None


def start() -> Watch:
    """Returns the watch of this process. Call it before any of the user's code is loaded."""
    _report_modules()
    if not _watches:
        _watches.append(Watch())
    return _watches[0]


@contextmanager
def watching() -> Iterator[Watch]:
    """Yields the watch of this process, which lasts for the block unless it began earlier."""
    earlier = list(_watches)
    try:
        yield start()
    finally:
        _watches[:] = earlier


@contextmanager
def working_on(job: Job) -> Iterator[None]:
    """Watches the block, in which the job's secrets are known and its variables are set."""
    job.hidden.remember()
    with watching() as watch, environment(job.hidden.variables):
        watch.begin(job)
        yield


@functools.cache
def _report_modules() -> None:
    def on_load(name: str, file: str, source: bytes) -> None:
        for watch in _watches:
            watch.note_module(name, file, source)

    load_from_source(on_load)


@functools.cache
def _listen() -> None:
    """Starts to report files and variables. That slows tracing a little, and cannot be undone."""

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _EVENTS:
            for watch in _watches:
                watch.note_event(event, arguments, sys._getframe().f_back)

    class Environment(type(os.environ)):  # type: ignore[misc]
        """The environment, for which Python has no audit event."""

        def __getitem__(self, name: str) -> str:
            for watch in _watches:
                watch.note_variable(name, sys._getframe().f_back)
            return super().__getitem__(name)

        def __iter__(self) -> Iterator[str]:
            for watch in _watches:
                watch.note_all_variables(sys._getframe().f_back)
            return super().__iter__()

    sys.addaudithook(on_event)
    os.environ.__class__ = Environment
