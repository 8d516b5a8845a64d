"""Files from the Hugging Face hub, and the JSON that models and tokenizers come with.

Only the files that are asked for by name are fetched, and none of them is code.
"""

import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ropeway.errors import UserError


def download(key: str, name: str, files: Sequence[str], revision: str | None = None) -> Path:
    """Downloads those of `files` that a repository has, and returns their cached folder.

    The folder's name is the revision. `key` is the setting that names the repository.
    """
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", str(int(not sys.stderr.isatty())))
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=list(files)))
    except Exception as error:  # the hub's client passes on the errors of its transport
        cause = str(error).strip().partition("\n")[0].partition(" (Request ID")[0].rstrip(".")
        raise UserError(
            f"{key}={name} is not a folder, and cannot be downloaded from the Hugging Face hub "
            f"({cause[:200]}). Check the name, or download it elsewhere and give its folder."
        ) from error


def read_json(file: Path) -> dict[str, Any]:
    """Returns the object in a JSON file, or an empty one if there is no such file."""
    try:
        content = json.loads(file.read_bytes()) if file.exists() else {}
    except (ValueError, OSError) as error:
        raise UserError(f"{file} is not valid JSON ({error}). Correct it.") from error
    if not isinstance(content, dict):
        raise UserError(f"{file} does not hold a JSON object. Correct it.")
    return content


def write_json(file: Path, content: dict[str, Any]) -> None:
    """Writes an object as JSON, formatted like the hub's files."""
    file.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
