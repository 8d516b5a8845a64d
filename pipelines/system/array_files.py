"""Arrays in safetensors files, written one at a time and mapped instead of read.

A mapped array takes memory only while the system has some to spare, so a model or a training state
can be larger than the host's memory.
"""

import itertools
import json
import math
import mmap
import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from numpy.typing import ArrayLike

from ropeway.errors import UserError

LEAST_MAPPED = 2**26  # bytes. Anything smaller is simply held in memory
GROUP_BYTES = 2**30  # of arrays that are computed together
_CODES = {
    **{
        f"{kind}{bits}": f"{kind[0].upper()}{bits}"
        for kind in ("int", "uint")
        for bits in (8, 16, 32, 64)
    },
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{"bool": "BOOL", "bfloat16": "BF16", "complex64": "C64"},
    **{"float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2"},
}
_TYPES = {code: jnp.dtype(name) for name, code in _CODES.items()}


class Shaped(Protocol):
    """An array, or a description of one."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...


class _Map(mmap.mmap):
    """A mapped file, which can tell whether something has written to it since."""

    def watch(self, stream: IO[bytes]) -> None:
        self.name, self._descriptor = stream.name, os.dup(stream.fileno())
        self._written = os.fstat(self._descriptor).st_mtime_ns
        weakref.finalize(self, os.close, self._descriptor)

    @property
    def has_changed(self) -> bool:
        return os.fstat(self._descriptor).st_mtime_ns != self._written


_maps = weakref.WeakSet[_Map]()


def write(
    stream: IO[bytes],
    shapes: Mapping[str, Shaped],
    arrays: Iterable[ArrayLike] | None = None,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Writes `arrays`, in the types of `shapes`, which are the arrays themselves by default."""
    ends = [0, *itertools.accumulate(map(_size, shapes.values()))]
    header: dict[str, object] = {"__metadata__": metadata} if metadata else {}
    for (name, x), offsets in zip(shapes.items(), itertools.pairwise(ends), strict=True):
        header[name] = {"dtype": _CODES[x.dtype.name], "shape": x.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    stream.write(len(text).to_bytes(8, "little") + text)
    for like, array in zip(shapes.values(), arrays or shapes.values(), strict=True):
        stream.write(np.ascontiguousarray(array, like.dtype).reshape(-1).view(np.uint8).data)
        release()


def read(file: Path) -> dict[str, np.ndarray]:
    """Returns a file's arrays, which are read-only. It raises `SafetensorError` for a bad file."""
    with safetensors.safe_open(file, "numpy"), file.open("rb") as stream:
        return _arrays_in(stream)


def require_unchanged(arrays: Iterable[object]) -> None:
    """Refuses mapped arrays whose file has been overwritten, as their values are then lost."""
    for x in arrays:
        while isinstance(x, np.ndarray):
            x = x.base
        if isinstance(x, _Map) and x.has_changed:
            raise UserError(
                f"{x.name} was overwritten while it was in use. Put the original back, and resume."
            )


def release() -> None:
    """Gives the pages of all mapped arrays back to the system. They are read again when needed."""
    for each in [*_maps]:
        each.madvise(mmap.MADV_DONTNEED)


@dataclass(frozen=True)
class Staging:
    """Where the host keeps its copies of a state: in memory, or in nameless files in a folder."""

    folder: Path | None = None

    def kept(self, shapes: Any, arrays: Iterable[Any]) -> Any:
        """Returns a tree like `shapes`, in its types, whose leaves `arrays` yields in turn."""
        leaves, structure = jax.tree.flatten(shapes)
        if not self.folder or sum(map(_size, leaves)) < LEAST_MAPPED:
            pairs = zip(leaves, arrays, strict=True)
            return jax.tree.unflatten(structure, [np.asarray(x, like.dtype) for like, x in pairs])
        with tempfile.TemporaryFile(dir=self.folder) as stream:
            write(stream, {str(n): x for n, x in enumerate(leaves)}, arrays)
            return jax.tree.unflatten(structure, _arrays_in(stream).values())

    def copied(self, tree: Any) -> Any:
        """Returns a copy on the host of arrays that may be on devices."""
        return self.kept(tree, map(np.array, jax.tree.leaves(tree)))

    def groups(self, shapes: Sequence[Shaped]) -> Iterator[range]:
        """Yields the indices of the arrays that may be in memory together."""
        ends = itertools.accumulate(map(_size, shapes))
        start, numbers = 0, (end // GROUP_BYTES if self.folder else 0 for end in ends)
        for _, group in itertools.groupby(numbers):
            yield range(start, start := start + len([*group]))


IN_MEMORY = Staging()


def _size(x: Shaped) -> int:
    return math.prod(x.shape) * x.dtype.itemsize


def _arrays_in(stream: IO[bytes]) -> dict[str, np.ndarray]:
    size = stream.seek(0, 2)
    stream.seek(0)
    content: bytes | _Map
    if size < LEAST_MAPPED:
        content = stream.read()
    else:
        _maps.add(content := _Map(stream.fileno(), 0, access=mmap.ACCESS_READ))
        content.watch(stream)
    start = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:start])
    header.pop("__metadata__", None)
    return {
        name: np.ndarray(x["shape"], _TYPES[x["dtype"]], content, start + x["data_offsets"][0])
        for name, x in header.items()
    }
