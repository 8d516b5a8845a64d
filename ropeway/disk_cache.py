"""The cache on disk, for what Ropeway can make again.

An entry is the folder KIND/KEY/VERSION. It gets that name only once it is complete, and it is read
only if each of its files still has the checksum that it was written with.
"""

import functools
import hashlib
import json
import logging
import os
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

import platformdirs
from filelock import FileLock

from ropeway.errors import DISK_FULL, UserError

Kind = Literal["xla", "images", "text", "native", "ascend", "rivals", "pytorch"]
Value = TypeVar("Value")
NAME_PATTERN = "[0-9a-f]{24}"  # of a key's folder, and of a version's
_CHECKSUMS, _JSON = ".checksums", "value.json"
_BLOCK_BYTES = 2**20
_logger = logging.getLogger(__name__)


def cache_folder(name: str) -> Path:
    """Returns the path of a folder in `ROPEWAY_CACHE`, or else in the user's cache folder."""
    root = os.environ.get("ROPEWAY_CACHE") or platformdirs.user_cache_dir("ropeway")
    return Path(root).expanduser().resolve() / name


def unwritable(folder: Path, error: OSError, variable: str = "ROPEWAY_CACHE") -> UserError:
    """Returns the error for a cache that cannot be done without. `variable` chooses its folder."""
    return UserError(
        f"The cache {folder} cannot be written: {error.strerror or 'Permission denied'}. "
        f"Set {variable} to a writable folder with enough room."
    )


@dataclass(frozen=True)
class Entry:
    """Some files in the cache. `key` says what they are, and `version` what they were made from.

    Both count by their `repr`. Writing one version removes the key's others.
    """

    kind: Kind
    key: object
    version: object = None

    @functools.cached_property
    def _folder(self) -> Path:
        return cache_folder(self.kind) / _name(self.key) / _name(self.version)

    def fetch(
        self, write: Callable[[Path], object], read: Callable[[Path], Value], *, again: bool = False
    ) -> Value:
        """Returns what `read` makes of the files, which `write` first puts into a folder if needed.

        `read` must open or map all that it needs, as the folder may be gone afterwards. If the
        cache cannot be written, a temporary folder stands in.
        """
        if not again and (found := self.find(read)) is not None:
            return found
        try:
            with self._locked():
                # The ranks of a launcher, and the workers of a sweep, all ask at once.
                if not again and (found := self.find(read)) is not None:
                    return found
                if not again and self._folder.exists():
                    _logger.info(f"The cache in {self._folder} is damaged, and is made again.")
                self._replace(write)
                return read(self._folder)
        except _Unwritable as failure:
            with ExitStack() as stack:
                try:
                    with _writing():
                        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                    with _writing(only=DISK_FULL):
                        write(folder)
                except _Unwritable:
                    raise unwritable(cache_folder(""), failure.error) from failure.error
                _warn_once(cache_folder(""), failure.error.strerror)
                return read(folder)

    def fetch_json(self, make: Callable[[], object], *, again: bool = False) -> Any:
        """Returns the value that `make` gives, as it comes back from JSON."""
        text = functools.cache(lambda: json.dumps(make()))  # made once, even if a write fails
        return self.fetch(lambda x: (x / _JSON).write_text(text()), read_json, again=again)

    def find(self, read: Callable[[Path], Value]) -> Value | None:
        """Returns what `read` makes of the files, or None if they are absent or damaged."""
        return _checked(self._folder, read)

    def find_earlier(self, read: Callable[[Path], Value]) -> Value | None:
        """Returns what `read` makes of another version's files, from which `write` may copy."""
        with suppress(OSError):
            for folder in self._folder.parent.glob("[0-9a-f]*"):
                if folder != self._folder:
                    return _checked(folder, read)
        return None

    def store(self, write: Callable[[Path], object]) -> None:
        """Keeps the files that `write` puts into a folder, if the cache can be written."""
        try:
            with self._locked():
                self._replace(write)
        except _Unwritable as failure:
            _warn_once(cache_folder(""), failure.error.strerror)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with _writing():
            self._folder.parent.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self._folder.with_name(".lock")).acquire()
        with lock:
            yield

    def _replace(self, write: Callable[[Path], object]) -> None:
        draft = self._folder.with_name(".draft")
        shutil.rmtree(draft, ignore_errors=True)  # left by a process that was killed
        try:
            with _writing():
                draft.mkdir()
            with _writing(only=DISK_FULL):  # any other error is about what `write` reads
                write(draft)
            with _writing():
                (draft / _CHECKSUMS).write_bytes(_checksums(draft))
                for old in list(draft.parent.glob("[0-9a-f]*")):
                    shutil.rmtree(old)  # a process that maps its files keeps them
                draft.replace(self._folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def read_json(folder: Path) -> Any:
    """Returns the value in the folder of an entry that `fetch_json` wrote."""
    return json.loads((folder / _JSON).read_bytes())


class _Unwritable(Exception):
    """The error for a folder that takes no more files, as opposed to a fault in making them."""

    def __init__(self, error: OSError) -> None:
        self.error = error


@contextmanager
def _writing(only: tuple[int, ...] = ()) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if only and error.errno not in only:
            raise
        raise _Unwritable(error) from error


@functools.cache
def _warn_once(folder: Path, cause: str | None) -> None:
    _logger.warning(
        f"The cache {folder} cannot be written: {cause}. What it lacks is made again for each "
        "command. Set ROPEWAY_CACHE to a writable folder with enough room."
    )


def _name(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:24]


def _checked(folder: Path, read: Callable[[Path], Value]) -> Value | None:
    # No lock is taken, so a read-only cache serves too. A writer may remove the folder meanwhile.
    with suppress(OSError):
        if (folder / _CHECKSUMS).read_bytes() == _checksums(folder):
            return read(folder)
    return None


def _checksums(folder: Path) -> bytes:
    """Lists each file's name, size and CRC-32, which is about three times as fast as SHA-256."""
    found = []
    for file in sorted(folder.glob("[!.]*")):
        checksum = 0
        with file.open("rb") as stream:
            while block := stream.read(_BLOCK_BYTES):
                checksum = zlib.crc32(block, checksum)
            found.append((file.name, stream.tell(), checksum))
    return json.dumps(found).encode()
