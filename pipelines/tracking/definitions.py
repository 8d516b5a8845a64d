"""Comparing two versions of the user's code by what they define, without running either.

Comments, docstrings and layout do not count. Names are matched without their modules and classes,
so a comparison may cover more code than a function really uses.
"""

import ast
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

Sources = Mapping[str, bytes]  # each module's text, by its file
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef)
_CONSTRUCTORS = ("__init__", "__post_init__")


class _Definition(NamedTuple):
    """Some statements of a file, and the names that lead to them."""

    names: set[str]
    file: str
    nodes: list[ast.AST]


def differing_files(old: Sources, new: Sources, roots: Collection[str] | None = None) -> list[str]:
    """Returns the files whose code differs. With `roots`, only code that those names use counts."""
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
