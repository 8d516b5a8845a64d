"""Parsing and checking tracking URIs and network addresses."""

import re
from pathlib import Path
from urllib.parse import unquote

SQLITE = "sqlite:///"
_SQLITE_URI = re.compile(
    r"sqlite(?:\+pysqlite)?:///(?P<prefix>file:(?=.*uri=true))?(?P<path>.*?)(?P<query>\?\w+=[^/]*)?",
    re.DOTALL,
)
_IN_MEMORY = re.compile(r"sqlite(\+\w+)?:///?(\?.*)?|sqlite.*(:memory:|mode=memory).*")
_ANY_STORE = re.compile(r"(?!file:)[a-z][\w+.-]*://.+|databricks.*")


def sqlite_file(uri: str) -> Path | None:
    """Returns the file that a SQLite URI names, or None for any other URI."""
    if not (match := _SQLITE_URI.fullmatch(uri)):
        return None
    typed, decoded = Path(match["path"]), Path(unquote(match["path"]))
    # A pasted path may have a % that is not an escape.
    return typed if typed.parent.is_dir() and not decoded.parent.is_dir() else decoded


def sqlite_uri(file: Path, like: str = SQLITE) -> str:
    """Returns the URI of a SQLite file, with the options of the URI `like`."""
    match = _SQLITE_URI.fullmatch(like)
    assert match
    path = str(file).replace("%", "%25").replace("?", "%3F")
    return f"{SQLITE}{match['prefix'] or ''}{path}{match['query'] or ''}"


def is_server(uri: str) -> bool:
    """Returns whether the store is an MLflow server, which has a UI of its own."""
    return uri.startswith(("http://", "https://"))


def checked_store_uri(uri: str) -> str:
    """Returns a tracking URI in its normal form, or raises `ValueError` if it is not one.

    A SQLite path is made absolute, so that every process means the same file.
    """
    if _IN_MEMORY.fullmatch(uri):
        raise ValueError(f"is in memory, where no other process finds it. Use {SQLITE}PATH.db")
    if file := sqlite_file(uri):
        file = file.expanduser().resolve()
        if file.is_dir():
            raise ValueError(f"is a folder. Name a file, such as {sqlite_uri(file / 'mlflow.db')}")
        return sqlite_uri(file, like=uri)
    if not _ANY_STORE.fullmatch(uri):
        raise ValueError(f"is not a tracking store. Use {SQLITE}PATH.db, or a server's http:// URL")
    return uri.rstrip("/")


def checked_address(address: str) -> str:
    """Returns the address if it is HOST or HOST:PORT, and raises `ValueError` otherwise."""
    match = re.fullmatch(r"[\w.-]+(?::(\d+))?", address)
    if not match or not 0 < int(match[1] or 1) < 65535:
        raise ValueError("is not HOST:PORT, such as node1:21000")
    return address
