"""The user's modules that this process has loaded, each with the text that it ran."""

import ast
import functools
import hashlib
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ropeway.tracebacks import is_installed, is_users_file

_IMPORTING_CALLS = ("import_module", "__import__")


@dataclass(frozen=True)
class Module:
    """One of the user's modules, with the hash of what this process loaded."""

    name: str
    file: str
    sha256: str
    source: bytes | None = field(repr=False)  # None for a compiled module, or one in an archive

    @functools.cached_property
    def texts(self) -> set[str]:
        """The strings that stand in its source."""
        constants = (node.value for node in self._nodes() if isinstance(node, ast.Constant))
        return {value for value in constants if isinstance(value, str)}

    @functools.cached_property
    def imported(self) -> set[str]:
        """The top-level names that its source imports, whether or not those lines have run."""
        names = []
        for node in self._nodes():
            match node:
                case ast.Import(names=aliases):
                    names += [alias.name for alias in aliases]
                case ast.ImportFrom(module=str(name), level=0):
                    names.append(name)
                case ast.Call(func=function, args=[ast.Constant(value=str(name)), *_]):
                    if ast.unparse(function).endswith(_IMPORTING_CALLS):
                        names.append(name)
        return {name.partition(".")[0] for name in names} - {""}

    def _nodes(self) -> Iterator[ast.AST]:
        with suppress(SyntaxError, ValueError):  # its import has reported that
            yield from ast.walk(ast.parse(self.source or b""))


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
    """The user's modules that have been loaded since this object was made."""

    def __init__(self) -> None:
        self.search_path = tuple(sys.path)  # before the user's code adds to it
        self._modules: dict[str, Module] = {}  # by file
        self._seen = {*sys.modules}

    def modules(self, targets: Iterable[str] = ()) -> list[Module]:
        """Returns the modules, and those of these `_target_`s even if they were loaded earlier."""
        dotted = [target.split(".") for target in targets]
        names = {".".join(parts[: n + 1]) for parts in dotted for n in range(len(parts))}
        new = {*sys.modules} - self._seen  # `add` is told only of those that have a source file
        self._seen |= new
        for name in sorted(names | new):
            file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
            if isinstance(file, str) and file not in self._modules and _is_loadable(name, file):
                has_source = file.endswith(".py") and Path(file).is_file()
                source = Path(file).read_bytes() if has_source else None
                self._modules[file] = Module(name, file, sha256_of(file), source)
        return sorted(self._modules.values(), key=lambda module: (module.name, module.file))

    def has(self, file: str) -> bool:
        """Returns whether a file is that of one of the modules."""
        return file in self._modules

    def edited(self) -> list[str]:
        """Returns the names of the modules whose files have changed since they were loaded."""
        return [x.name for x in self.modules() if sha256_of(x.file) != x.sha256]

    def add(self, name: str, file: str, source: bytes) -> Module:
        """Records a module that is being loaded. A file counts as it was first loaded."""
        module = Module(name, file, hashlib.sha256(source).hexdigest(), source)
        return self._modules.setdefault(file, module)


def _is_loadable(name: str, file: str) -> bool:
    """Returns whether a module is the user's, and has a file or an archive. Some make a name up."""
    if not is_users(name, file):
        return False
    return is_users_file(file) or any(map(Path.is_file, Path(file).parents))
