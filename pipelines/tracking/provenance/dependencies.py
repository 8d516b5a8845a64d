"""What a run's code has read, as tags, and whether any of that has changed since."""

import functools
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from ropeway.conf.composer import Composer
from ropeway.conf.credentials import restored
from ropeway.conf.overrides import key_of, with_text_quoted
from ropeway.conf.schema import TrackingConfig
from ropeway.errors import UserError
from ropeway.pipelines.system.hashes import digest
from ropeway.pipelines.tracking.provenance import watch
from ropeway.pipelines.tracking.provenance.concealing import are_comparable, keyed_hash
from ropeway.pipelines.tracking.provenance.reads import (
    ABSENT,
    ON_DISK,
    PRIVATE,
    Kind,
    Read,
    state_of,
)
from ropeway.pipelines.tracking.store import Store

INPUTS_FOLDER = ".inputs"  # in tracking.dir: earlier stages' outputs, which are in a job's identity
_PREFIX = "read."  # of the tags `read.KIND.NUMBER`, whose values are `STATE NAME`


def tags_of(states: Mapping[Read, str], tracking: TrackingConfig) -> dict[str, str]:
    """Returns the tags that record these reads."""
    tags = {}
    for (kind, name), state in states.items():
        if kind in ON_DISK and Path(name).is_relative_to(tracking.dir / INPUTS_FOLDER):
            continue
        if kind in ON_DISK and Path(name).is_relative_to(Path.cwd()):  # the project may move
            name = str(Path(name).relative_to(Path.cwd()))
        tags[f"{_PREFIX}{kind}.{digest(name)[:8]}"] = f"{_storable(state, tracking)} {name}"
    return tags


def changed_since(
    tags: Mapping[str, str], tracking: TrackingConfig, *, if_in_doubt: bool = True
) -> list[str]:
    """Returns the files, variables and runs that are no longer what a run's tags record.

    `if_in_doubt` includes those that cannot be compared, as the run had another `tracking.dir`.
    """
    changed = []
    for key, entry in tags.items():
        kind = key.removeprefix(_PREFIX).partition(".")[0]
        if not (key.startswith(_PREFIX) and kind in [*Kind]):
            continue
        before, _, name = entry.partition(" ")
        now = _storable(_state_now(Read(Kind(kind), restored(name))), tracking)
        is_certain = are_comparable(before, now) and kind != Kind.STORE
        if now != before and (is_certain or if_in_doubt):
            changed.append(_described(Read(Kind(kind), name)))
    return sorted(changed)


def note_load(run: str, overrides: Sequence[str]) -> None:
    """Records that a job's code opens a stored run. Outside a job, it does nothing."""
    if current := watch.current():
        where = [line for line in overrides if key_of(line).split(".")[0] == "tracking"]
        read = Read(Kind.RUN, json.dumps([run, *where]))
        if read not in current.reads.states:
            current.note(*read, _state_now(read))


def note_use_of_the_store(function: str) -> None:
    """Records that a job's code lists or starts runs, so that the job is never reused."""
    if current := watch.current():
        current.note(Kind.STORE, function, "unknown")


def _storable(state: str, tracking: TrackingConfig) -> str:
    return keyed_hash(state, tracking) if state.startswith(PRIVATE) else state


def _state_now(read: Read) -> str:
    if read.kind is Kind.STORE:
        return ABSENT
    if read.kind is not Kind.RUN:
        return state_of(read, os.environ)
    try:  # the reference is looked up again, as a name, `latest` or `best` may now be another run
        reference, *overrides = json.loads(read.name)
        run = Store(_tracking(Path.cwd(), *overrides)).find_weights(reference)
    except (UserError, ValueError):
        return ABSENT
    return digest([run.id, run.tags["weights.sha256"]])


@functools.cache
def _tracking(folder: Path, *overrides: str) -> TrackingConfig:
    return Composer().tracking([with_text_quoted(line, sweeping=False) for line in overrides])


def _described(read: Read) -> str:
    match read.kind:
        case Kind.VARIABLE:
            return f"${read.name}"
        case Kind.ENVIRONMENT:
            return "the environment"
        case Kind.LISTING if read.name == ".":
            return "the names in the working folder"
        case Kind.RUN:
            return f"ropeway.load({read.name[1:-1]})"
        case Kind.STORE:
            return f"ropeway.{read.name}()"
    return read.name
