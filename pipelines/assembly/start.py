"""The weights that training starts from, and which of them it changes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

from ropeway.conf.schema import Experiment
from ropeway.models.pytorch.module import groups_of, names_of
from ropeway.pipelines.assembly.importing import (
    Importer,
)
from ropeway.pipelines.data.splits import Split
from ropeway.pipelines.system.array_files import IN_MEMORY, Staging
from ropeway.pipelines.trained import adapters
from ropeway.pipelines.trained.base import NO_BASE, Base
from ropeway.pipelines.trained.blueprint import Blueprint
from ropeway.pipelines.trained.model import Trained
from ropeway.pipelines.trained.pretrained import Pretrained
from ropeway.pipelines.trained.torch_layout import from_torch
from ropeway.pipelines.training.network import Network
from ropeway.pipelines.training.state import Arrays, Weights
from ropeway.pipelines.training.trainable import Trainable

_MEASURED_VALUES = 2**22  # of one input, for the layers that measure it


@dataclass(frozen=True, eq=False)
class Start:
    """A network before its first step: any pretrained weights, with the rest at random."""

    experiment: Experiment
    blueprint: Blueprint
    network: Network
    examples: Split  # the training split
    pretrained: Pretrained | None
    trained: Trained | None  # the outcome, if this training has already taken place
    cached: Callable[[str, Callable[[], Arrays]], Arrays]

    def weights(self, staging: Staging = IN_MEMORY) -> Weights:
        """Returns the initial weights, which are the same on every device."""
        model, seed = self.experiment.model, self.experiment.seed
        sample = partial(self.examples.sample.some_inputs, most_values=_MEASURED_VALUES)
        given = self.cached("measured", partial(self.network.measured, sample))
        if self.blueprint.graph:
            importer = Importer(self.blueprint, model, self.pretrained, self.examples)
            given = from_torch(importer.initial_state(seed), self.network)
        return self.network.initial_weights(seed, given | self.given_weights, staging)

    @cached_property
    def trainable(self) -> Trainable:
        model, shapes = self.experiment.model, self.network.shapes
        fixed, groups = self.base_names, None
        if graph := self.blueprint.graph:
            names = names_of(graph)
            fixed |= {names[name] for name, x in graph.arrays.items() if x.role == "frozen"}
            groups = groups_of(graph, shapes.arrays)
        return Trainable.matching(shapes, model.freeze or (), model.lr_scale or {}, fixed, groups)

    @property
    def given_names(self) -> set[str]:
        """The names of the arrays that start from pretrained weights."""
        if (graph := self.blueprint.graph) and graph.loaded is not None and self.pretrained:
            return {names_of(graph)[name] for name in graph.loaded}
        return {*self.given_weights}

    @cached_property
    def given_weights(self) -> Arrays:
        """The pretrained weights that fit this network, unless their own library loads them."""
        if not self.pretrained or ((graph := self.blueprint.graph) and graph.loaded is not None):
            return {}
        blueprint = replace(self.blueprint, lora=None)
        plain = blueprint.make_network("fp32") if self.blueprint.lora else self.network
        keeps_its_head = blueprint.schema.language
        head = set() if keeps_its_head else blueprint.head_of(plain)
        names = blueprint.schema.output_names
        return self.pretrained.fitted_to(plain, blueprint.model.target, head, names)

    @property
    def has_new_head(self) -> bool:
        """Whether any weights start at random, other than adapters, which change no output."""
        new = self.network.shapes.arrays.keys() - self.given_names
        return not all(map(adapters.is_adapter, new))

    @cached_property
    def base_names(self) -> frozenset[str]:
        """The names of the arrays that stay frozen under LoRA. A new head is not among them."""
        if self.trained:
            return self.trained.base_names
        if not self.blueprint.lora:
            return frozenset()
        names = {*self.network.shapes.params, *self.network.batch_statistics}
        if self.pretrained:
            names &= self.given_names
        elif graph := self.blueprint.graph:  # whose constructor may have loaded all but the head
            names -= {names_of(graph)[name] for name in graph.head}
        return frozenset(name for name in names if not adapters.is_adapter(name))

    @cached_property
    def base(self) -> Base:
        """Those arrays themselves, which a run stores only once."""
        return Base.among(self.weights(), self.base_names) if self.base_names else NO_BASE
