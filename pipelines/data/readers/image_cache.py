"""A memory-mapped cache of decoded images. A file is decoded again only when it changes."""

import hashlib
import json
import math
import mmap
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import Any, TypeVar

import numpy as np
import PIL
from filelock import FileLock

from ropeway.conf.folders import cache_folder
from ropeway.errors import UserError
from ropeway.pipelines import terminal
from ropeway.pipelines.data.readers import pictures
from ropeway.pipelines.data.readers.pictures import ImageFormat
from ropeway.pipelines.data.source import digest_of, sha256
from ropeway.pipelines.files import flush, write_whole
from ropeway.pipelines.processes import usable_cores

FORMAT = 1  # hashed into the folder's name, so a new format starts a new cache
_FILES_PER_TASK = 32
_ROWS_MAPPED = 16  # rows mapped at once. The system may map megabytes around each row
_ROWS_CHECKED = 16
_ANNOUNCED_FILES = 2000  # from this many files on, the user is told why there is a wait
_ENTRY = np.dtype([("stamp", "S16"), ("digest", "S32")])
Result = TypeVar("Result")


class MappedImages:
    """Decoded images in a memory-mapped file, indexed by an array of row numbers.

    The pages are released after each read, so that memory stays flat.
    """

    dtype = np.dtype(np.uint8)

    def __init__(self, file: Path, shape: tuple[int, ...]) -> None:
        self.shape, self._map = shape, None
        if shape[0]:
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


@dataclass(frozen=True, eq=False)
class Decoded:
    """The decoded images of a list of files, and the reason for each unreadable file."""

    inputs: MappedImages
    digests: np.ndarray
    readable: list[int]  # the positions of the readable files
    unreadable: dict[str, str]


def survey(paths: Sequence[str], cache_name: str) -> tuple[tuple[int, int] | None, bool]:
    """Returns the size that all the images have, if there is one, and whether all are grey."""
    folder, stamp = _folder([cache_name, "survey"]), sha256(_stamps(paths).tobytes())
    with FileLock(folder / "lock"):
        if not isinstance(_read_json(file := folder / f"{stamp}.json"), list):
            headers = set(filter(None, _in_parallel(pictures.describe, paths)))
            sizes = {header[:2] for header in headers}
            for old in folder.glob("*.json"):
                old.unlink()
            summary = sizes.pop() if len(sizes) == 1 else None, all(header[2] for header in headers)
            write_whole(file, json.dumps(summary))
        size, is_grey = json.loads(file.read_text())
    return size and tuple(size), is_grey


def inspect_files(
    paths: Sequence[str], inspect: Callable[[str], Any], key: Sequence[object]
) -> list[Any]:
    """Returns the result of `inspect` for each file, or a string that says why it is unreadable.

    The results are cached as JSON, so tuples come back as lists. `key` identifies the list of files
    and the inspection. Only files that have changed are inspected again.
    """

    def inspect_or_reason(path: str) -> Any:
        try:
            return json.loads(json.dumps(inspect(path)))
        except pictures.Unreadable as error:
            return str(error)

    folder, stamps = _folder(key), [stamp.hex() for stamp in _stamps(paths).tolist()]
    with FileLock(folder / "lock"):
        file = folder / "findings.json"
        known = found if isinstance(found := _read_json(file), dict) else {}
        new = {stamp: path for stamp, path in zip(stamps, paths, strict=True) if stamp not in known}
        if len(new) >= _ANNOUNCED_FILES:
            terminal.say(f"Checking {len(new):,} files, once.")
        if new:
            known.update(zip(new, _in_parallel(inspect_or_reason, list(new.values())), strict=True))
            with _writing_to(folder):
                write_whole(file, json.dumps({x: known[x] for x in stamps}))
    return [known[stamp] for stamp in stamps]


def decode_images(paths: Sequence[str], image_format: ImageFormat, cache_name: str) -> Decoded:
    """Decodes image files into one format, through the cache that `cache_name` identifies."""
    shape = image_format.height, image_format.width, image_format.channels
    stated = {name: x for name, x in vars(image_format).items() if x is not None}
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
    folder, stamps = _folder(key), _stamps(paths, details)
    current = folder / sha256(stamps.tobytes())[:32]
    with FileLock(folder / "lock"):
        for old in filter(Path.is_dir, list(folder.iterdir())):
            if old.name != "draft" and not _is_intact(old, shape):
                terminal.warn(f"The image cache in {old} is damaged, and is made again.")
                shutil.rmtree(old)
        if not current.exists():
            with _writing_to(folder):
                _build(current, decode, stamps, shape)
        inputs, entries = _open(current, shape)
        failures = {
            int(k): why for k, why in json.loads((current / "unreadable.json").read_text()).items()
        }
    readable = [position for position in range(len(paths)) if position not in failures]
    return Decoded(
        inputs, entries["digest"], readable, {paths[k]: why for k, why in failures.items()}
    )


@contextmanager
def _writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        shutil.rmtree(folder / "draft", ignore_errors=True)
        raise UserError(
            f"The decoded images cannot be written to {folder}: {error.strerror}. "
            "Set ROPEWAY_CACHE to a larger disk, or lower dataset.image_size."
        ) from error


def _build(
    current: Path, decode: Callable[[int], np.ndarray], stamps: np.ndarray, shape: tuple[int, ...]
) -> None:
    """Writes a cache into a draft folder, renames that to `current`, and removes older caches."""
    draft = current.with_name("draft")
    shutil.rmtree(draft, ignore_errors=True)
    older = [path for path in current.parent.iterdir() if path.is_dir()]
    old_images, old_entries = _open(older[0], shape) if older else (None, np.empty(0, _ENTRY))
    old_rows = {stamp: row for row, stamp in enumerate(old_entries["stamp"].tolist())}
    needed = len(stamps) * math.prod(shape)
    if needed > shutil.disk_usage(current.parent).free:
        raise OSError(0, f"they need {math.ceil(needed / 2**30):,} GiB")
    if len(stamps) - len(old_rows) >= _ANNOUNCED_FILES:
        terminal.say(f"Decoding {len(stamps) - len(old_rows):,} images into the cache, once.")

    def image_at(position: int) -> np.ndarray | str:
        if old_images and (row := old_rows.get(bytes(stamps[position]))) is not None:
            return old_images[np.array([row])][0]
        try:
            return decode(position)
        except pictures.Unreadable as error:
            return str(error)

    draft.mkdir()
    entries, failures = np.zeros(len(stamps), _ENTRY), {}
    with (draft / "images").open("wb") as stream:
        for position, image in enumerate(_in_parallel(image_at, range(len(stamps)))):
            if isinstance(image, str):
                failures[position] = image
            else:
                stream.write(image.tobytes())
                entries[position] = stamps[position], digest_of(image)
        stream.flush()
        os.fsync(stream.fileno())
    np.save(draft / "entries.npy", np.delete(entries, list(failures)))
    flush(draft / "entries.npy")
    write_whole(draft / "unreadable.json", json.dumps(failures))
    draft.replace(current)
    for folder in older:
        shutil.rmtree(folder)


def _is_intact(folder: Path, shape: tuple[int, ...]) -> bool:
    """Checks the files' sizes and dates, and a sample of the images.

    Hashing every image would cost as much time as the cache saves.
    """
    try:
        images, entries = _open(folder, shape)
        files = [(folder / name).stat() for name in ("images", "entries.npy", "unreadable.json")]
        sample = np.linspace(0, len(entries) - 1, min(len(entries), _ROWS_CHECKED), dtype=int)
        digests = np.array([digest_of(image) for image in images[sample]], "S32")
        return (
            isinstance(_read_json(folder / "unreadable.json"), dict)
            and files[0].st_size == math.prod(images.shape)
            and max(file.st_mtime_ns for file in files) == files[-1].st_mtime_ns
            and np.array_equal(digests, entries["digest"][sample])
        )
    # NumPy parses a header as Python, so a damaged one can raise the last two.
    except (OSError, EOFError, ValueError, IndexError, SyntaxError, TokenError):
        return False


def _read_json(file: Path) -> Any:
    """Returns a file's JSON, or None if the file is absent or damaged."""
    try:
        return json.loads(file.read_bytes())
    except (OSError, ValueError):
        return None


def _open(folder: Path, shape: tuple[int, ...]) -> tuple[MappedImages, np.ndarray]:
    entries = np.load(folder / "entries.npy", allow_pickle=False)
    return MappedImages(folder / "images", (len(entries), *shape)), entries


def _folder(key: Sequence[object]) -> Path:
    name = sha256(json.dumps([FORMAT, PIL.__version__, *key]).encode())[:24]
    folder = cache_folder("images") / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"The cache {folder} cannot be made: {error.strerror}. Set ROPEWAY_CACHE."
        ) from error
    return folder


def _stamps(paths: Sequence[str], details: Sequence[object] = ()) -> np.ndarray:
    """Returns a stamp for each file that changes with it, even if it is copied with an old date."""

    def stamp(path: str, *detail: object) -> bytes:
        try:
            status = os.stat(path)  # noqa: PTH116 (a Path costs more than the call)
            facts: object = status.st_size, status.st_mtime_ns, status.st_ctime_ns
        except OSError:
            facts = None
        return hashlib.sha256(ascii((path, facts, *detail)).encode()).digest()[:16]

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
