"""Finding a project's files and its SQLite store's artifacts after a move, renaming or copy."""

import os
import re
import sqlite3
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from ropeway.conf.schema import TrackingConfig
from ropeway.conf.uris import sqlite_file
from ropeway.pipelines.migrations import runs as migrations
from ropeway.pipelines.tracking.sqlite import rows
from ropeway.pipelines.tracking.stored import FOLDER_TAG, ID_TAG

_PATH_COLUMNS = {
    "experiments": "artifact_location",
    "runs": "artifact_uri",
    "logged_models": "artifact_location",
    "model_versions": "storage_location",
}
_OWN_RUNS = "SELECT run_uuid FROM runs JOIN tags USING (run_uuid) "
_OWN_RUNS += "WHERE experiment_id = ? AND key = ?"
_OWN_FOLDER = re.compile(r"[0-9a-f]{8}")  # how Ropeway names an experiment's artifact folder
# The settings that are made absolute when a config is checked.
_PATHS = (("dataset", "path"), ("dataset", "tokenizer"), ("model", "pretrained"))


def artifact_root(file: Path) -> Path:
    """Returns the folder for a SQLite store's artifacts, which lies beside the database.

    MLflow's default would depend on the working folder.
    """
    return file.parent / "mlruns"


def location_of(folder: Path) -> str:
    """Returns a folder as an artifact location. MLflow reads even a plain path as a URL."""
    return folder.as_uri() if re.search(r"[%?#;]", str(folder)) else str(folder)


def follow_move(file: Path) -> None:
    """Rewrites the artifact paths of those of Ropeway's own experiments that moved with a store.

    MLflow stores absolute paths, and has no public way to change them.
    """
    root, query = artifact_root(file), "SELECT experiment_id, artifact_location FROM experiments"
    with suppress(sqlite3.Error):  # a store that cannot be written is still worth reading
        for experiment, location in rows(file, query):
            old = Path(unquote((location or "").removeprefix("file://")))
            new = root / old.name
            if not old.is_absolute() or old.parent.name != root.name or old == new:
                continue
            runs = [run for (run,) in rows(file, _OWN_RUNS, experiment, ID_TAG)]
            files_have_moved = any((new / run).is_dir() for run in runs)
            has_no_files_yet = _OWN_FOLDER.fullmatch(old.name) and not old.parent.exists()
            if files_have_moved or (runs and has_no_files_yet):
                _replace_prefix(file, location, location_of(new))


def _replace_prefix(file: Path, old: str, new: str) -> None:
    with closing(sqlite3.connect(file, timeout=30)) as database, database:
        for table, column in _PATH_COLUMNS.items():
            database.execute(
                f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                f"WHERE substr({column} || '/', 1, length(:old) + 1) = :old || '/'",
                {"old": old, "new": new},
            )


def with_paths_followed(
    config: dict[str, Any], tags: Mapping[str, str], tracking: TrackingConfig
) -> dict[str, Any]:
    """Returns a stored config whose paths lead to where its project's files are now.

    A file is looked for where it would be if it had moved with a SQLite store, where it was, and
    where it would be if the working folder were the project's.
    """
    project = Path(tags.get(FOLDER_TAG) or migrations.project_folder(config))
    then, now = sqlite_file(config["tracking"]["uri"]), sqlite_file(tracking.uri)

    def followed(text: str) -> str:
        stored = Path(text)
        with_store = _moved(stored, then.parent, now.parent) if then and now else stored
        # A copy of a project uses its own files, and shares those outside it with the original.
        first = with_store if stored.is_relative_to(project) else stored
        places = first, stored, with_store, _moved(stored, project, Path.cwd())
        return str(next(filter(os.path.exists, places), first))

    for section, key in _PATHS:
        if isinstance(text := config[section].get(key), str) and Path(text).is_absolute():
            config = config | {section: config[section] | {key: followed(text)}}
    return config


def _moved(path: Path, old_folder: Path, new_folder: Path) -> Path:
    """Returns the path that stands to `new_folder` as this one stands to `old_folder`."""
    return Path(os.path.normpath(new_folder / os.path.relpath(path, old_folder)))
