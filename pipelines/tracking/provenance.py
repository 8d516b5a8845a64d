"""What a run was made from: its settings, its packages and its code."""

import importlib.metadata
import platform
import shlex
import socket
import subprocess

import yaml

from ropeway.conf.schema import Job, flattened
from ropeway.pipelines.tracking.run import Run

CONFIG_FILE = "config/config.yaml"
MAX_DIFF_CHARACTERS = 500_000
_SOURCE_FILES = ("*.py", "*.pyi", "*.yaml", "*.yml", "*.toml", "*.sh", "*Makefile")


def record_settings(run: Run, job: Job) -> None:
    settings = job.config.model_dump(mode="json")
    run.params(flattened(settings) | job.choices)
    run.text(CONFIG_FILE, yaml.safe_dump(settings, sort_keys=False, allow_unicode=True))
    run.text("config/overrides.yaml", yaml.safe_dump(list(job.overrides), allow_unicode=True))
    run.tags({"overrides": shlex.join(job.overrides)})


def record_environment(run: Run, *, git_diff: bool) -> None:
    versions = packages()
    run.text("environment/packages.txt", "".join(f"{n}=={v}\n" for n, v in versions.items()))
    tags = {
        "host": socket.gethostname(),
        "version.python": platform.python_version(),
        **{f"version.{n}": versions[n] for n in ("ropeway", "flax", "optax") if n in versions},
    }
    if commit := _git("rev-parse", "HEAD").strip():
        paths = [f":/{pattern}" for pattern in _SOURCE_FILES]
        diff = _git("diff", "--no-color", "--no-ext-diff", "HEAD", "--", *paths)
        tags |= {"mlflow.source.git.commit": commit, "git.dirty": str(bool(diff)).lower()}
        if diff and git_diff:
            note = "\n[cut off here]\n" if len(diff) > MAX_DIFF_CHARACTERS else ""
            run.text("environment/git.diff", diff[:MAX_DIFF_CHARACTERS] + note)
    run.tags(tags)


def packages() -> dict[str, str]:
    # Reversed, so that of two copies the one that Python imports wins.
    found = [package.metadata for package in importlib.metadata.distributions()][::-1]
    return dict(sorted({m["Name"].lower(): m["Version"] for m in found if "Name" in m}.items()))


def _git(*arguments: str) -> str:
    """Git's answer in the working folder; nothing without git or outside a repository."""
    try:
        done = subprocess.run(["git", *arguments], capture_output=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.decode(errors="replace")
