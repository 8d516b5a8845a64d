"""The weights that `from_run` names."""

from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.training import weights_file


def fetch_weights(store: Store, from_run: str | None) -> weights_file.StoredWeights | None:
    if from_run is None:
        return None
    with store.artifact(store.find(from_run), weights_file.FILE_NAME) as file:
        return weights_file.load(file)
