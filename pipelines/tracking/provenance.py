"""What a run was made from: its settings, its packages and its code."""

import functools
import importlib.metadata
import json
import platform
import re
import shlex
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import yaml

from ropeway.conf.credentials import redacted
from ropeway.conf.job import Job
from ropeway.conf.nested import flattened
from ropeway.conf.schema import Config
from ropeway.pipelines import identity, terminal
from ropeway.pipelines.identity import Identity
from ropeway.pipelines.tracking import code
from ropeway.pipelines.tracking.imports import watched_imports
from ropeway.pipelines.tracking.run import Run
from ropeway.pipelines.tracking.stored import CONFIG_FILE, MIXED_TAG

CODE_FILE, PACKAGES_FILE = "environment/code.json", "environment/packages.txt"
MAX_DIFF_CHARACTERS = 500_000
_SOURCE_FILES = ("*.py", "*.pyi", "*.yaml", "*.yml", "*.toml", "*.sh", "*Makefile")


def _folder(run: Run) -> str:
    """Returns the artifact folder of this resume, so that earlier starts keep their files."""
    return f"resume_{run.resumes.resumes + 1}/" if run.resumes else ""


def record_settings(run: Run, job: Job) -> None:
    """Logs a job's config and its overrides, without secrets."""
    settings = redacted(job.config.model_dump(mode="json"))
    run.text(CONFIG_FILE, yaml.safe_dump(settings, sort_keys=False, allow_unicode=True))
    overrides = redacted(job.overrides)
    run.text(f"{_folder(run)}config/overrides.yaml", yaml.safe_dump(overrides, allow_unicode=True))
    tags = {"overrides": shlex.join(overrides)}
    if run.resumes and "seed" in run.resumes.params:  # params cannot change, so use tags
        run.tags({f"resume.{run.resumes.resumes + 1}.{key}": value for key, value in tags.items()})
        chosen = job.choices.items()
        run.tags({f"choice.{group}": x for group, x in chosen if run.resumes.choice(group) != x})
    else:
        run.params(flattened(settings) | job.choices)
        run.tags(tags)


@contextmanager
def recording_code(run: Run, targets: Sequence[str]) -> Iterator[None]:
    """Logs the code that these `_target_`s have loaded, and any more that they load in the block.

    A run that is resumed with other code or data is marked, so that it is never reused.
    """
    recorded: dict[str, str] = {}

    def new_modules() -> dict[str, str]:
        tags = {code.MODULE_PREFIX + name: x for name, x in code.loaded_by(targets).items()}
        new = dict(tags.items() - recorded.items())
        recorded.update(new)
        return new

    def record_at_once() -> None:  # or a checkpoint could be stored without its code
        if new := new_modules():
            run.tags(new)

    def write_fingerprint() -> str:
        found = code.fingerprint(targets)
        run.text(_folder(run) + CODE_FILE, json.dumps(found, indent=1))
        return identity.digest(found)

    tags = {"code.sha256": write_fingerprint(), code.OWN_TAG: identity.digest(code.own_code())}
    if (earlier := run.resumes) and "code.sha256" in earlier.tags:
        tags = {f"resume.{earlier.resumes + 1}.code.sha256": tags["code.sha256"]}
        if modules := code.changed_since(earlier.tags, code.loaded_by(targets)):
            terminal.warn(f"The code changed since this run began: {', '.join(modules)}.")
            tags[MIXED_TAG] = "code"
    is_scheduled = earlier and "identity.data" in earlier.tags.keys() & run.given_tags.keys()
    before = Identity.of(earlier.tags) if earlier and is_scheduled else None
    if before and (changed := before.changes(Identity.of(run.given_tags))):
        tags[MIXED_TAG] = " and ".join(changed)
    run.tags(tags | new_modules())
    imports, known = watched_imports(), len(recorded)
    imports.on_change = record_at_once
    try:
        yield
    finally:
        imports.on_change = lambda: None
    record_at_once()
    if len(recorded) > known:
        write_fingerprint()


def record_sweep(run: Run, overrides: Sequence[str], config: Config) -> None:
    """Logs a sweep's overrides and environment on its parent run."""
    run.tags({"overrides": shlex.join(overrides)})
    if not run.resumes:
        run.params(dict(line.lstrip("+").partition("=")[::2] for line in overrides))
    record_environment(run, git_diff=config.tracking.git_diff)


def record_environment(run: Run, *, git_diff: bool) -> None:
    """Logs the packages' versions, the git commit and, with `git_diff`, uncommitted changes."""
    versions = packages()
    run.text(_folder(run) + PACKAGES_FILE, "".join(f"{n}=={v}\n" for n, v in versions.items()))
    tags = {
        "version.python": platform.python_version(),
        **{f"version.{n}": versions[n] for n in ("ropeway", "flax", "optax") if n in versions},
    }
    if commit := _git("rev-parse", "HEAD").strip():
        paths = [f":/{pattern}" for pattern in _SOURCE_FILES]
        diff = _git("diff", "--no-color", "--no-ext-diff", "HEAD", "--", *paths)
        tags |= {
            "mlflow.source.name": Path.cwd().name,  # the UI shows no commit without it
            "mlflow.source.git.commit": commit,
            "git.dirty": str(bool(diff)).lower(),
        }
        if diff and git_diff:
            note = "\n[cut off here]\n" if len(diff) > MAX_DIFF_CHARACTERS else ""
            run.text(f"{_folder(run)}environment/git.diff", diff[:MAX_DIFF_CHARACTERS] + note)
    prefix = f"resume.{run.resumes.resumes + 1}." if run.resumes else ""
    run.tags({prefix + key: value for key, value in tags.items()})


@functools.cache
def packages() -> dict[str, str]:
    """Returns the version of every installed package, by lower-case name."""
    versions: dict[str, str] = {}
    for package in importlib.metadata.distributions():
        # `package.metadata` parses each description too, which takes a quarter of a second in all.
        text = package.read_text("METADATA") or package.read_text("PKG-INFO") or ""
        name, version = (re.search(rf"(?m)^{key}: *(\S+)", text) for key in ("Name", "Version"))
        if name and version:
            versions.setdefault(name[1].lower(), version[1])  # Python imports the first copy
    return dict(sorted(versions.items()))


def _git(*arguments: str) -> str:
    """Returns git's output in the working folder, or "" without git or outside a repository."""
    try:
        done = subprocess.run(["git", *arguments], capture_output=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.decode(errors="replace")
