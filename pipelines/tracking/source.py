"""The source that a run keeps: a copy of the user's modules, and their uncommitted changes."""

import os
import re
import subprocess
import zipfile
from collections.abc import Collection, Iterable
from pathlib import Path

from ropeway.conf.credentials import redacted_source
from ropeway.pipelines.tracking.definitions import differing_files
from ropeway.pipelines.tracking.imports import Module

MAX_DIFF_CHARACTERS = 500_000
_OUTSIDE = "outside"  # the folder in the copy for modules that are not in the project's folder
_SOURCE_FILES = ("*.py", "*.pyi", "*.yaml", "*.yml", "*.toml", "*.sh", "*Makefile")


def write_copy(file: Path, modules: Iterable[Module]) -> None:
    """Writes a zip of the modules as they were loaded, by their paths in the working folder."""
    sources = {_path_in_copy(x.file): x.source for x in modules if x.source is not None}
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, source in sources.items():
            archive.writestr(name, _as_copied(source))


def changed_since_copy(
    file: Path, edited: Iterable[str], roots: Collection[str] | None
) -> list[str]:
    """Returns those edited files whose code differs from a copy's. See `differing_files`."""
    paths = {_path_in_copy(path): Path(path) for path in edited}
    with zipfile.ZipFile(file) as archive:
        old = dict.fromkeys(paths, b"") | {name: archive.read(name) for name in archive.namelist()}
    now = {name: _as_copied(x.read_bytes()) if x.is_file() else b"" for name, x in paths.items()}
    return [str(paths.get(name, name)) for name in differing_files(old, old | now, roots)]


def _as_copied(source: bytes) -> bytes:
    text = redacted_source(source.decode(errors="surrogateescape"))
    return text.encode(errors="surrogateescape")


def _path_in_copy(file: str) -> str:
    path = os.path.relpath(file)
    return re.sub(r"^(\.\./)+", f"{_OUTSIDE}/", path)  # or unpacking could write anywhere


def git_tags() -> dict[str, str]:
    """Returns the tags for the working folder's commit, or none outside a repository."""
    if not (commit := _git("rev-parse", "HEAD").strip()):
        return {}
    changed = _git("diff", "--name-only", "HEAD", "--", *(f":/{x}" for x in _SOURCE_FILES))
    return {
        "mlflow.source.name": Path.cwd().name,  # the UI shows no commit without it
        "mlflow.source.git.commit": commit,
        "git.dirty": str(bool(changed)).lower(),
    }


def git_diff(files: Iterable[str | Path]) -> str:
    """Returns the uncommitted changes to those of these files that git tracks, without secrets."""
    if not (root := _git("rev-parse", "--show-toplevel").removesuffix("\n")):
        return ""
    used = {Path(file).resolve() for file in files}
    changed = _git("-C", root, "diff", "--name-only", "--no-renames", "-z", "HEAD").split("\0")
    command = "-C", root, "--literal-pathspecs", "diff", "--no-color", "--no-ext-diff", "HEAD", "--"
    diff = "".join(
        redacted_source(_git(*command, name), is_yaml=name.endswith(".yaml"))
        for name in changed
        if Path(root, name).resolve() in used
    )
    return diff[:MAX_DIFF_CHARACTERS] + "\n[cut off here]\n" * (len(diff) > MAX_DIFF_CHARACTERS)


def _git(*arguments: str) -> str:
    """Returns git's output in the working folder, or "" without git or outside a repository."""
    try:
        done = subprocess.run(["git", *arguments], capture_output=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.decode(errors="replace")
