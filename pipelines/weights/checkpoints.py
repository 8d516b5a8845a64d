"""All that training needs to go on, as one file: an Orbax checkpoint in a zip archive.

The archive makes it one atomic write and one upload, with a checksum for every part. Its arrays
are plain NumPy ones by name, so no device, device count or sharding is part of the format.
Where hosts hold different shards, the first writes such a file with its pieces of the arrays, and
each of the others an archive of safetensors files with its own.
"""

import logging
import os
import tempfile
import zipfile
from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy

from ropeway.devices.sharding.layout import Piece
from ropeway.devices.target import Tree
from ropeway.errors import DISK_FULL, UserError
from ropeway.pipelines.training.early_stopping import Best
from ropeway.pipelines.training.loop import Progress
from ropeway.pipelines.training.plateau import PlateauState
from ropeway.pipelines.training.state import TrainState
from ropeway.pipelines.weights.base import NO_BASE, Base

# Format 1 lacks `validated`, and has zeros for the gradients of microbatches. Format 2
# has no `base`, format 3 no `axes`, and format 4 no `plateau`.
FORMAT = 5
FOLDER = "checkpoints"


@dataclass(frozen=True)
class Checkpoint:
    """A run between two steps."""

    state: TrainState
    progress: Progress


class Damaged(Exception):
    """A checkpoint cannot be read whole."""


def file_name(step: int) -> str:
    """The artifact that holds a step's checkpoint."""
    return f"{FOLDER}/step_{step:010}.zip"


def save(file: Path, checkpoint: Checkpoint, scratch: Path, base: Base = NO_BASE) -> None:
    """Writes the file whole or not at all. `scratch` is a folder on the same file system."""
    ocp, progress = orbax(), checkpoint.progress
    best = progress.best
    arrays = _arrays(checkpoint, base)
    facts = vars(progress) | {"format": FORMAT, "best": best and vars(replace(best, weights=None))}  # type: ignore[arg-type]
    facts |= {"base": base.sha256, "plateau": vars(progress.plateau)}
    pieces = {name: x for name, x in arrays.items() if isinstance(x, Piece)}
    facts["axes"] = {name: x.axis for name, x in pieces.items()}
    arrays |= {name: x.values for name, x in pieces.items()}
    arrays = jax.tree.map(np.asarray, arrays)  # Orbax would give scalars back as Python numbers
    with _archive(file, scratch) as (archive, beside):
        folder = beside / "orbax"
        parts = ocp.args.Composite(
            arrays=ocp.args.PyTreeSave(arrays), position=ocp.args.JsonSave(facts)
        )
        try:
            _checkpointer().save(folder, parts)
        except ValueError as error:  # how TensorStore reports a failed write
            if code := next((x for x in DISK_FULL if os.strerror(x) in str(error)), None):
                raise OSError(code, os.strerror(code)) from error
            raise
        for part in sorted(folder.rglob("*")):
            archive.write(part, part.relative_to(folder))


def save_shards(file: Path, checkpoint: Checkpoint, scratch: Path, base: Base = NO_BASE) -> None:
    """Writes the pieces of a host other than the first, on which Orbax skips NumPy's arrays."""
    with _archive(file, scratch) as (archive, _):
        for number, (name, x) in enumerate(_arrays(checkpoint, base).items()):
            if isinstance(x, Piece):
                content = safetensors.numpy.save({name: np.ascontiguousarray(x.values)})
                archive.writestr(f"{number}.safetensors", content)


def load(files: Sequence[Path], like: TrainState, base: Base = NO_BASE) -> Checkpoint:
    """Reads a checkpoint, or its parts in order. Its arrays must be named and shaped as `like`."""
    arrays, facts = _read(file := files[0])
    parts = [arrays, *map(_read_shards, files[1:])]
    for name, axis in facts.pop("axes", {}).items():
        arrays[name] = np.concatenate([own.pop(name) for own in parts], axis)
    if (then := facts.pop("base", NO_BASE.sha256)) != base.sha256:
        raise UserError(
            f"The adapters in {file.name} belong to base weights with the hash {then[:12]}, and "
            f"those of model.pretrained now have {base.sha256[:12]}. Put the original back."
        )
    wanted = base.taken_from({"state": like, "best": facts["best"] and like.weights})
    shapes = {name: x.shape for name, x in _by_name(wanted).items()}
    found = {k: x.shape for k, x in arrays.items() if not k.startswith("state.gradients.")}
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
    plateau = PlateauState(**facts.get("plateau", {}))
    return Checkpoint(tree["state"], replace(Progress(**facts), best=best, plateau=plateau))


def _read(file: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """One file's arrays by name, and its facts."""
    ocp = orbax()
    parts = ocp.args.Composite(arrays=ocp.args.PyTreeRestore(), position=ocp.args.JsonRestore())
    with _unpacked(file) as folder:
        stored = _checkpointer().restore(folder, parts)
    facts = {"validated": stored.position["step"]} | dict(stored.position)
    if facts.pop("format") > FORMAT:
        raise UserError(f"{file.name} has a newer format than {FORMAT}. Upgrade Ropeway.")
    return dict(stored.arrays), facts


def _read_shards(file: Path) -> dict[str, Any]:
    with _unpacked(file) as folder:
        return dict(ChainMap(*map(safetensors.numpy.load_file, folder.iterdir())))


@contextmanager
def _archive(file: Path, scratch: Path) -> Iterator[tuple[zipfile.ZipFile, Path]]:
    """An archive that becomes the file once it is on the disk, and a folder to work in."""
    with tempfile.TemporaryDirectory(dir=scratch, prefix=".checkpoint-") as name:
        draft = Path(name).resolve() / "draft.zip"
        with draft.open("wb") as stream:
            with zipfile.ZipFile(stream, "w") as archive:
                yield archive, draft.parent
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(file)


@contextmanager
def _unpacked(file: Path) -> Iterator[Path]:
    """A folder with the archive's files. An error while they are read means damage."""
    with tempfile.TemporaryDirectory() as folder:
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
    return _by_name(base.taken_from({"state": checkpoint.state, "best": best and best.weights}))


def _by_name(tree: Tree) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in leaves}


def _checkpointer() -> Any:
    """For this process alone. By default, Orbax would wait for a job's other hosts."""
    ocp, own = orbax(), jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=own, active_processes={own})
    registry = ocp.handlers.create_default_handler_registry(
        arrays=ocp.PyTreeCheckpointHandler(multiprocessing_options=alone),
        position=ocp.JsonCheckpointHandler(multiprocessing_options=alone),
    )
    handler = ocp.CompositeCheckpointHandler(
        composite_options=ocp.CompositeOptions(multiprocessing_options=alone),
        handler_registry=registry,
    )
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


def orbax() -> Any:
    """Returns Orbax, which is imported late, as that takes a second."""
    from orbax import checkpoint

    logging.getLogger("absl").setLevel(logging.CRITICAL)
    return checkpoint
