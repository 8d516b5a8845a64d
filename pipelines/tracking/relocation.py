"""Updating a SQLite store's artifact paths after its folder was moved, renamed or copied.

MLflow stores absolute paths, and has no public way to change them.
"""

import re
import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import unquote

_PATH_COLUMNS = {
    "experiments": "artifact_location",
    "runs": "artifact_uri",
    "logged_models": "artifact_location",
    "model_versions": "storage_location",
}
_OWN_RUNS = "SELECT run_uuid FROM runs JOIN tags USING (run_uuid) "
_OWN_RUNS += "WHERE experiment_id = ? AND key = 'ropeway.id'"
_OWN_FOLDER = re.compile(r"[0-9a-f]{8}")  # how Ropeway names an experiment's artifact folder


def location_of(folder: Path) -> str:
    """Returns a folder as an artifact location. MLflow reads even a plain path as a URL."""
    return folder.as_uri() if re.search(r"[%?#;]", str(folder)) else str(folder)


def follow_move(file: Path, root: Path) -> None:
    """Rewrites the artifact paths of Ropeway's own experiments that have moved under `root`."""
    # A store that cannot be written is still worth reading.
    with suppress(sqlite3.Error), closing(sqlite3.connect(file, timeout=30)) as database:
        experiments = database.execute("SELECT experiment_id, artifact_location FROM experiments")
        for experiment, location in experiments.fetchall():
            old = Path(unquote((location or "").removeprefix("file://")))
            new = root / old.name
            if not old.is_absolute() or old.parent.name != root.name or old == new:
                continue
            runs = [run for (run,) in database.execute(_OWN_RUNS, [experiment])]
            files_have_moved = any((new / run).is_dir() for run in runs)
            has_no_files_yet = _OWN_FOLDER.fullmatch(old.name) and not old.parent.exists()
            if files_have_moved or (runs and has_no_files_yet):
                _replace_prefix(database, location, location_of(new))


def _replace_prefix(database: sqlite3.Connection, old: str, new: str) -> None:
    with database:
        for table, column in _PATH_COLUMNS.items():
            database.execute(
                f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                f"WHERE substr({column} || '/', 1, length(:old) + 1) = :old || '/'",
                {"old": old, "new": new},
            )
