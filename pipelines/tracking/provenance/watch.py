"""Watching what the user's code loads and reads in this process: modules, files and variables.

A worker keeps modules, data and traced models from job to job, so a later job may use what an
earlier one read without reading it again. A job therefore depends on all that its process has seen.

Python has an audit event for files, and no hook for the other two. So this module, and no other,
changes two things in Python: its loader of source files, and the class of `os.environ`.
"""

import functools
import importlib.machinery
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from ropeway.conf import build
from ropeway.conf.job import Job
from ropeway.conf.nested import leaves
from ropeway.disk_cache import cache_folder
from ropeway.interpreter import environment
from ropeway.pipelines.tracking.provenance.imports import Imports, is_users
from ropeway.pipelines.tracking.provenance.reads import (
    Kind,
    Read,
    Reads,
    is_no_input,
    is_of_the_session,
)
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
_IMPORTING = ("importlib.metadata", "importlib_metadata", "zipimport", "linecache")
_is_users_file = functools.cache(is_users_file)


class Watch:
    """All that the user's code has loaded and read since this object was made."""

    def __init__(self) -> None:
        self.on_change: Callable[[], object] = lambda: None
        self.imports = Imports()
        self.reads = Reads()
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
            _report_files_and_variables()
            config = job.config.model_dump(mode="json", exclude={"dataset", "input", "tracking"})
            given = (x for path, x in leaves(config) if path != ("model", "pretrained"))
            self._note_named((x for x in given if isinstance(x, str)), Path())

    def note(self, kind: Kind, name: str, state: str | None = None) -> None:
        """Records that the user's code has read something."""
        if self.reads.add(Read(kind, name), state):
            self.on_change()

    def note_module(self, name: str, file: str, source: bytes) -> None:
        """Records a module that is being loaded, and the files that it names."""
        _report_files_and_variables()
        module = self.imports.add(name, file, source)
        self.on_change()
        if any(suffix.encode() in source for suffix in _READ_NATIVELY):
            self._note_named(module.texts, Path(), Path(file).parent)

    def note_event(self, event: str, arguments: tuple[Any, ...], frame: FrameType | None) -> None:
        """Records the file or folder of an audit event, if it is an input of the user's code."""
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
                self.note(Kind.LISTING, str(path))
        elif path.is_file() or not path.exists():
            self.note(Kind.FILE, str(path))

    def note_variable(self, name: str, frame: FrameType | None) -> None:
        """Records a variable that is read for the user's code."""
        if not self._is_for_the_user(frame):
            return
        if not is_of_the_session(name) or any(name in x.texts for x in self.imports.modules()):
            self.note(Kind.VARIABLE, name)

    def note_all_variables(self, frame: FrameType | None) -> None:
        """Records that the user's code itself goes through the whole environment."""
        while frame and frame.f_globals.get("__name__") in ("os", "collections.abc"):
            frame = frame.f_back
        if frame and self._is_users(frame):
            self.note(Kind.ENVIRONMENT, "")

    def _note_named(self, texts: Iterable[str], *folders: Path) -> None:
        """Notes the files that these texts name, whole or as the end of a path that code builds."""
        ends = []
        for name in (text for text in texts if text.endswith(_READ_NATIVELY)):
            if not (files := [x / name for x in folders if os.path.isfile(x / name)]):  # noqa: PTH113
                ends.append(name)
            for path in files:
                self.note(Kind.FILE, str(path.absolute()))
        for top in {folder.absolute() for folder in folders} if ends else ():
            for folder, inner, names in os.walk(top):
                inner[:] = [x for x in inner if not is_no_input(x) and x != "site-packages"]
                for file in (f"{folder}/{name}" for name in names):
                    if file.endswith(tuple(ends)) and self._is_data(Path(file)):
                        self.note(Kind.FILE, file)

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


_current: Watch | None = None


def current() -> Watch | None:
    """Returns the watch of this process, or None if it runs no job."""
    return _current


def start() -> Watch:
    """Returns the watch of this process. Call it before any of the user's code is loaded."""
    global _current
    _report_modules()
    _current = _current or Watch()
    return _current


@contextmanager
def watching() -> Iterator[Watch]:
    """Yields the watch of this process, which lasts for the block unless it began earlier."""
    global _current
    earlier = _current
    try:
        yield start()
    finally:
        _current = earlier


@contextmanager
def working_on(job: Job) -> Iterator[None]:
    """Watches the block, in which the job's secrets are known and its variables are set."""
    job.hidden.remember()
    with watching() as watch, environment(job.hidden.variables):
        watch.begin(job)
        yield


@functools.cache
def _report_modules() -> None:
    """Makes Python compile the user's modules afresh, and report the text of each.

    Cached bytecode can miss an edit within a second, and old code would then run under a new hash.
    A finder in `sys.meta_path` would not see a module that is loaded by its file's path.
    """
    loader = importlib.machinery.SourceFileLoader
    cached = loader.get_code

    def get_code(self: importlib.machinery.SourceFileLoader, name: str) -> CodeType | None:
        if not is_users(name, self.path):
            return cached(self, name)
        source = self.get_data(self.path)
        if watch := _current:
            watch.note_module(name, self.path, source)
        return self.source_to_code(source, self.path)

    loader.get_code = get_code  # type: ignore[method-assign, assignment]


@functools.cache
def _report_files_and_variables() -> None:
    """Starts to report files and variables. That slows tracing a little, and cannot be undone."""

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _EVENTS and (watch := _current):
            watch.note_event(event, arguments, sys._getframe().f_back)

    class Environment(type(os.environ)):  # type: ignore[misc]
        """The environment, for which Python has no audit event."""

        def __getitem__(self, name: str) -> str:
            if watch := _current:
                watch.note_variable(name, sys._getframe().f_back)
            return super().__getitem__(name)

        def __iter__(self) -> Iterator[str]:
            if watch := _current:
                watch.note_all_variables(sys._getframe().f_back)
            return super().__iter__()

    sys.addaudithook(on_event)
    os.environ.__class__ = Environment
