"""Where `debug=quick` keeps its records, so that the user's store gets none."""

import atexit
import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from ropeway.conf.build import locate
from ropeway.conf.job import Job
from ropeway.conf.overrides import quoted
from ropeway.conf.uris import sqlite_uri
from ropeway.devices.hosts.finding import find_place
from ropeway.errors import UserError
from ropeway.pipelines.tracking.journal import Journal

Compose = Callable[[Sequence[str]], Job]


def undelivered_journal(job: Job) -> Journal:
    """Returns a temporary journal that is never delivered.

    It is for a single job, which can still read the user's store.
    """
    if getattr(locate(job.config.pipeline.stage, "pipeline"), "publishes", False):
        raise UserError(
            f"pipeline={job.choices.get('pipeline')} writes to the store, which debug=quick must "
            "leave alone. Use pipeline.dry_run=true."
        )
    if job.config.parallel.shard_state and find_place(job.config.parallel).count > 1:
        raise UserError(
            "Several hosts store their shards, which debug=quick must not. Use one host."
        )
    return Journal.new(_folder_until_exit())


def with_own_store(compose: Compose) -> Compose:
    """Wraps `compose` so that its jobs use a temporary store to pass their results on."""
    folder = _folder_until_exit()
    os.environ.pop("MLFLOW_REGISTRY_URI", None)
    store = sqlite_uri(folder / "mlflow.db")
    own = [f"tracking.uri={quoted(store)}", f"tracking.dir={quoted(str(folder))}"]

    def composed(overrides: Sequence[str]) -> Job:
        config = compose(overrides).config
        if config.from_run or config.model.source_kind == "run" or config.launcher.remote:
            raise UserError(
                "debug=quick gives several jobs an empty store on this machine, which has no "
                "earlier run and which no cluster reaches. Debug one job at a time."
            )
        job = compose([*overrides, *own])
        return replace(job, overrides=tuple(line for line in job.overrides if line not in own))

    return composed


def keep_for_inspection() -> None:
    """Leaves the temporary folder in place, as a failed worker's log lies in it."""
    atexit.unregister(_remove)


def _folder_until_exit() -> Path:
    atexit.register(_remove, folder := Path(tempfile.mkdtemp(prefix="ropeway-debug-")))
    return folder


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
