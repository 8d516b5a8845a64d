"""Files from the Hugging Face hub, and the JSON that models and tokenizers come with.

Only the files that are asked for by name are fetched, and none of them is code.
"""

import errno
import hashlib
import json
import os
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ropeway.disk_cache import unwritable
from ropeway.errors import DISK_FULL, UserError
from ropeway.pipelines.reports import terminal

_UNWRITABLE = (*DISK_FULL, errno.EROFS, errno.EACCES, errno.ENOTDIR)


def download(key: str, name: str, files: Sequence[str], revision: str | None = None) -> Path:
    """Downloads those of `files` that a repository has, and returns their cached folder.

    `name` may end with `@REVISION`, and the folder's name is the commit. `key` is the setting that
    names the repository. A cached file that is damaged is downloaded again.
    """
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    from huggingface_hub import constants, errors, snapshot_download, try_to_load_from_cache, utils

    # timm or transformers may have imported the client already, and then no variable counts.
    constants.HF_HUB_DISABLE_TELEMETRY = True
    if not sys.stderr.isatty() and "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ:
        utils.disable_progress_bars()

    repository, _, named = name.partition("@")
    fetch = partial(snapshot_download, repository)
    damaged: list[str] = []
    revision = revision or named or None
    try:
        if not any(try_to_load_from_cache(repository, x, revision=revision) for x in files):
            what = "weights" if files[0].endswith(".safetensors") else "settings and tokenizer"
            terminal.say(
                f"Downloading the {what} of {repository} from the Hugging Face hub, once, into "
                f"{constants.HF_HUB_CACHE}"
            )
        folder = Path(fetch(revision=revision, allow_patterns=list(files)))
        if damaged := [file for file in files if _is_damaged(folder / file)]:
            fetch(revision=folder.name, allow_patterns=damaged, force_download=True)
    except errors.GatedRepoError as error:
        raise UserError(
            f"{key}={name} is gated. Accept its licence on its page of the Hugging Face hub, and "
            "then set HF_TOKEN to a token of that account, or run `hf auth login`."
        ) from error
    except Exception as error:  # the hub's client passes on the errors of its transport
        if isinstance(error, OSError) and error.errno in _UNWRITABLE:
            raise unwritable(Path(constants.HF_HUB_CACHE), error, "HF_HUB_CACHE") from error
        cause = str(error).strip().partition("\n")[0].partition(" (Request ID")[0].rstrip(".")
        if damaged:
            raise UserError(
                f"{folder / damaged[0]} is damaged, and the Hugging Face hub cannot be reached to "
                f"download it again. Go online, or give {key} the folder of a good copy."
            ) from error
        raise UserError(
            f"{key}={name} is not a folder, and cannot be downloaded from the Hugging Face hub "
            f"({cause[:200]}). Check the name. Without a network, run `hf download {repository} "
            "--local-dir FOLDER` elsewhere, and give that folder."
        ) from error
    return folder


def _is_damaged(file: Path) -> bool:
    """Checks a file of the hub's cache against the name that it links to, which is its hash.

    That is the SHA-256 of a large file, and Git's hash of any other.
    """
    expected = file.readlink().name if file.is_symlink() and file.exists() else ""
    if len(expected) not in (40, 64):
        return False
    as_in_git = hashlib.sha1(b"blob %d\0" % file.stat().st_size, usedforsecurity=False)
    start = as_in_git if len(expected) == 40 else hashlib.sha256()
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, lambda: start).hexdigest() != expected


def read_json(file: Path, kind: type = dict) -> Any:
    """Returns the object or the list in a JSON file, or an empty one if there is no such file."""
    try:
        content = json.loads(file.read_bytes()) if file.exists() else kind()
    except (ValueError, OSError) as error:
        raise UserError(f"{file} is not valid JSON ({error}). Correct it.") from error
    if not isinstance(content, kind):
        raise UserError(
            f"{file} does not hold a JSON {'object' if kind is dict else 'list'}. Correct it."
        )
    return content


def write_json(file: Path, content: object) -> None:
    """Writes an object as JSON, formatted like the hub's files."""
    file.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
