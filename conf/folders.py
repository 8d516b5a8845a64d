"""Where Ropeway keeps what it can make or fetch again."""

import os
from pathlib import Path

import platformdirs


def cache_folder(name: str) -> Path:
    """Returns the path of a folder in `ROPEWAY_CACHE`, or else in the user's cache folder."""
    root = os.environ.get("ROPEWAY_CACHE") or platformdirs.user_cache_dir("ropeway")
    return Path(root).expanduser().resolve() / name
