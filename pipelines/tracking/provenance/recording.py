"""What a run was made from: its settings, its packages and its code."""

import functools
import importlib.metadata
import json
import platform
import re
import shlex
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

import yaml

from ropeway.conf.credentials import redacted
from ropeway.conf.job import Job
from ropeway.conf.nested import flattened
from ropeway.pipelines.reports import terminal
from ropeway.pipelines.system.hashes import digest
from ropeway.pipelines.tracking import named_paths
from ropeway.pipelines.tracking.identity import Identity
from ropeway.pipelines.tracking.provenance import code, dependencies, source, variables, watch
from ropeway.pipelines.tracking.provenance.reads import Read
from ropeway.pipelines.tracking.run import Run
from ropeway.pipelines.tracking.stored import CONFIG_FILE, MIXED_TAG

CODE_FILE, PACKAGES_FILE = "environment/code.json", "environment/packages.txt"
DIFF_FILE = "environment/git.diff"


def _folder(run: Run) -> str:
    """Returns the artifact folder of this resume, so that earlier starts keep their files."""
    return f"resume_{run.resumes.resumes + 1}/" if run.resumes else ""


def _of_this_start(run: Run, tags: Mapping[str, str]) -> dict[str, str]:
    """Returns tags with the prefix of this resume, so that earlier starts keep their tags."""
    prefix = f"resume.{run.resumes.resumes + 1}." if run.resumes else ""
    return {prefix + key: value for key, value in tags.items()}


def record_settings(run: Run, job: Job) -> None:
    """Logs a job's config and its overrides, without secrets."""
    settings = redacted(job.config.model_dump(mode="json"))
    run.text(CONFIG_FILE, yaml.safe_dump(settings, sort_keys=False, allow_unicode=True))
    overrides = redacted(job.overrides)
    run.text(f"{_folder(run)}config/overrides.yaml", yaml.safe_dump(overrides, allow_unicode=True))
    tags = {"overrides": shlex.join(overrides)}
    if run.resumes and "seed" in run.resumes.params:  # params cannot change, so use tags
        run.tags(_of_this_start(run, tags))
        chosen = job.choices.items()
        run.tags({f"choice.{group}": x for group, x in chosen if run.resumes.choice(group) != x})
    else:
        run.params(flattened(settings) | job.choices)
        run.tags(tags)
    run.tags(variables.tags_of(job) | named_paths.tags_of(job))


@contextmanager
def recording_code(run: Run, job: Job, targets: Sequence[str]) -> Iterator[None]:
    """Logs the code that the job has loaded and what that has read, and any more in the block."""
    watched, tracking = watch.start(), job.config.tracking
    modules: dict[str, str] = {}
    reads: set[Read] = set()
    lock = threading.RLock()

    def record_at_once() -> None:  # or a checkpoint could be stored without what it depends on
        with lock:
            loaded = {code.MODULE_PREFIX + k: x for k, x in code.loaded_by(targets).items()}
            new_modules = dict(loaded.items() - modules.items())
            new_reads = {k: x for k, x in watched.reads.states.copy().items() if k not in reads}
            modules.update(new_modules)
            reads.update(new_reads)
            if tags := new_modules | dependencies.tags_of(new_reads, tracking):
                run.tags(tags)

    def write_files() -> str:
        found, own = code.fingerprint(targets), watched.imports.modules(targets)
        run.text(_folder(run) + CODE_FILE, json.dumps(found, indent=1))
        if tracking.git_diff and own:
            with run.artifact(_folder(run) + code.COPY_FILE) as file:
                source.write_copy(file, own)
        _record_diff(run, job, [*(x.file for x in own), *map(str, code.own_files().values())])
        return digest(found)

    tags = {"code.sha256": write_files(), code.OWN_TAG: digest(code.own_code())}
    if run.resumes and "code.sha256" in run.resumes.tags:
        tags = _of_this_start(run, {"code.sha256": tags["code.sha256"]})
    run.tags(tags | _mixed_tag(run, job, targets))
    record_at_once()
    known, watched.on_change = dict(modules), record_at_once
    try:
        yield
    finally:
        watched.on_change = lambda: None
        with suppress(OSError):  # a full disk must not hide the error that ends the run
            record_at_once()
            if modules != known:
                write_files()


def _mixed_tag(run: Run, job: Job, targets: Sequence[str]) -> dict[str, str]:
    """Returns the tag that keeps a run from being reused, if it resumes with other code or data."""
    if not (earlier := run.resumes):
        return {}
    changed, tracking = [], job.config.tracking
    if "identity.data" in earlier.tags.keys() & run.given_tags.keys():
        changed = Identity.of(earlier.tags).changes(Identity.of(run.given_tags))
    if modules := code.changed_since(earlier.tags, code.loaded_by(targets)):
        terminal.warn(f"The code changed since this run began: {', '.join(modules)}.")
        changed.append("code")
    if dependencies.changed_since(earlier.tags, tracking):
        changed.append("inputs")
        if names := dependencies.changed_since(earlier.tags, tracking, if_in_doubt=False):
            terminal.warn(f"What the code reads changed since this run began: {', '.join(names)}.")
    if variables.changed_since(earlier.tags, job, if_in_doubt=True):
        changed.append("settings")
    return {MIXED_TAG: " and ".join(dict.fromkeys(changed))} if changed else {}


def record_sweep(run: Run, overrides: Sequence[str], jobs: Iterable[Job]) -> None:
    """Logs a sweep's overrides and environment on its parent run."""
    shown = redacted(list(overrides))
    run.tags({"overrides": shlex.join(shown)})
    if not run.resumes:
        run.params(dict(line.lstrip("+").partition("=")[::2] for line in shown))
    record_environment(run)
    first, *others = jobs
    _record_diff(run, first, [file for job in others for file in job.files])


def record_pipeline(run: Run, job: Job) -> None:
    """Logs a pipeline's settings and environment on its parent run."""
    record_settings(run, job)
    record_environment(run)
    _record_diff(run, job, [file for stage in job.stages.values() for file in stage.job.files])


def record_environment(run: Run) -> None:
    """Logs the packages' versions and the git commit."""
    versions = packages()
    run.text(_folder(run) + PACKAGES_FILE, "".join(f"{n}=={v}\n" for n, v in versions.items()))
    tags = {
        "version.python": platform.python_version(),
        **{f"version.{n}": versions[n] for n in ("ropeway", "flax", "optax") if n in versions},
        **source.git_tags(),
    }
    run.tags(_of_this_start(run, tags))


def _record_diff(run: Run, job: Job, files: Sequence[str]) -> None:
    """Logs the uncommitted changes to a job's config files and to these others."""
    if job.config.tracking.git_diff and (diff := source.git_diff({*job.files, *files})):
        with run.artifact(_folder(run) + DIFF_FILE) as file:
            file.write_text(diff, encoding="utf-8")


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
