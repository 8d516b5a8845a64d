"""An experiment's setup, with the weights that `from_run` or `model.pretrained` names."""

from pathlib import Path

from ropeway.conf.schema import Experiment, ModelConfig
from ropeway.errors import UserError
from ropeway.pipelines.keeping import kept
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.training import pretrained, weights_file
from ropeway.pipelines.training.pretrained import Pretrained
from ropeway.pipelines.training.setup import Setup
from ropeway.pipelines.training.weights_file import StoredWeights


def load_setup(experiment: Experiment, store: Store, from_run: str | None = None) -> Setup:
    if from_run:
        return Setup.load(experiment, stored=fetch_weights(store, from_run))
    model = experiment.model
    if not model.source:
        return Setup.load(experiment)
    return Setup.load(
        experiment, pretrained=kept("weights", model.source, lambda: _pretrained(model, store))
    )


def required(from_run: str | None) -> str:
    if from_run is None:
        raise UserError("This pipeline needs weights. Add from_run=RUN, or from_run=latest.")
    return from_run


def fetch_weights(store: Store, run: str) -> StoredWeights:
    def fetch() -> StoredWeights:
        with store.artifact(store.find_weights(run), weights_file.FILE_NAME) as file:
            return weights_file.load(file)

    return kept("weights", f"from_run={run}", fetch)


def _pretrained(model: ModelConfig, store: Store) -> Pretrained:
    source = str(model.source)
    if model.source_kind == "hub":
        return pretrained.from_hub(source)
    if model.source_kind == "file":
        return pretrained.from_file(Path(source), source)
    run = store.find_weights(source)
    with store.artifact(run, weights_file.FILE_NAME) as file:
        return pretrained.from_file(file, str(run))
