"""What changes for an experiment whose model is a PyTorch module.

This module never loads PyTorch. `torch_builder`, `torch_graph` and `proof` do, and `Importer` is
the way to them.
"""

import importlib.util
import inspect
import sys
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from ropeway.conf.build import build, locate, parameters
from ropeway.conf.nested import is_users_target
from ropeway.conf.schema import OF_LIBRARIES, TIMM, TORCH, Component, DatasetConfig, ModelConfig
from ropeway.errors import UserError
from ropeway.models.pytorch.graph import Graph
from ropeway.models.pytorch.layers import affine_output
from ropeway.pipelines.data.fields.array import Array
from ropeway.pipelines.data.fields.image import Image
from ropeway.pipelines.data.fields.schema import Schema
from ropeway.pipelines.data.fields.values import fields_of
from ropeway.pipelines.data.splits import Dataset, Split
from ropeway.pipelines.tasks.auto import BUILT_IN
from ropeway.pipelines.trained.blueprint import OUTPUT_SIZES, Blueprint
from ropeway.pipelines.trained.pretrained import Pretrained
from ropeway.pipelines.training.state import Arrays

if TYPE_CHECKING:
    from ropeway.pipelines.assembly.torch_builder import Builder

GRAPH_FILE = "pytorch_graph.json"  # the artifact from which a run resumes
GRAPH_TAG = "model.graph_sha256"
_SAMPLED_ROWS = 16


def is_pytorch(model: Component, schema: Schema, outputs: int = 2) -> bool:
    """Returns whether a model's `_target_` gives a PyTorch module.

    A function that takes no `rngs` is called to find out, as for such data.
    """
    if model.target in OF_LIBRARIES:
        return True
    if not is_users_target(model.target):
        return False
    if inspect.isclass(kind := locate(model, "model")):
        found = kind
    elif "rngs" in parameters(model, "model"):
        return False
    else:
        sizes = dict.fromkeys(OUTPUT_SIZES, outputs)
        found = type(build(model, "model", **schema.model_arguments | sizes))
    return "torch" in sys.modules and issubclass(found, sys.modules["torch"].nn.Module)


def without_guesses(given: Pretrained, model: ModelConfig, graph: Graph | None) -> Pretrained:
    """Returns a bare state dict for the user's own module without ImageNet's inputs."""
    is_bare = given.is_guessed and model.target not in TIMM
    if not (is_bare and (graph or is_pytorch(model.architecture, given.schema))):
        return given
    note = "dataset.mean, std and image_size must be set as they were for these weights"
    return replace(given, schema=Schema(), note=note, is_guessed=False)


def as_prepared(
    dataset: DatasetConfig, data: Dataset, like: Schema | None
) -> tuple[DatasetConfig, Dataset]:
    """Returns the settings and the data with which a module gets a dataset's tensors as they are.

    Pretrained weights, whose schema is `like`, still standardise images, unless negative values
    show that it has been done.
    """
    source, changes = data.source, dict[str, object]()
    if like and any(x.kind != "tokens" for x in fields_of(like.preprocessing).values()):
        rows = np.linspace(0, len(source.train) - 1, _SAMPLED_ROWS, dtype=int)
        if all(x[rows].min() >= 0 for x in fields_of(source.train.inputs).values()):
            return dataset, data
        changes = {"mean": dataset.mean or (0.0,), "std": dataset.std or (1.0,)}
    elif all(x is None for x in (dataset.normalize, dataset.mean, dataset.std, dataset.image_size)):
        changes = {"normalize": False} if dataset.input_kind in (None, "tokens") else {}
    # The dataset's transforms are not stored, so the model must never be given a plain file.
    fields = tuple(
        Array(name=x.name, preprocessing=x.preprocessing) if isinstance(x, Image) else x
        for x in source.schema.inputs
    )
    data = replace(data, source=replace(source, schema=replace(source.schema, inputs=fields)))
    if "normalize" in changes:
        data = data.with_splits({k: replace(x, as_floats=False) for k, x in data.splits.items()})
    return dataset.model_copy(update=changes), data


def with_graph(blueprint: Blueprint, graph: Graph, pretrained: Pretrained | None) -> Blueprint:
    """Returns the blueprint of an imported model.

    A regression's labels are standardised only if the export can undo that in the last layer, and
    if that layer has not learnt their own units.
    """
    has_units = pretrained and not pretrained.is_ours and graph.loaded is None
    if blueprint.task.target == BUILT_IN["regression"] and (has_units or not affine_output(graph)):
        plain = {"mean": [0.0] * blueprint.output_size, "std": [1.0] * blueprint.output_size}
        blueprint = replace(blueprint, facts=blueprint.facts | plain)
    return replace(blueprint, graph=graph)


@dataclass(frozen=True)
class Importer:
    """The source of an imported model's graph and initial weights."""

    blueprint: Blueprint
    settings: ModelConfig
    pretrained: Pretrained | None
    split: Split

    def graph(self) -> Graph:
        """Returns the module's proven graph, from the cache if the module does the same as then."""
        builder = self._builder()
        from ropeway.pipelines.assembly.torch_graph import graph_of

        return graph_of(builder)

    def initial_state(self, seed: int) -> Arrays:
        """Returns the state dict that PyTorch starts the module with for this seed."""
        return self._builder().initial_state(seed)

    def _builder(self) -> "Builder":
        extras = {TORCH: ["timm", "transformers"]} | {target: ["timm"] for target in TIMM}
        for package in "torch", *extras.get(self.blueprint.model.target, ()):
            if not importlib.util.find_spec(package):
                raise UserError(
                    f"This model needs the package {package}. Run: pip install 'ropeway[torch]'"
                )
        from ropeway.pipelines.assembly.torch_builder import Builder

        return Builder(self.blueprint, self.settings, self.pretrained, self.split)
