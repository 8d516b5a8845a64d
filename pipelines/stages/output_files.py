"""Writing predictions to `pipeline.output`, without replacing anything that a user made.

A hidden record beside the files holds the hash of each one that Ropeway wrote.
"""

import hashlib
import json
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ropeway.errors import RunFailed, UserError
from ropeway.pipelines.system.files import copy_whole, write_whole

TABLE = "predictions.csv"
_RECORD = ".ropeway"


@dataclass(frozen=True)
class _Place:
    """A folder of predictions, or with `only` a single file in a folder of the user's."""

    folder: Path
    only: str = ""

    @property
    def record(self) -> Path:
        return self.folder / (f".{self.only}{_RECORD}" if self.only else _RECORD)

    @cached_property
    def names(self) -> set[str]:
        """The files that are there."""
        if self.only:
            return {self.only} if os.path.lexists(self.folder / self.only) else set()
        return names_under(self.folder)

    @cached_property
    def unchanged(self) -> dict[str, str]:
        """The hash of each file that Ropeway wrote and nobody has changed."""
        with suppress(OSError, ValueError, TypeError):  # without a record, all is the user's
            written = {(name, sha256) for name, sha256 in json.loads(self.record.read_bytes())}
            recorded = self.names & {name for name, _ in written}
            return dict(written & {(name, _sha256(self.folder / name)) for name in recorded})
        return {}

    def write(self, sources: Mapping[str, Path], stale: Collection[str]) -> None:
        new = [(name, _sha256(file)) for name, file in sources.items()]
        self.folder.mkdir(exist_ok=True)
        # The record comes first, so that a command that is killed leaves no file unaccounted for.
        write_whole(self.record, json.dumps([*self.unchanged.items(), *new]))
        for name, file in sources.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            copy_whole(file, self.folder / name)
        for name in stale:
            (self.folder / name).unlink(missing_ok=True)
        write_whole(self.record, json.dumps(new))


@dataclass(frozen=True)
class Output:
    """The table or the folder that `pipeline.output` names. It never replaces one of `inputs`.

    Files beside the table, such as masks, go into a folder with the table's name less its suffix.
    """

    given: str
    overwrite: bool
    inputs: Sequence[Path]
    table: str = TABLE  # the table's name in a folder

    @cached_property
    def path(self) -> Path:
        return Path(self.given).expanduser().resolve()

    @property
    def _is_folder(self) -> bool:
        return self.given.endswith("/") or self.path.is_dir()

    @property
    def folder(self) -> Path:
        return self.path if self._is_folder else self.path.with_suffix("")

    def check(self, others: Collection[str]) -> None:
        """Raises `UserError` unless the table may be written, with these other files."""
        for place, names in self._places(others):
            self._check(place, names)

    def write(self, table: Path, folder: Path) -> Path:
        """Copies a table and any files in `folder`, and returns the path of the table's copy.

        Earlier predictions that these do not replace are deleted, unless they were changed.
        """
        others = {name: folder / name for name in names_under(folder)}
        places = list(self._places(others))
        try:
            for place, names in places:  # again, as the work may have taken hours
                self._check(place, names)
            for place, names in places:
                stale = [x for x in place.unchanged.keys() - names if not self._is_input(place, x)]
                sources = {name: table if place.only else others.get(name, table) for name in names}
                place.write(sources, stale)
        except UserError as error:
            raise RunFailed(f"{error} The predictions are in {table.parent}") from error
        except OSError as error:
            raise RunFailed(
                f"pipeline.output={self.path} cannot be written: {error.strerror}. "
                f"The predictions are in {table.parent}"
            ) from error
        return self.path / self.table if self.path.is_dir() else self.path

    def _places(self, others: Collection[str]) -> Iterator[tuple[_Place, set[str]]]:
        """Yields each place that is written to, with the names of its new files."""
        is_folder = self._is_folder or (others and not self.path.suffix)
        if is_folder or others:
            yield _Place(self.folder), {self.table, *others}
        if not is_folder:
            yield _Place(self.path.parent, self.path.name), {self.path.name}

    def _check(self, place: _Place, names: set[str]) -> None:
        setting, folder = f"pipeline.output={self.path}", place.folder
        nearest = folder if place.only or os.path.lexists(folder) else folder.parent
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise UserError(
                f"{setting} cannot be written, as {nearest} is not a writable folder. "
                "Choose another path."
            )
        replaced = sorted(name for name in names if os.path.lexists(folder / name))
        for name in replaced:
            if self._is_input(place, name):
                raise UserError(
                    f"{setting} would replace the input {folder / name}. Choose another path."
                )
            if not (folder / name).is_file():
                raise UserError(f"{setting}: {folder / name} is not a file. Choose another path.")
        if self.overwrite:
            return
        fix = "Choose another path, or add pipeline.overwrite=true."
        if theirs := [name for name in replaced if name not in place.unchanged]:
            more = f" and {len(theirs) - 1:,} more" if theirs[1:] else ""
            raise UserError(
                f"{setting} would replace {folder / theirs[0]}{more}, which Ropeway did not write "
                f"or someone has changed. {fix}"
            )
        # Predicted masks among drawn ones could not be told apart later.
        if any(not name.startswith(".") for name in place.names) and not place.record.exists():
            raise UserError(f"{setting} would write into {folder}, which holds other files. {fix}")

    def _is_input(self, place: _Place, name: str) -> bool:
        return _identity(place.folder / name) in self._input_identities

    @cached_property
    def _input_identities(self) -> set[tuple[int, int]]:
        return set(filter(None, map(_identity, self.inputs)))


def names_under(folder: Path) -> set[str]:
    """Returns the path of each file below a folder, relative to it."""
    return {str(file.relative_to(folder)) for file in folder.rglob("*") if not file.is_dir()}


def _identity(file: Path) -> tuple[int, int] | None:
    """Returns what a file has in common with its other names, or None if it is absent."""
    with suppress(OSError):
        return (facts := file.stat()).st_dev, facts.st_ino
    return None


def _sha256(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
