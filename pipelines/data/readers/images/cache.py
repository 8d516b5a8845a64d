"""A memory-mapped cache of decoded images. A file is decoded again only when it changes."""

import errno
import hashlib
import json
import math
import mmap
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import PIL

from ropeway.disk_cache import Entry, read_json
from ropeway.pipelines.data.fields import pictures
from ropeway.pipelines.data.fields.pictures import ImageFormat
from ropeway.pipelines.data.fields.values import View
from ropeway.pipelines.data.readers.files import finding
from ropeway.pipelines.reports import terminal
from ropeway.pipelines.system.hashes import sha256
from ropeway.pipelines.system.processes import usable_cores

FORMAT = 2  # part of the cache's key, so a new format starts a new cache
_FILES_PER_TASK = 32
_ROWS_MAPPED = 16  # rows mapped at once. The system may map megabytes around each row
_ANNOUNCED_FILES = 2000  # from this many files on, the user is told why there is a wait
_ENTRY = np.dtype([("stamp", "S16"), ("digest", "S32")])
Result = TypeVar("Result")


class MappedImages:
    """Decoded images in a memory-mapped file, indexed by an array of row numbers.

    The pages are released after each read, so that memory stays flat.
    """

    dtype = np.dtype(np.uint8)

    def __init__(self, file: Path, shape: tuple[int, ...], digests: np.ndarray) -> None:
        self.shape, self.known_digests, self._map = (len(digests), *shape), digests, None
        if len(digests):
            with file.open("rb") as stream:
                self._map = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)

    def __getitem__(self, rows: np.ndarray, /) -> np.ndarray:
        images = np.empty((len(rows), *self.shape[1:]), np.uint8)
        if self._map is not None:
            everything = np.frombuffer(self._map, np.uint8).reshape(self.shape)
            for start in range(0, len(rows), _ROWS_MAPPED):
                piece = slice(start, start + _ROWS_MAPPED)
                images[piece] = everything[rows[piece]]
                self._map.madvise(mmap.MADV_DONTNEED)
        return images


# The images, an `_ENTRY` for each, and the reason for each position that is unreadable.
_Stored = tuple[MappedImages, np.ndarray, dict[int, str]]


@dataclass(frozen=True, eq=False)
class Decoded:
    """The decoded images of a list of files, and the reason for each unreadable file."""

    stored: MappedImages  # the readable ones
    is_read: np.ndarray  # a mask [files] of those
    unreadable: dict[str, str]

    @property
    def images(self) -> View:
        """An array with a row for each file. Those of unreadable files must not be used."""
        return View(self.stored, rows=np.cumsum(self.is_read) - 1)


def survey(paths: Sequence[str], cache_name: str) -> tuple[tuple[int, int] | None, bool]:
    """Returns the size that all the images have, if there is one, and whether all are grey."""

    def summary() -> tuple[object, bool]:
        headers = set(filter(None, _in_parallel(pictures.describe, paths)))
        sizes = {header[:2] for header in headers}
        return sizes.pop() if len(sizes) == 1 else None, all(header[2] for header in headers)

    size, is_grey = _entry([cache_name, "survey"], _stamps(paths)).fetch_json(summary)
    return size and tuple(size), is_grey


def inspect_files(
    paths: Sequence[str], inspect: Callable[[str], object], key: Sequence[object]
) -> list[Any]:
    """Returns the result of `inspect` for each file, or a string that says why it is unreadable.

    The results are cached as JSON, so tuples come back as lists. `key` identifies the list of files
    and the inspection. Only files that have changed are inspected again.
    """

    def inspect_or_reason(path: str) -> object:
        try:
            return inspect(path)
        except pictures.Unreadable as error:
            return str(error)

    def findings() -> dict[str, object]:
        known = entry.find_earlier(read_json) or {}
        new = {name: path for name, path in zip(names, paths, strict=True) if name not in known}
        if len(new) >= _ANNOUNCED_FILES:
            terminal.say(f"Checking {len(new):,} files, once.")
        known.update(zip(new, _in_parallel(inspect_or_reason, list(new.values())), strict=True))
        return {name: known[name] for name in names}

    stamps = _stamps(paths)
    entry, names = _entry(key, stamps), [stamp.hex() for stamp in stamps.tolist()]
    found = entry.fetch_json(findings)
    return [found[name] for name in names]


def decode_images(paths: Sequence[str], image_format: ImageFormat, cache_name: str) -> Decoded:
    """Decodes image files into one format, through the cache that `cache_name` identifies."""
    shape = image_format.height, image_format.width, image_format.channels
    stated = {name: x for name, x in asdict(image_format).items() if x is not None}
    return decode_cached(
        paths, lambda i: pictures.decode(paths[i], image_format), shape, [cache_name, stated]
    )


def decode_cached(
    paths: Sequence[str],
    decode: Callable[[int], np.ndarray],
    shape: tuple[int, ...],
    key: Sequence[object],
    details: Sequence[object] = (),
) -> Decoded:
    """Returns the uint8 array of `shape` that `decode` gives for each position in `paths`.

    `key` identifies the list of files and how they are decoded. Unchanged files are copied from the
    previous cache with that key, which is then removed. `details` holds, for each file, anything
    else that its array depends on.
    """
    stamps = _stamps(paths, details)
    entry, read = _entry(key, stamps), partial(_open, shape=shape)
    images, _, failures = entry.fetch(
        lambda folder: _write(folder, decode, stamps, shape, entry.find_earlier(read)), read
    )
    is_read = ~np.isin(np.arange(len(paths)), list(failures))
    return Decoded(images, is_read, {paths[k]: why for k, why in failures.items()})


def _write(
    folder: Path,
    decode: Callable[[int], np.ndarray],
    stamps: np.ndarray,
    shape: tuple[int, ...],
    earlier: _Stored | None,
) -> None:
    """Writes each image into `folder`, and decodes only those that the `earlier` cache lacks."""
    old_images, old_entries, _ = earlier or (None, np.empty(0, _ENTRY), {})
    old_rows = {stamp: row for row, stamp in enumerate(old_entries["stamp"].tolist())}
    needed = len(stamps) * math.prod(shape)
    if needed > shutil.disk_usage(folder).free:
        size = f"{math.ceil(needed / 2**20):,} MiB"
        raise OSError(errno.ENOSPC, f"the decoded images need {size} at this dataset.image_size")
    if len(stamps) - len(old_rows) >= _ANNOUNCED_FILES:
        terminal.say(f"Decoding {len(stamps) - len(old_rows):,} images into the cache, once.")

    def image_at(position: int) -> np.ndarray | str:
        if old_images and (row := old_rows.get(bytes(stamps[position]))) is not None:
            return old_images[np.array([row])][0]
        try:
            return decode(position)
        except pictures.Unreadable as error:
            return str(error)

    entries, failures = np.zeros(len(stamps), _ENTRY), {}
    with (folder / "images").open("wb") as stream:
        for position, image in enumerate(_in_parallel(image_at, range(len(stamps)))):
            if isinstance(image, str):
                failures[position] = image
            else:
                stream.write(image.tobytes())
                entries[position] = stamps[position], hashlib.sha256(image.tobytes()).digest()
    # np.save would report a full disk without its error number.
    (folder / "entries").write_bytes(np.delete(entries, list(failures)).tobytes())
    (folder / "unreadable.json").write_text(json.dumps(failures))


def _open(folder: Path, shape: tuple[int, ...]) -> _Stored:
    entries = np.fromfile(folder / "entries", _ENTRY)
    failures = json.loads((folder / "unreadable.json").read_text())
    images = MappedImages(folder / "images", shape, entries["digest"])
    return images, entries, {int(position): why for position, why in failures.items()}


def _entry(key: Sequence[object], stamps: np.ndarray) -> Entry:
    return Entry("images", json.dumps([FORMAT, PIL.__version__, *key]), sha256(stamps.tobytes()))


def _stamps(paths: Sequence[str], details: Sequence[object] = ()) -> np.ndarray:
    """Returns 16 bytes for each file, which change with the file and with its detail."""

    def stamp(path: str, *detail: object) -> bytes:
        return hashlib.sha256(ascii((path, finding.stamp(path), *detail)).encode()).digest()[:16]

    stamps = map(stamp, paths, details) if details else map(stamp, paths)
    return np.fromiter(stamps, "S16", len(paths))


def _in_parallel(function: Callable[..., Result], items: Sequence[object]) -> Iterator[Result]:
    """Yields `function` of each item, in order, and holds only a few results at once.

    Threads are enough, because Pillow releases the GIL while it decodes.
    """

    def task(offset: int) -> list[Result]:
        return list(map(function, items[offset : offset + _FILES_PER_TASK]))

    workers, offsets = usable_cores(), range(0, len(items), _FILES_PER_TASK)
    with ThreadPoolExecutor(workers) as pool:
        for start in range(0, len(offsets), 4 * workers):
            for results in pool.map(task, offsets[start : start + 4 * workers]):
                yield from results
