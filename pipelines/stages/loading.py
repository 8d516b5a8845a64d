"""Fetches the weights that `from_run` or `model.pretrained` names, and assembles an experiment."""

from functools import partial
from pathlib import Path

from ropeway.conf.build import parameters
from ropeway.conf.schema import Experiment, ModelConfig
from ropeway.errors import UserError
from ropeway.pipelines.assembly.experiment import Assembly
from ropeway.pipelines.cache import Cache
from ropeway.pipelines.data.loading import TrainedWith
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.trained import architecture, pretrained, weights_file
from ropeway.pipelines.trained.pretrained import Pretrained
from ropeway.pipelines.trained.weights_file import StoredWeights


def assemble(
    experiment: Experiment, store: Store, cache: Cache, from_run: str | None = None
) -> Assembly:
    """Fetches any weights that the experiment starts from, and reads its data."""
    if from_run:
        return Assembly.load(experiment, fetch_weights(store, cache, from_run), cache=cache)
    weights = fetch_pretrained(experiment.model, store, cache)
    return Assembly.load(experiment, pretrained=weights, cache=cache)


def pretrained_tokenizer(experiment: Experiment, store: Store, cache: Cache) -> TrainedWith | None:
    """Returns a pretrained model's tokenizer, for a stage that reads text but builds no model."""
    if "trained_tokenizer" not in parameters(experiment.dataset, "dataset"):
        return None
    weights = fetch_pretrained(experiment.model, store, cache)
    return TrainedWith(tokenizer=weights.trained_with.tokenizer) if weights else None


def require_from_run(from_run: str | None) -> str:
    """Returns `from_run`, and refuses None, for a stage that needs stored weights."""
    if from_run is None:
        raise UserError("This pipeline needs weights. Add from_run=RUN, or from_run=latest.")
    return from_run


def fetch_weights(store: Store, cache: Cache, run: str) -> StoredWeights:
    """Returns the contents of a stored run's weights file."""
    source = store.find_weights(run)

    def fetch() -> StoredWeights:
        with store.artifact(source, weights_file.FILE_NAME) as file:
            return weights_file.load(file, partial(store.artifact, source, weights_file.BASE_FILE))

    return cache.get("weights", (source.id, source.tags["weights.sha256"]), fetch)


def fetch_pretrained(model: ModelConfig, store: Store, cache: Cache) -> Pretrained | None:
    """Returns the weights that `model.pretrained` names, or None if it is unset."""
    source, accept = str(model.source), partial(architecture.resolve_settings, model)

    def fetch() -> Pretrained:
        if model.source_kind == "hub":
            return pretrained.from_hub(source, accept)
        if model.source_kind == "file":
            return pretrained.from_file(Path(source), source, accept)
        run = store.find_weights(source)
        base_file = partial(store.artifact, run, weights_file.BASE_FILE)
        with store.artifact(run, weights_file.FILE_NAME) as file:
            return pretrained.from_file(file, str(run), base_file=base_file)

    return cache.get("weights", source, fetch) if model.source else None
