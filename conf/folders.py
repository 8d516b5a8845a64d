"""Where Ropeway keeps what it can make or fetch again."""

import os
from pathlib import Path

import platformdirs


def cache_folder(name: str) -> Path:
    root = os.environ.get("ROPEWAY_CACHE") or platformdirs.user_cache_dir("ropeway")
    return Path(root).expanduser().resolve() / name
