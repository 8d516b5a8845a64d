"""A stored run's files, reached through its artifact URI, which any version of a server gives."""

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
from ropeway.pipelines.tracking import parts
from ropeway.pipelines.tracking.client import is_forbidden


class Artifacts:
    """The artifacts of one run or logged model in the store."""

    def __init__(self, client: MlflowClient, artifact_uri: str) -> None:
        uri = add_databricks_profile_info_to_artifact_uri(artifact_uri, client.tracking_uri)
        self._repository = get_artifact_repository(uri, client.tracking_uri)

    def names(self, folder: str) -> list[str]:
        return [entry.path for entry in self._repository.list_artifacts(folder or None)]

    def sizes(self, folder: str = "", skip: str = "") -> Iterator[tuple[str, float]]:
        """Yields the name and size of each file below a folder. An unknown size is infinite."""
        for entry in self._repository.list_artifacts(folder or None):
            if not entry.is_dir:
                yield entry.path, math.inf if entry.file_size is None else entry.file_size
            elif entry.path != skip:
                yield from self.sizes(entry.path)

    def download(self, name: str, folder: str) -> Path:
        return Path(self._repository.download_artifacts(name, folder))

    def delete(self, name: str) -> None:
        self._repository.delete_artifacts(name)

    def upload(self, path: Path, name: str) -> None:
        """Stores a file or a folder. On the same disk it is linked, so that one copy is kept."""
        if isinstance(self._repository, LocalArtifactRepository):
            own = Path(self._repository.artifact_dir)  # ROOT/EXPERIMENT/RUN/artifacts
            depth = 3 if own.parent.parent.name == "models" else 2  # or .../models/MODEL/artifacts
            root = own.parents[min(depth, len(own.parents) - 1)]
            files = filter(Path.is_file, path.rglob("*")) if path.is_dir() else [path]
            for file in files:
                destination = own / name / file.relative_to(path)
                make_shared_folder(destination.parent, root)
                link_or_copy(file, destination)
        elif path.is_dir():
            self._repository.log_artifacts(str(path), name or None)
        else:
            folder = PurePosixPath(name).parent
            self._repository.log_artifact(str(path), str(folder) if folder.name else None)

    def keep_newest(self, name: str, count: int) -> None:
        """Deletes all but `count` of an artifact and those before it in its folder, where allowed.

        One that still lacks some of its parts does not count.
        """
        groups = parts.grouped(self.names(str(PurePosixPath(name).parent)))
        end = next((n + 1 for n, files in enumerate(groups) if name in files), 0)
        kept = [n for n in range(end) if parts.is_complete(groups[n])][-count:]
        try:
            for old in itertools.chain(*groups[: kept[0] if len(kept) == count else 0]):
                with suppress(NotImplementedError, PermissionError, FileNotFoundError):
                    self.delete(old)
        except (MlflowException, OSError) as error:
            if not is_forbidden(error):  # deleting takes more than a server's EDIT permission
                raise
