"""Builds the PyTorch module that an experiment's settings name, with any published weights."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import jax
import numpy as np
import torch

from ropeway.conf.build import build, parameters
from ropeway.conf.schema import OF_LIBRARIES, TIMM, TORCH, Component, ModelConfig
from ropeway.devices.target import on_host
from ropeway.errors import UserError
from ropeway.models.protocols import Arrays, Settings
from ropeway.models.pytorch import published
from ropeway.models.pytorch.adapter import Adapter, Inputs, Tokens
from ropeway.models.pytorch.exporting import arrays_of, quietly
from ropeway.models.pytorch.libraries import Built
from ropeway.models.pytorch.watching import FEW_ROWS
from ropeway.pipelines.data.fields.values import fields_of
from ropeway.pipelines.data.seeding import seeded
from ropeway.pipelines.data.splits import Split
from ropeway.pipelines.tasks.auto import BUILT_IN
from ropeway.pipelines.trained.blueprint import OUTPUT_SIZES, Blueprint
from ropeway.pipelines.trained.pretrained import Pretrained

_ROWS = 16  # the most that a proof takes


@dataclass(frozen=True)
class Builder:
    """The maker of one blueprint's module. It draws from the global random generators."""

    blueprint: Blueprint
    settings: ModelConfig
    pretrained: Pretrained | None
    split: Split

    @property
    def name(self) -> str:
        """What messages call the module."""
        model = self.blueprint.model
        if model.target in TIMM:
            return str(model.options.get("model_name", model.target))
        return str(self.settings.source) if model.target == TORCH else model.target

    @cached_property
    def published(self) -> str | None:
        """The settings from which timm or transformers build the module, if they do."""
        start, target = self.pretrained, self.blueprint.model.target
        if start and target in OF_LIBRARIES:
            if start.blueprint:
                if start.blueprint.graph and start.blueprint.graph.published:
                    return start.blueprint.graph.published
            elif "architecture" in start.config or (
                target == TORCH and "model_type" in start.config
            ):
                return published.settings_of(start.config)
        if target == TORCH:
            raise UserError(
                "model=torch needs model.pretrained: a model of timm or transformers with its "
                "config.json, such as facebook/dinov2-small, or a run of model=torch."
            )
        return None

    @property
    def loads(self) -> bool:
        """Whether the module's own library loads the pretrained weights."""
        return bool(self.published and self.pretrained and not self.pretrained.is_ours)

    @cached_property
    def inputs(self) -> Inputs:
        """Some of the training examples, as the model gets them."""
        schema, given = self.blueprint.schema, self.blueprint.model_arguments
        rows = np.random.RandomState(0).permutation(max(len(self.split), _ROWS))
        stored = self.split.take(rows[:_ROWS] % len(self.split))["inputs"]
        with on_host():
            arrays = jax.device_get(jax.tree.map(lambda f, x: f(x), schema.preprocessing, stored))
        is_dict, text = isinstance(arrays, dict), None
        if schema.text:
            name = schema.text.name if is_dict else "inputs"
            text = Tokens(name, given["padding_id"], given["separator_id"])
        classifies = self.blueprint.task.target == BUILT_IN["classification"]
        has_two_classes = classifies and self.blueprint.output_size == 2
        return Inputs(fields_of(arrays), is_dict, text, has_two_classes)

    def built(self) -> Built:
        """Returns a new module, with any weights that its library loads."""
        arrays = self.pretrained.arrays if self.pretrained and self.loads else None
        return self._built(self.blueprint, arrays)

    def initial_state(self, seed: int) -> Arrays:
        """Returns the state dict that PyTorch starts the module with for this seed."""
        few = self.inputs.first(FEW_ROWS)
        with seeded(seed):
            return arrays_of(self._completed(self.built().module, few))

    def shapes_with_another_output(self) -> dict[str, tuple[int, ...]]:
        """Returns the state dict's shapes for one more output, or none if that cannot be set."""
        model = self.blueprint.model
        takes_size = self._takes_classes_unnamed or OUTPUT_SIZES & parameters(model, "model").keys()
        if not takes_size or OUTPUT_SIZES & model.options.keys():
            return {}
        wider = replace(self.blueprint, output_size=self.blueprint.output_size + 1)
        if self.published:
            # Without values, a large model takes no time and no memory. A few constructors read
            # values, and the user's own might keep a tensor that has none.
            with suppress(RuntimeError), torch.device("meta"):
                return _shapes(self._built(wider).module)
        return _shapes(self._completed(self._built(wider).module, self.inputs.first(FEW_ROWS)))

    def _completed(self, module: torch.nn.Module, inputs: Inputs) -> torch.nn.Module:
        """Returns a module with all its arrays, which a lazy layer makes in its first call."""
        if any(map(torch.nn.parameter.is_lazy, module.state_dict(keep_vars=True).values())):
            Adapter.fitted_to(module, inputs, self.name)
        return module

    @property
    def _takes_classes_unnamed(self) -> bool:
        """Whether the `_target_` is a library's, with `num_classes` among its `**kwargs`."""
        model = self.blueprint.model
        is_new = not model.options.get("weights")
        return model.target in TIMM or (model.target.startswith("torchvision.models.") and is_new)

    def _built(self, blueprint: Blueprint, arrays: Arrays | None = None) -> Built:
        model, given = blueprint.model, blueprint.model_arguments
        if not self.published:
            return Built(self._from_its_target(model, given))
        options = {name: x for name, x in model.options.items() if x is not None}
        wanted = str(options.pop("model_name", "")).partition(".")[0]
        if model.target in TIMM and f'"architecture": "{wanted}"' not in self.published:
            raise UserError(f"model.pretrained is no {wanted}. Choose its weights, or model=torch.")
        given |= {"published": self.published, "published_arrays": arrays}
        with quietly():
            return build(Component(_target_=TORCH, **options), "model", **given)

    def _from_its_target(self, model: Component, given: Settings) -> torch.nn.Module:
        options = dict(model.options)
        if self._takes_classes_unnamed:
            options.setdefault("num_classes", given["num_classes"])
        if model.target in TIMM:
            options.setdefault("in_chans", np.ravel(given["input_shape"])[-1].item())
        wish = self.settings.pretrained
        if isinstance(wish, bool) and "pretrained" in parameters(model, "model"):
            options["pretrained"] = wish and not self.settings.source
        try:
            return build(Component(_target_=model.target, **options), "model", **given)
        except (RuntimeError, TypeError, ValueError) as error:
            if model.target not in TIMM:
                raise
            raise UserError(
                f"timm cannot build {self.name}: {error}. Check the settings."
            ) from error


def _shapes(module: torch.nn.Module) -> dict[str, tuple[int, ...]]:
    return {name: tuple(x.shape) for name, x in module.state_dict().items()}
