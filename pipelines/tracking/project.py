"""The folder that a run was started from, and finding its files after that folder has moved."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ropeway.conf.schema import TrackingConfig
from ropeway.conf.uris import sqlite_file
from ropeway.pipelines.migrations import runs as migrations

FOLDER_TAG = "project.folder"
# The settings that are made absolute when a config is checked.
_PATHS = (("dataset", "path"), ("dataset", "tokenizer"), ("model", "pretrained"))


def with_paths_followed(
    config: dict[str, Any], tags: Mapping[str, str], tracking: TrackingConfig
) -> dict[str, Any]:
    """Returns a stored config whose paths lead to where its project's files are now.

    A file is looked for where it would be if it had moved with a SQLite store, where it was, and
    where it would be if the working folder were the project's.
    """
    project = migrations.project_folder(tags, FOLDER_TAG, config)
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
