"""The source that a run keeps, and comparing the user's code with it without running either.

A run keeps a copy of the user's modules, and their uncommitted changes.
"""

import ast
import os
import re
import subprocess
import zipfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from ropeway.conf.credentials import redacted_source
from ropeway.pipelines.tracking.provenance.imports import Module

MAX_DIFF_CHARACTERS = 500_000
_OUTSIDE = "outside"  # the folder in the copy for modules that are not in the project's folder
_SOURCE_FILES = ("*.py", "*.pyi", "*.yaml", "*.yml", "*.toml", "*.sh", "*Makefile")
Sources = Mapping[str, bytes]  # each module's text, by its file
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef)
_CONSTRUCTORS = ("__init__", "__post_init__")


def write_copy(file: Path, modules: Iterable[Module]) -> None:
    """Writes a zip of the modules as they were loaded, by their paths in the working folder."""
    sources = {_path_in_copy(x.file): x.source for x in modules if x.source is not None}
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, source in sources.items():
            archive.writestr(name, _as_copied(source))


def changed_since_copy(
    file: Path, edited: Iterable[str], roots: Collection[str] | None
) -> list[str]:
    """Returns those edited files whose code differs from a copy's. See `differing_files`."""
    paths = {_path_in_copy(path): Path(path) for path in edited}
    with zipfile.ZipFile(file) as archive:
        old = dict.fromkeys(paths, b"") | {name: archive.read(name) for name in archive.namelist()}
    now = {name: _as_copied(x.read_bytes()) if x.is_file() else b"" for name, x in paths.items()}
    return [str(paths.get(name, name)) for name in differing_files(old, old | now, roots)]


def _as_copied(source: bytes) -> bytes:
    text = redacted_source(source.decode(errors="surrogateescape"))
    return text.encode(errors="surrogateescape")


def _path_in_copy(file: str) -> str:
    path = os.path.relpath(file)
    return re.sub(r"^(\.\./)+", f"{_OUTSIDE}/", path)  # or unpacking could write anywhere


def git_tags() -> dict[str, str]:
    """Returns the tags for the working folder's commit, or none outside a repository."""
    if not (commit := _git("rev-parse", "HEAD").strip()):
        return {}
    changed = _git("diff", "--name-only", "HEAD", "--", *(f":/{x}" for x in _SOURCE_FILES))
    return {
        "mlflow.source.name": Path.cwd().name,  # the UI shows no commit without it
        "mlflow.source.git.commit": commit,
        "git.dirty": str(bool(changed)).lower(),
    }


def git_diff(files: Iterable[str | Path]) -> str:
    """Returns the uncommitted changes to those of these files that git tracks, without secrets."""
    if not (root := _git("rev-parse", "--show-toplevel").removesuffix("\n")):
        return ""
    used = {Path(file).resolve() for file in files}
    changed = _git("-C", root, "diff", "--name-only", "--no-renames", "-z", "HEAD").split("\0")
    command = "-C", root, "--literal-pathspecs", "diff", "--no-color", "--no-ext-diff", "HEAD", "--"
    diff = "".join(
        redacted_source(_git(*command, name), is_yaml=name.endswith(".yaml"))
        for name in changed
        if Path(root, name).resolve() in used
    )
    return diff[:MAX_DIFF_CHARACTERS] + "\n[cut off here]\n" * (len(diff) > MAX_DIFF_CHARACTERS)


def _git(*arguments: str) -> str:
    """Returns git's output in the working folder, or "" without git or outside a repository."""
    try:
        done = subprocess.run(["git", *arguments], capture_output=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.decode(errors="replace")


class _Definition(NamedTuple):
    """Some statements of a file, and the names that lead to them."""

    names: set[str]
    file: str
    nodes: list[ast.AST]


def differing_files(old: Sources, new: Sources, roots: Collection[str] | None = None) -> list[str]:
    """Returns the files whose code differs. With `roots`, only code that those names use counts.

    Comments, docstrings and layout do not count. Names are matched without their modules and
    classes, so a comparison may cover more code than a function really uses.
    """
    if roots is None:
        return [x for x in old if ast.dump(_parsed(old[x])) != ast.dump(_parsed(new[x]))]
    before, after = (list(_definitions(sources)) for sources in (old, new))
    known = {name for name in roots if any(name in each.names for each in before)}
    return sorted({file for file, _ in _reached(before, known) ^ _reached(after, known)})


def _parsed(source: bytes) -> ast.Module:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # its import will report that
        return ast.parse("")
    for node in ast.walk(tree):
        if isinstance(node, _DOCUMENTED) and ast.get_docstring(node) is not None:
            del node.body[0]
    return tree


def _definitions(sources: Sources) -> Iterator[_Definition]:
    for file, source in sources.items():
        for statement in _parsed(source).body:
            if isinstance(statement, ast.Import | ast.ImportFrom):  # one line may serve many
                origin = ast.Constant(getattr(statement, "module", None))
                for alias in statement.names:
                    yield _Definition({*_bound(alias)}, file, [alias, origin])
                continue
            yield _Definition({*_bound(statement)}, file, [statement])
            if isinstance(statement, ast.ClassDef):
                yield from _methods(statement, file)


def _methods(owner: ast.ClassDef, file: str) -> Iterator[_Definition]:
    """Yields each method, with the code that gives its object's attributes their values."""
    methods = [x for x in owner.body if isinstance(x, ast.FunctionDef)]
    methods = [x for x in methods if x.name not in _CONSTRUCTORS]
    shared = [x for x in owner.body if x not in methods]
    for method in methods:
        yield _Definition({method.name}, file, [method, *shared])


def _bound(node: ast.AST) -> Iterator[str]:
    """Yields the module's names that a statement gives a value, or changes."""
    match node:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            yield name
        case ast.alias(name=name, asname=asname):
            yield asname or name.partition(".")[0]
        case ast.Name(id=name, ctx=ast.Store()):
            yield name
        case ast.Subscript(value=ast.Name(id=name), ctx=ast.Store()):
            yield name
        case _:
            for child in ast.iter_child_nodes(node):
                yield from _bound(child)


def _reached(definitions: list[_Definition], roots: set[str]) -> set[tuple[str, str]]:
    """Returns the file and the text of each statement that the names lead to."""
    names, found = set(roots), set[tuple[str, str]]()
    while reached := [each for each in definitions if each.names & names]:
        definitions = [each for each in definitions if not each.names & names]
        for each in reached:
            found.update((each.file, ast.dump(node)) for node in each.nodes)
            names.update(name for node in each.nodes for name in _used(node))
    return found


def _used(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        match node:
            case ast.Name(id=name) | ast.Attribute(attr=name) | ast.alias(name=name):
                yield name
