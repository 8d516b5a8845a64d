"""A stored run's files. They are reached by artifact URI, which works with any MLflow server."""

import filecmp
import itertools
import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from mlflow import MlflowClient
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository
from mlflow.utils.uri import add_databricks_profile_info_to_artifact_uri

from ropeway.pipelines.system.files import copy_whole, link_or_copy, make_shared_folder, move_whole
from ropeway.pipelines.tracking import shards
from ropeway.pipelines.tracking.client import patiently, time_to_pass_on


class Artifacts:
    """The artifacts of one run or logged model in the store."""

    def __init__(self, client: MlflowClient, artifact_uri: str) -> None:
        uri = add_databricks_profile_info_to_artifact_uri(artifact_uri, client.tracking_uri)
        self._repository = get_artifact_repository(uri, client.tracking_uri)
        self._folder: Path | None = None  # if the store keeps them on this machine
        if isinstance(self._repository, LocalArtifactRepository):
            self._folder = Path(self._repository.artifact_dir)

    def names(self, folder: str) -> list[str]:
        """Returns the paths of the files and folders directly inside a folder."""
        return [entry.path for entry in self._repository.list_artifacts(folder or None)]

    def sizes(self, folder: str = "", skip: str = "") -> Iterator[tuple[str, float]]:
        """Yields the name and size of each file below a folder. An unknown size is infinite."""
        for entry in self._repository.list_artifacts(folder or None):
            if not entry.is_dir:
                yield entry.path, math.inf if entry.file_size is None else entry.file_size
            elif entry.path != skip:
                yield from self.sizes(entry.path)

    def download(self, name: str, folder: str) -> Path:
        """Copies an artifact into a local folder, and returns the path of the copy."""
        with patiently():  # a server may fetch a whole file before it answers
            return Path(self._repository.download_artifacts(name, folder))

    def delete(self, name: str) -> None:
        """Deletes an artifact from the store."""
        self._repository.delete_artifacts(name)

    def upload(
        self, path: Path, name: str, *, move: bool = False, run: "Artifacts | None" = None
    ) -> None:
        """Stores a file or a folder, so that editing `path` afterwards changes nothing stored.

        A store on this machine takes the files away if they may `move`. It keeps one copy of a file
        that these artifacts, or those of `run`, hold already.
        """
        files = sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]
        if self._folder is None:
            with time_to_pass_on(max((file.stat().st_size for file in files), default=0)):
                return self._send(path, name)
        # ROOT/EXPERIMENT/RUN/artifacts, or ROOT/EXPERIMENT/models/MODEL/artifacts
        depth = 3 if self._folder.parent.parent.name == "models" else 2
        root = self._folder.parents[min(depth, len(self._folder.parents) - 1)]
        held = (run and run._folder) or self._folder
        for file in files:
            destination = self._folder / name / file.relative_to(path)
            make_shared_folder(destination.parent, root)
            # The served model repeats the run's weights, and the logged model the served one.
            places = held / file.name, held / file.relative_to(path.parent)
            if move:
                move_whole(file, destination)
            elif twin := next((x for x in places if _is_copy(x, file)), None):
                link_or_copy(twin, destination)
            else:
                copy_whole(file, destination)
        return None

    def _send(self, path: Path, name: str) -> None:
        if path.is_dir():
            self._repository.log_artifacts(str(path), name or None)
        else:
            folder = PurePosixPath(name).parent
            self._repository.log_artifact(str(path), str(folder) if folder.name else None)

    def keep_newest(self, name: str, count: int) -> None:
        """Deletes old artifacts from the folder of `name`, as far as the store allows deleting.

        Of `name` and the artifacts that sort before it, the last `count` stay. An artifact that
        still lacks some of its shards does not count.
        """
        # Each store refuses in its own way, and a file that stays costs only room.
        with suppress(Exception):
            groups = shards.grouped(self.names(str(PurePosixPath(name).parent)))
            end = next((n + 1 for n, files in enumerate(groups) if name in files), 0)
            kept = [n for n in range(end) if shards.is_complete(groups[n])][-count:]
            outdated = groups[: kept[0]] if len(kept) == count else []
            for old in itertools.chain(*outdated):
                with suppress(PermissionError, FileNotFoundError):  # the next may still go
                    self.delete(old)


def _is_copy(stored: Path, file: Path) -> bool:
    """Returns whether two files have the same content, and are not links to one another."""
    return stored.is_file() and not stored.samefile(file) and filecmp.cmp(stored, file, False)
