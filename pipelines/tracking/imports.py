"""Watching which of the user's modules this process loads, and what each of them imports.

A worker keeps the modules of earlier jobs, so `sys.modules` cannot say which ones a job used.
Python offers no event for the import of a loaded module, so this wraps the import functions.
"""

import builtins
import functools
import hashlib
import importlib
import importlib.machinery
import importlib.util
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from ropeway.tracebacks import is_installed


@dataclass(frozen=True)
class Module:
    """One of the user's modules, with the hash of the text that this process loaded."""

    name: str
    file: str
    sha256: str


def sha256_of(file: str | Path) -> str:
    """Returns the SHA-256 of a file as it is now, or of the archive that holds it."""
    for path in Path(file), *Path(file).parents:
        with suppress(OSError):
            return hashlib.sha256(path.read_bytes()).hexdigest()
    return "unreadable"


def is_users(name: str, file: str) -> bool:
    """Returns whether a module is neither Ropeway's, nor Python's, nor an installed package's."""
    return not (is_installed(file) or name.partition(".")[0] == "ropeway")


class Imports:
    """The graph of imports among the user's modules, and from them to installed packages."""

    def __init__(self) -> None:
        self.search_path = tuple(sys.path)  # before the user's code adds to it
        self.on_change: Callable[[], object] = lambda: None
        self._modules: dict[str, Module] = {}  # by file
        self._top_names: set[str] = set()
        self._imported: dict[str, set[Module | str]] = defaultdict(set)  # by the importer's file

    def reached_from(self, targets: Iterable[str]) -> set[Module | str]:
        """Returns the user's modules, and the names of the packages, that `targets` have used."""
        found: set[Module | str] = set()
        loaded = [target for target in targets if target.partition(".")[0] in sys.modules]
        waiting = [x for target in loaded for x in self._modules_along(target)]
        while waiting:
            if (entry := waiting.pop()) not in found:
                found.add(entry)
                waiting += self._imported[entry.file] if isinstance(entry, Module) else []
        return found

    def edited(self) -> list[str]:
        """Returns the names of the modules whose files have changed since they were loaded."""
        return [x.name for x in list(self._modules.values()) if sha256_of(x.file) != x.sha256]

    def install(self) -> None:
        """Wraps Python's import functions, so that they record each import in this graph."""
        loader = importlib.machinery.SourceFileLoader
        get_code, statement, by_name = loader.get_code, builtins.__import__, importlib.import_module

        def load(source: Any, name: str) -> CodeType | None:
            if not is_users(name, source.path):
                return get_code(source, name)
            # Compile the bytes that are hashed: cached bytecode can miss an edit within a second.
            text = source.get_data(source.path)
            module = self._add(name, source.path, hashlib.sha256(text).hexdigest())
            self._link(sys._getframe(1), [module])
            self.on_change()  # `_link` skips a `_target_`'s own module, which has no importer
            return source.source_to_code(text, source.path)

        def import_statement(
            name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
        ) -> Any:
            try:
                return statement(name, globals, locals, fromlist, level)
            finally:  # also after a failure, as the module may be there next time
                if self._modules:
                    package = globals.get("__package__") if level and globals else None
                    self._record(sys._getframe(1), "." * level + name, package, fromlist or ())

        def import_module(name: str, package: str | None = None) -> Any:
            try:
                return by_name(name, package)
            finally:
                self._record(sys._getframe(1), name, package, ())

        # `warnings` skips frames of such a name, and so still points at the line that imports.
        code = import_statement.__code__
        import_statement.__code__ = code.replace(co_filename="<importlib._bootstrap, watched>")
        loader.get_code = load  # type: ignore[method-assign, assignment]
        builtins.__import__, importlib.import_module = import_statement, import_module

    def _record(
        self, frame: FrameType, name: str, package: str | None, fromlist: Iterable[str]
    ) -> None:
        is_users_import = frame.f_code.co_filename in self._modules
        if is_users_import or name.partition(".")[0] in self._top_names:
            with suppress(ImportError):
                name = importlib.util.resolve_name(name, package)
                names = [name, *(f"{name}.{member}" for member in fromlist)]
                self._link(frame, [x for each in names for x in self._modules_along(each)])

    def _link(self, frame: FrameType | None, imported: Iterable[Module | str]) -> None:
        """Records imports under the nearest frame in the user's code.

        That frame need not be the innermost, as a library may import on the user's behalf.
        """
        while frame and frame.f_code.co_filename not in self._modules:
            frame = frame.f_back
        if frame and (new := {*imported} - self._imported[frame.f_code.co_filename]):
            self._imported[frame.f_code.co_filename] |= new
            self.on_change()

    def _modules_along(self, dotted: str) -> Iterator[Module | str]:
        """Yields the user's loaded modules among a, a.b and a.b.c, or else the package name a."""
        pieces, has_users_module = dotted.split("."), False
        for name in (".".join(pieces[: count + 1]) for count in range(len(pieces))):
            file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
            if isinstance(file, str) and (file in self._modules or is_users(name, file)):
                has_users_module = True
                yield self._modules.get(file) or self._add(name, file, sha256_of(file))
        package = pieces[0]
        is_known = package in ("", "ropeway", *self._top_names) or has_users_module
        if not is_known and package not in sys.stdlib_module_names:
            yield package

    def _add(self, name: str, file: str, sha256: str) -> Module:
        self._top_names.add(name.partition(".")[0])
        return self._modules.setdefault(file, Module(name, file, sha256))


@functools.cache
def watched_imports() -> Imports:
    """Returns this process's graph of imports. Call it before any of the user's code is loaded."""
    imports = Imports()
    imports.install()
    return imports
