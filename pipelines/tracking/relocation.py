"""Keeping a SQLite store's artifacts in reach after its folder was moved, renamed or copied.

MLflow stores their paths as absolute ones, and has no public way to change them.
"""

import sqlite3
from contextlib import closing, suppress
from pathlib import Path

_PATH_COLUMNS = {
    "experiments": "artifact_location",
    "runs": "artifact_uri",
    "logged_models": "artifact_location",
    "model_versions": "storage_location",
}


def follow_move(file: Path, root: Path) -> None:
    """Rewrites a SQLite store's artifact paths for experiments that now lie under `root`."""
    # A store that cannot be written is still worth reading.
    with suppress(sqlite3.Error), closing(sqlite3.connect(file, timeout=30)) as database:
        for (location,) in database.execute("SELECT artifact_location FROM experiments").fetchall():
            old = Path(location or "")
            new = root / old.name
            is_ours = old.is_absolute() and old.parent.name == root.name
            if is_ours and old != new and (new.is_dir() or not old.parent.exists()):
                _replace_prefix(database, str(old), str(new))


def _replace_prefix(database: sqlite3.Connection, old: str, new: str) -> None:
    with database:
        for table, column in _PATH_COLUMNS.items():
            database.execute(
                f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                f"WHERE substr({column} || '/', 1, length(:old) + 1) = :old || '/'",
                {"old": old, "new": new},
            )
