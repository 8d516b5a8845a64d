"""Checkpoints: all that training needs to resume, as an Orbax checkpoint in a zip archive.

The archive is one atomic write and one upload, with a checksum for every file in it. The arrays are
plain NumPy arrays stored by name, so the format does not depend on the device, the device count or
the sharding.

If hosts hold different shards, the first host writes such an archive with its pieces of the arrays.
Each other host writes its own pieces as an archive of safetensors files.
"""

import logging
import os
import sys
import zipfile
from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import jax
import numpy as np
import safetensors.numpy

from ropeway.devices.sharding.layout import LocalShards
from ropeway.devices.target import Tree
from ropeway.errors import DISK_FULL, UserError
from ropeway.pipelines.migrations import weights as migrations
from ropeway.pipelines.trained.base import NO_BASE, Base
from ropeway.pipelines.training.early_stopping import Best
from ropeway.pipelines.training.loop import Progress
from ropeway.pipelines.training.plateau import PlateauState
from ropeway.pipelines.training.state import TrainState

FORMAT = 5
FOLDER = "checkpoints"


@dataclass(frozen=True)
class Checkpoint:
    """A run's state and progress between two steps."""

    state: TrainState
    progress: Progress


class Damaged(Exception):
    """The error for a checkpoint that cannot be read completely."""


def file_name(step: int) -> str:
    """Returns the name of the artifact that holds a step's checkpoint."""
    return f"{FOLDER}/step_{step:010}.zip"


def save(file: Path, checkpoint: Checkpoint, scratch: Path, base: Base = NO_BASE) -> None:
    """Writes a checkpoint atomically. `scratch` is a folder on the same file system as `file`."""
    ocp, progress = orbax(), checkpoint.progress
    best = progress.best
    arrays = _arrays(checkpoint, base)
    facts = vars(progress) | {"format": FORMAT, "best": best and vars(replace(best, weights=None))}  # type: ignore[arg-type]
    facts |= {"base": base.sha256, "plateau": vars(progress.plateau)}
    pieces = {name: x for name, x in arrays.items() if isinstance(x, LocalShards)}
    facts["axes"] = {name: x.axis for name, x in pieces.items()}
    arrays |= {name: x.values for name, x in pieces.items()}
    arrays = jax.tree.map(np.asarray, arrays)  # Orbax would give scalars back as Python numbers
    with _archive(file, scratch) as (archive, workspace):
        folder = workspace / "orbax"
        items = ocp.args.Composite(
            arrays=ocp.args.PyTreeSave(arrays), position=ocp.args.JsonSave(facts)
        )
        try:
            with _silencing_abandoned_writes():
                _checkpointer().save(folder, items)
        except ValueError as error:  # how TensorStore reports a failed write
            if code := next((x for x in DISK_FULL if os.strerror(x) in str(error)), None):
                raise OSError(code, os.strerror(code)) from error
            raise
        for path in sorted(folder.rglob("*")):
            archive.write(path, path.relative_to(folder))


def save_shards(file: Path, checkpoint: Checkpoint, scratch: Path, base: Base = NO_BASE) -> None:
    """Writes the pieces that a host other than the first holds.

    It uses safetensors, because Orbax writes NumPy arrays only on the first host.
    """
    with _archive(file, scratch) as (archive, _):
        for number, (name, x) in enumerate(_arrays(checkpoint, base).items()):
            if isinstance(x, LocalShards):
                content = safetensors.numpy.save({name: np.ascontiguousarray(x.values)})
                archive.writestr(f"{number}.safetensors", content)


def load(files: Sequence[Path], like: TrainState, base: Base = NO_BASE) -> Checkpoint:
    """Reads a checkpoint from its file, or from each host's file in the order of their shards.

    The arrays must have the same names and shapes as those of `like`.
    """
    arrays, facts = _read(file := files[0])
    by_host = [arrays, *map(_read_shards, files[1:])]
    for name, axis in facts.pop("axes").items():
        arrays[name] = np.concatenate([pieces.pop(name) for pieces in by_host], axis)
    if (saved := facts.pop("base")) != base.sha256:
        raise UserError(
            f"The adapters in {file.name} belong to base weights with the hash {saved[:12]}, and "
            f"those of model.pretrained now have {base.sha256[:12]}. Put the original back."
        )
    wanted = base.removed_from(
        {"state": like._replace(teachers=None), "best": facts["best"] and like.weights}
    )
    shapes = {name: x.shape for name, x in _by_name(wanted).items()}
    found = {k: x.shape for k, x in arrays.items()}
    if misfits := [name for name in shapes | found if shapes.get(name) != found.get(name)]:
        raise UserError(
            f"{file.name} does not fit the model and optimizer as they are now: {misfits[0]} is "
            f"{found.get(misfits[0], 'absent')} there and {shapes.get(misfits[0], 'absent')} here. "
            "Use the code that the run recorded."
        )
    tree = jax.tree.unflatten(
        jax.tree.structure(wanted), [np.asarray(arrays[name]) for name in shapes]
    )
    tree = base.added_to(tree)
    best = facts["best"] and Best(**facts["best"] | {"weights": tree["best"]})
    plateau = PlateauState(**facts["plateau"])
    return Checkpoint(tree["state"], replace(Progress(**facts), best=best, plateau=plateau))


def _read(file: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns one archive's arrays by name, and the JSON values stored beside them."""
    ocp = orbax()
    items = ocp.args.Composite(arrays=ocp.args.PyTreeRestore(), position=ocp.args.JsonRestore())
    with _unpacked(file) as folder:
        stored = _checkpointer().restore(folder, items)
    facts = dict(stored.position)
    if facts.pop("format") > FORMAT:
        raise UserError(f"{file.name} has a newer format than {FORMAT}. Upgrade Ropeway.")
    return migrations.checkpoint(dict(stored.arrays), facts, NO_BASE.sha256)


def _read_shards(file: Path) -> dict[str, Any]:
    with _unpacked(file) as folder:
        return dict(ChainMap(*map(safetensors.numpy.load_file, folder.iterdir())))


@contextmanager
def _archive(file: Path, scratch: Path) -> Iterator[tuple[zipfile.ZipFile, Path]]:
    """Yields an archive and a scratch folder. Once synced to disk, the archive replaces `file`."""
    # After a failed save, TensorStore may still be writing while the folder is removed.
    with TemporaryDirectory(dir=scratch, prefix=".checkpoint-", ignore_cleanup_errors=True) as name:
        draft = Path(name).resolve() / "draft.zip"
        with draft.open("wb") as stream:
            with zipfile.ZipFile(stream, "w") as archive:
                yield archive, draft.parent
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(file)


@contextmanager
def _unpacked(file: Path) -> Iterator[Path]:
    """Yields a folder with the archive's files. An error inside the block becomes `Damaged`."""
    with TemporaryDirectory() as folder:
        try:
            with zipfile.ZipFile(file) as archive:
                archive.extractall(folder)
            yield Path(folder)
        except Exception as error:  # zipfile, Orbax and TensorStore each have several of their own
            if getattr(error, "errno", None) in DISK_FULL:
                raise UserError(
                    f"There is no room to unpack {file.name} in {folder}. "
                    "Set TMPDIR to a larger disk."
                ) from error
            raise Damaged(str(error).partition("\n")[0][:200]) from error


def _arrays(checkpoint: Checkpoint, base: Base) -> dict[str, Any]:
    best = checkpoint.progress.best
    state = checkpoint.state._replace(teachers=None)
    return _by_name(base.removed_from({"state": state, "best": best and best.weights}))


def _by_name(tree: Tree) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in leaves}


def _checkpointer() -> Any:
    """Returns a checkpointer for this process alone, as Orbax's default waits for all hosts."""
    ocp, process = orbax(), jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=process, active_processes={process})
    registry = ocp.handlers.create_default_handler_registry(
        arrays=ocp.PyTreeCheckpointHandler(multiprocessing_options=alone),
        position=ocp.JsonCheckpointHandler(multiprocessing_options=alone),
    )
    handler = ocp.CompositeCheckpointHandler(
        composite_options=ocp.CompositeOptions(multiprocessing_options=alone),
        handler_registry=registry,
    )
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


@contextmanager
def _silencing_abandoned_writes() -> Iterator[None]:
    """Hides the tracebacks of the writes that were still under way when a save failed.

    asyncio logs those that failed too, and TensorStore prints one for each that outlives the save.
    They come at any later time, so the hook and the filter stay in place if the block fails.
    """
    report, log = sys.unraisablehook, logging.getLogger("asyncio")

    def hook(unraisable: Any) -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            report(unraisable)

    def is_not_about_orbax(record: logging.LogRecord) -> bool:
        return "orbax" not in record.getMessage()

    sys.unraisablehook = hook
    log.addFilter(is_not_about_orbax)
    yield
    log.removeFilter(is_not_about_orbax)
    sys.unraisablehook = report


def orbax() -> Any:
    """Returns Orbax, which is imported late, as that takes a second."""
    from orbax import checkpoint

    logging.getLogger("absl").setLevel(logging.CRITICAL)
    return checkpoint
