"""Checkpoints: all that training needs to resume, as a safetensors file and JSON in a zip archive.

The archive is one atomic write and one upload, with a checksum for every file in it. The arrays are
stored by name, so the format does not depend on the device, the device count or the sharding. If
hosts hold different shards, each writes such an archive with its pieces of the arrays.
"""

import json
import os
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ropeway.devices.sharding.layout import LocalShards
from ropeway.devices.target import Tree
from ropeway.errors import DISK_FULL, UserError
from ropeway.pipelines.migrations import checkpoints as migrations
from ropeway.pipelines.system import array_files
from ropeway.pipelines.trained.base import NO_BASE, Base
from ropeway.pipelines.training.loop import Progress
from ropeway.pipelines.training.rules import Best, PlateauState
from ropeway.pipelines.training.state import Arrays, TrainState

FORMAT = 6
FOLDER = "checkpoints"
_ARRAYS, _POSITION = "arrays.safetensors", "position.json"


@dataclass(frozen=True)
class Checkpoint:
    """A run's state and progress between two steps."""

    state: TrainState
    progress: Progress


@dataclass(frozen=True, kw_only=True)
class _Position:
    """What position.json holds: the loop's `Progress`, and how to read the arrays."""

    format: int
    base: str  # the hash of the frozen weights, which are left out
    axes: dict[str, int]  # along which each sharded array is cut among the hosts
    step: int
    validated: int
    best: dict[str, Any] | None  # a `Best`, whose weights are among the arrays
    plateau: dict[str, Any]  # a `PlateauState`
    unlogged: list[dict[str, float]] = field(default_factory=list)
    stopped: bool = False


class Damaged(Exception):
    """The error for a checkpoint that cannot be read completely."""


def file_name(step: int) -> str:
    """Returns the name of the artifact that holds a step's checkpoint."""
    return f"{FOLDER}/step_{step:010}.zip"


def save(file: Path, checkpoint: Checkpoint, scratch: Path, base: Base = NO_BASE) -> None:
    """Writes a checkpoint atomically. `scratch` is a folder on the same file system as `file`."""
    progress, best = checkpoint.progress, checkpoint.progress.best
    state = checkpoint.state._replace(teachers=None)
    arrays = _by_name(base.removed_from({"state": state, "best": best and best.weights}))
    pieces = {name: x for name, x in arrays.items() if isinstance(x, LocalShards)}
    position = _Position(
        format=FORMAT,
        base=base.sha256,
        axes={name: x.axis for name, x in pieces.items()},
        step=progress.step,
        validated=progress.validated,
        best=vars(best) | {"weights": None} if best else None,
        plateau=asdict(progress.plateau),
        unlogged=progress.unlogged,
        stopped=progress.stopped,
    )
    arrays |= {name: x.values for name, x in pieces.items()}
    with TemporaryDirectory(dir=scratch, prefix=".checkpoint-") as folder:
        with (draft := Path(folder, "draft.zip")).open("wb") as stream:
            with zipfile.ZipFile(stream, "w") as archive:
                archive.writestr(_POSITION, json.dumps(asdict(position)))
                with archive.open(_ARRAYS, "w", force_zip64=True) as member:
                    array_files.write(member, arrays)
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(file)


def load(files: Sequence[Path], like: TrainState, base: Base = NO_BASE) -> Checkpoint:
    """Reads a checkpoint from its file, or from each host's file in the order of their shards.

    The arrays must have the same names and shapes as those of `like`.
    """
    arrays, position = _read(file := files[0])
    arrays |= _joined([arrays, *map(_read_shards, files[1:])], position.axes)
    if position.base != base.sha256:
        raise UserError(
            f"The adapters in {file.name} belong to base weights with the hash "
            f"{position.base[:12]}, and those of model.pretrained now have {base.sha256[:12]}. "
            "Put the original back."
        )
    best_weights = like.weights if position.best else None
    wanted = base.removed_from({"state": like._replace(teachers=None), "best": best_weights})
    shapes = {name: x.shape for name, x in _by_name(wanted).items()}
    found = {k: x.shape for k, x in arrays.items()}
    if misfits := [name for name in shapes | found if shapes.get(name) != found.get(name)]:
        raise UserError(
            f"{file.name} does not fit the model and optimizer as they are now: {misfits[0]} is "
            f"{found.get(misfits[0], 'absent')} there and {shapes.get(misfits[0], 'absent')} here. "
            "Use the code that the run recorded."
        )
    leaves = [np.asarray(arrays[name]) for name in shapes]
    tree = base.added_to(jax.tree.unflatten(jax.tree.structure(wanted), leaves))
    progress = Progress(
        step=position.step,
        best=Best(**position.best | {"weights": tree["best"]}) if position.best else None,
        unlogged=position.unlogged,
        stopped=position.stopped,
        validated=position.validated,
        plateau=PlateauState(**position.plateau),
    )
    return Checkpoint(tree["state"], progress)


def _read(file: Path) -> tuple[Arrays, _Position]:
    """Returns one archive's arrays by name, and the JSON values stored beside them."""
    with _unpacked(file) as folder:
        if (folder / _POSITION).exists():
            facts = json.loads((folder / _POSITION).read_bytes())
            arrays = array_files.read(folder / _ARRAYS) if facts["format"] <= FORMAT else {}
        else:
            arrays, facts = migrations.from_orbax(folder, NO_BASE.sha256)
    if facts["format"] > FORMAT:
        raise UserError(f"{file.name} has a newer format than {FORMAT}. Upgrade Ropeway.")
    return arrays, _Position(**facts)


def _read_shards(file: Path) -> Arrays:
    with _unpacked(file) as folder:
        by_file = map(array_files.read, folder.glob("*.safetensors"))
        return {name: x for arrays in by_file for name, x in arrays.items()}


def _joined(by_host: list[Arrays], axes: dict[str, int]) -> Arrays:
    """Returns the sharded arrays whole, which are in memory only one at a time."""
    pieces = {name: [arrays[name] for arrays in by_host] for name in sorted(axes)}
    shapes = {
        k: jax.eval_shape(partial(jnp.concatenate, axis=axes[k]), x) for k, x in pieces.items()
    }
    wholes = (np.concatenate(x, axes[name]) for name, x in pieces.items())
    return array_files.Staging(Path(gettempdir())).kept(shapes, wholes)


@contextmanager
def _unpacked(file: Path) -> Iterator[Path]:
    """Yields a folder with the archive's files. An error inside the block becomes `Damaged`."""
    with TemporaryDirectory() as folder:
        try:
            with zipfile.ZipFile(file) as archive:
                archive.extractall(folder)
            yield Path(folder)
        except Exception as error:  # zipfile and each reader of arrays have several kinds
            if isinstance(error, OSError) and error.errno in DISK_FULL:
                raise UserError(
                    f"There is no room to unpack {file.name} in {folder}. "
                    "Set TMPDIR to a larger disk."
                ) from error
            raise Damaged(str(error).partition("\n")[0][:200]) from error


def _by_name(tree: Tree) -> Arrays:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in leaves}
