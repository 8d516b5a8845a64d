"""Fetching public datasets once, checked by their published checksums at each use."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pooch
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TransferSpeedColumn

from ropeway.disk_cache import cache_folder, unwritable
from ropeway.errors import UserError
from ropeway.pipelines.reports import terminal

_TIMEOUT_SECONDS = 15


@dataclass(frozen=True)
class Download:
    """The files of a public dataset, with their mirrors and checksums."""

    name: str
    mirrors: Sequence[str]
    checksums: Mapping[str, str]  # "md5:..." by file name

    def fetch(self) -> Path:
        """Downloads the files that the cache lacks, and returns the folder that holds them all."""
        folder = cache_folder("datasets") / self.name
        pooch.get_logger().setLevel(logging.ERROR)
        for file in self.checksums:
            self._fetch_file(file, folder)
        return folder

    def _fetch_file(self, file: str, folder: Path) -> None:
        cause = ""
        for mirror in self.mirrors:
            bar = _Bar(file)
            downloader = pooch.HTTPDownloader(progressbar=bar, timeout=_TIMEOUT_SECONDS)
            try:
                pooch.retrieve(
                    mirror + file, self.checksums[file], file, folder, downloader=downloader
                )
                return
            except ValueError:
                cause = "it came with a wrong checksum"
            except OSError as error:
                # A failed request has no error number, and neither has Pooch's PermissionError.
                if error.errno or isinstance(error, PermissionError):
                    raise unwritable(folder, error) from error
                cause = f"no mirror gave it ({type(error).__name__})"
            finally:
                bar.close()
        raise UserError(
            f"dataset={self.name} needs {file}, and {cause}. Put {', '.join(self.checksums)} from "
            f"{self.mirrors[0]} into {folder}, or set dataset.path to a folder that has them."
        )


class _Bar:
    """A Rich progress bar with those methods of tqdm's that Pooch calls."""

    total = 0

    def __init__(self, file: str) -> None:
        self._file = file
        columns = (
            TextColumn("{task.description}"),
            BarColumn(),
            DownloadColumn(),
            TransferSpeedColumn(),
        )
        console = terminal.console()
        self._progress = Progress(*columns, console=console, disable=not console.is_terminal)

    def update(self, size: int) -> None:
        if not self._progress.tasks:
            if self._progress.disable:
                terminal.say(f"Downloading {self._file} ({self.total / 1e6:.1f} MB)")
            self._progress.start()
            self._progress.add_task(self._file, total=self.total or None)
        self._progress.advance(self._progress.task_ids[0], size)

    def reset(self) -> None:
        self._progress.reset(self._progress.task_ids[0])

    def close(self) -> None:
        if self._progress.live.is_started:
            self._progress.stop()
