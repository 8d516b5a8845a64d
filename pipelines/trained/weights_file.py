"""A trained model on disk: one safetensors file, whose header says how to use and to check it.

Two files may lie beside it. One has the frozen weights under adapters, and the other the hashes of
the examples, which stay out of the served model.
"""

import json
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from pydantic import TypeAdapter

from ropeway.conf.credentials import redacted, restored
from ropeway.errors import UserError
from ropeway.pipelines.data.seen import Seen
from ropeway.pipelines.migrations import weights as migrations
from ropeway.pipelines.system import array_files
from ropeway.pipelines.system.hashes import digest
from ropeway.pipelines.trained.base import sha256
from ropeway.pipelines.trained.blueprint import Blueprint
from ropeway.pipelines.trained.model import Trained
from ropeway.pipelines.trained.probe import Probe
from ropeway.pipelines.training.state import Arrays, Weights

FILE_NAME, BASE_FILE, SEEN_FILE = "weights.safetensors", "base.safetensors", "seen.safetensors"
FORMAT = 5
HEADER_KEY = "ropeway"
_SETTINGS = ("model", "task")  # the parts of a blueprint that may hold a secret

Files = Callable[[str], AbstractContextManager[Path]]  # gives the path of a file, by its name


@dataclass(frozen=True)
class _Header:
    format: int
    blueprint: Blueprint
    probe: Probe | None
    data: str | None  # as in `Seen`
    sha256: dict[str, str]  # of the arrays in each file, by its name


_HEADER = TypeAdapter(_Header)


def save(trained: Trained, files: Files) -> dict[str, str]:
    """Writes a trained model's files, and returns the tags by which a run vouches for them."""
    own = {name: x for name, x in trained.arrays.items() if name not in trained.base_names}
    beside: dict[str, Arrays] = {}
    if trained.blueprint.lora:
        beside[BASE_FILE] = trained.base.weights.arrays
    if trained.seen:
        beside[SEEN_FILE] = dict(trained.seen.keys)
    hashes = {name: _hash(arrays) for name, arrays in (beside | {FILE_NAME: own}).items()}
    data = trained.seen.data if trained.seen else None
    header = _Header(FORMAT, trained.blueprint, trained.probe, data, hashes)
    fields = _HEADER.dump_python(header, mode="json")
    fields["blueprint"] |= {name: redacted(fields["blueprint"][name]) for name in _SETTINGS}
    for name, arrays in beside.items():
        with files(name) as file:
            _write(file, arrays, {key: _narrowest(x) for key, x in arrays.items()})
    with files(FILE_NAME) as file:
        _write(file, own, own, {HEADER_KEY: (text := json.dumps(fields))})
    tags = {"weights.sha256": trained.sha256, "weights.header_sha256": digest(text)}
    return tags | ({"weights.base_sha256": hashes[BASE_FILE]} if BASE_FILE in hashes else {})


def read(files: Files, origin: str, tags: dict[str, str] | None = None) -> Trained:
    """Reads a trained model, and refuses it if any of its files has changed.

    `tags` are those of its run, if it has one. Without them, it may have no record of its examples.
    """
    with files(FILE_NAME) as file:
        try:
            with safetensors.safe_open(file, "numpy") as stored:
                fields = json.loads(text := (stored.metadata() or {})[HEADER_KEY])
            own = array_files.read(file)
        except (safetensors.SafetensorError, KeyError, ValueError) as error:
            raise _changed(FILE_NAME, origin) from error
    if fields["format"] > FORMAT:
        raise UserError(f"{FILE_NAME} of {origin} has format {fields['format']}. Upgrade Ropeway.")
    if digest(text) != (tags or {}).get("weights.header_sha256", digest(text)):
        raise _changed(FILE_NAME, origin)
    fields = migrations.header(fields, tags or {})
    fields["blueprint"] |= {name: restored(fields["blueprint"][name]) for name in _SETTINGS}
    header = _HEADER.validate_python(fields)
    base = _beside(files, BASE_FILE, header, origin) if BASE_FILE in header.sha256 else {}
    keys: Arrays = {}
    if SEEN_FILE in header.sha256:
        with nullcontext() if tags else suppress(UserError):
            keys = _beside(files, SEEN_FILE, header, origin)
    seen = Seen(header.data, keys) if header.data else None
    trained = Trained(header.blueprint, base | own, origin, frozenset(base), header.probe, seen)
    if tags:
        is_whole = trained.sha256 == tags["weights.sha256"]
    else:
        is_whole = FILE_NAME not in header.sha256 or header.sha256[FILE_NAME] == _hash(own)
    if not is_whole:
        raise _changed(FILE_NAME, origin)
    return trained


def beside(file: Path) -> Files:
    """Returns the files of a weights file on this machine, which may have been renamed."""
    return lambda name: nullcontext(file if name == FILE_NAME else file.with_name(name))


def _beside(files: Files, name: str, header: _Header, origin: str) -> Arrays:
    def as_held(x: np.ndarray) -> np.ndarray:
        is_held_so = x.ndim > 1 and x.dtype.name == header.blueprint.base_dtype
        return x.astype(np.float32) if x.dtype == jnp.bfloat16 and not is_held_so else x

    arrays = None
    with suppress(OSError, safetensors.SafetensorError), files(name) as file:
        arrays = {key: as_held(x) for key, x in array_files.read(file).items()}
    if arrays is None or _hash(arrays) != header.sha256[name]:
        raise UserError(
            f"{FILE_NAME} of {origin} needs the {name} with the hash {header.sha256[name][:12]}, "
            "which is absent, damaged or another. Put its run's own beside it."
        )
    return arrays


def _changed(name: str, origin: str) -> UserError:
    return UserError(
        f"{name} of {origin} is damaged, or was changed after it was saved. "
        "Put the original back, or train the model again."
    )


def _hash(arrays: Arrays) -> str:
    return sha256(Weights(arrays, {}))


def _narrowest(x: np.ndarray) -> jax.ShapeDtypeStruct | np.ndarray:
    """Returns the shape and type to store an array in, which is bfloat16 if that loses no bit."""
    is_narrow = x.dtype == np.float32 and not (x.view(np.uint32) & 0xFFFF).any()
    return jax.ShapeDtypeStruct(x.shape, jnp.bfloat16) if is_narrow else x


def _write(
    file: Path, arrays: Arrays, shapes: Arrays, metadata: dict[str, str] | None = None
) -> None:
    file.unlink(missing_ok=True)  # an existing file may be hard-linked into a served model
    with file.open("wb") as stream:
        array_files.write(stream, shapes, arrays.values(), metadata)
