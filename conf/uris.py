"""Tracking URIs, and network addresses."""

import re
from pathlib import Path

SQLITE = "sqlite:///"
_SERVED = re.compile(r"(https?|(postgresql|mysql|mssql)(\+\w+)?)://.+|databricks.*")


def sqlite_file(uri: str) -> Path | None:
    """Returns the file that a SQLite URI names, or None for any other URI."""
    return Path(uri.removeprefix(SQLITE)) if uri.startswith(SQLITE) else None


def is_server(uri: str) -> bool:
    """Returns whether the store is an MLflow server, which has a UI of its own."""
    return uri.startswith(("http://", "https://"))


def checked_store_uri(uri: str) -> str:
    """Returns a tracking URI in its normal form, or raises `ValueError` if it is not one.

    A SQLite path is made absolute, so that every process means the same file.
    """
    if file := sqlite_file(uri):
        file = file.expanduser().resolve()
        if file.is_dir():
            raise ValueError(f"is a folder. Name a file, such as {SQLITE}{file / 'mlflow.db'}")
        return f"{SQLITE}{file}"
    if not _SERVED.fullmatch(uri):
        raise ValueError(f"is not a tracking store. Use {SQLITE}PATH.db, or a server's http:// URL")
    return uri.rstrip("/")


def checked_address(address: str) -> str:
    """Returns the address if it is HOST or HOST:PORT, and raises `ValueError` otherwise."""
    match = re.fullmatch(r"[\w.-]+(?::(\d+))?", address)
    if not match or not 0 < int(match[1] or 1) < 65535:
        raise ValueError("is not HOST:PORT, such as node1:21000")
    return address
