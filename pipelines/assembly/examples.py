"""Reads an experiment's data as its task and any given weights need it, with honest splits."""

from collections.abc import Iterable
from functools import partial

from ropeway.conf.schema import DatasetConfig, Experiment
from ropeway.models.pytorch.graph import Graph
from ropeway.pipelines.assembly.factories import (
    task_class,
)
from ropeway.pipelines.assembly.held_out import HeldOut, held_out
from ropeway.pipelines.assembly.importing import (
    as_prepared,
    is_pytorch,
)
from ropeway.pipelines.data.fields.schema import Schema
from ropeway.pipelines.data.fitting import encoded, encoded_for, fit_schema, reading_like
from ropeway.pipelines.data.loading import read_dataset
from ropeway.pipelines.data.splits import Dataset
from ropeway.pipelines.system.cache import Cache
from ropeway.pipelines.system.hashes import digest
from ropeway.pipelines.trained.model import Trained
from ropeway.pipelines.trained.pretrained import Pretrained


def read_examples(
    experiment: Experiment,
    weights: Trained | Pretrained | None,
    teachers: Iterable[Trained],
    cache: Cache,
    *,
    is_new: bool,
    graph: Graph | None,
) -> tuple[DatasetConfig, Dataset, HeldOut]:
    """Returns the settings with which the data was read, the data, and what was held out of it.

    What the weights or a teacher have trained on is kept out of the splits that score them, unless
    the user says that the data `is_new`.
    """
    trained = weights if isinstance(weights, Trained) else None
    pretrained = weights if isinstance(weights, Pretrained) else None
    schema = trained.blueprint.schema if trained else pretrained.schema if pretrained else None
    dataset = experiment.dataset
    if schema:
        dataset = reading_like(schema, dataset, is_final=bool(trained))
    label_kind = task_class(trained.blueprint.task if trained else experiment.task).label_kind
    read = partial(read_dataset, label_kind=label_kind, cache=cache, trained_with=schema)
    data = encoded_for(read(dataset), trained.blueprint.schema) if trained else read(dataset)
    if pretrained and pretrained.blueprint:
        original = pretrained.blueprint.schema
        if _has_moved_columns(data.source.schema, original, dataset):
            schema, read = original, partial(read, trained_with=original)
            data = read(dataset)

    earlier = [(weights, schema)] if weights and schema else []
    earlier += [] if trained else [(x, x.blueprint.schema) for x in teachers]
    experienced = [(x.seen, x.origin, like) for x, like in earlier if x.seen and not is_new]
    # Images are known by their pixels, so they are also read at the size that was seen.
    is_resized, outcome = "fit" in dataset.options and not trained, HeldOut()
    for seen, origin, like in experienced:
        as_trained = read(reading_like(like, dataset, is_final=True)) if is_resized else data
        data, found = held_out(
            data, as_trained, seen, origin, not trained, is_alone=len(experienced) == 1
        )
        outcome = outcome.merged(found)
    if trained:
        return dataset, data, outcome

    model, remeasures = experiment.model.architecture, experiment.train.remeasure
    if data.source.train.are_tensors and (graph or is_pytorch(model, data.source.schema)):
        dataset, data = as_prepared(dataset, data, schema)
    fit = partial(fit_schema, data, dataset, schema, remeasures=remeasures)
    key = digest([data.part_hashes, data.source.description, repr((dataset, schema))])
    return dataset, encoded(data, cache.get("schemas", (key, remeasures), fit)), outcome


def _has_moved_columns(found: Schema, trained: Schema, dataset: DatasetConfig) -> bool:
    """Returns whether a table has one of a model's columns in another place."""
    if not (found.layout and trained.layout) or dataset.options.get("simple_columns"):
        return False
    places = {name: place for place, name in enumerate(trained.layout.header)}
    return any(places.get(name, place) != place for place, name in enumerate(found.layout.header))
