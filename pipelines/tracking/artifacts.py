"""A stored run's files. They are reached by artifact URI, which works with any MLflow server."""

import itertools
import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository
from mlflow.utils.uri import add_databricks_profile_info_to_artifact_uri

from ropeway.pipelines.files import link_or_copy, make_shared_folder
from ropeway.pipelines.tracking import shards
from ropeway.pipelines.tracking.client import is_forbidden


class Artifacts:
    """The artifacts of one run or logged model in the store."""

    def __init__(self, client: MlflowClient, artifact_uri: str) -> None:
        uri = add_databricks_profile_info_to_artifact_uri(artifact_uri, client.tracking_uri)
        self._repository = get_artifact_repository(uri, client.tracking_uri)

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
        return Path(self._repository.download_artifacts(name, folder))

    def delete(self, name: str) -> None:
        """Deletes an artifact from the store."""
        self._repository.delete_artifacts(name)

    def upload(self, path: Path, name: str) -> None:
        """Stores a file or a folder. On the same disk, files are hard-linked and not copied."""
        if isinstance(self._repository, LocalArtifactRepository):
            # ROOT/EXPERIMENT/RUN/artifacts, or ROOT/EXPERIMENT/models/MODEL/artifacts
            artifact_dir = Path(self._repository.artifact_dir)
            depth = 3 if artifact_dir.parent.parent.name == "models" else 2
            root = artifact_dir.parents[min(depth, len(artifact_dir.parents) - 1)]
            files = filter(Path.is_file, path.rglob("*")) if path.is_dir() else [path]
            for file in files:
                destination = artifact_dir / name / file.relative_to(path)
                make_shared_folder(destination.parent, root)
                link_or_copy(file, destination)
        elif path.is_dir():
            self._repository.log_artifacts(str(path), name or None)
        else:
            folder = PurePosixPath(name).parent
            self._repository.log_artifact(str(path), str(folder) if folder.name else None)

    def keep_newest(self, name: str, count: int) -> None:
        """Deletes old artifacts from the folder of `name`, if the store allows deleting.

        Of `name` and the artifacts that sort before it, the last `count` stay. An artifact that
        still lacks some of its shards does not count.
        """
        groups = shards.grouped(self.names(str(PurePosixPath(name).parent)))
        end = next((n + 1 for n, files in enumerate(groups) if name in files), 0)
        kept = [n for n in range(end) if shards.is_complete(groups[n])][-count:]
        outdated = groups[: kept[0]] if len(kept) == count else []
        try:
            for old in itertools.chain(*outdated):
                with suppress(NotImplementedError, PermissionError, FileNotFoundError):
                    self.delete(old)
        except (MlflowException, OSError) as error:
            if not is_forbidden(error):  # deleting takes more than a server's EDIT permission
                raise
