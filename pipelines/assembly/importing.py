"""Makes a PyTorch module an experiment's model: builds it, exports it, and proves the graph."""

import hashlib
import importlib.metadata
import importlib.util
import inspect
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from ropeway.conf.build import build, locate, parameters
from ropeway.conf.nested import is_users_target
from ropeway.conf.schema import OF_LIBRARIES, TIMM, TORCH, Component, DatasetConfig, ModelConfig
from ropeway.devices.target import on_host
from ropeway.disk_cache import Entry
from ropeway.errors import UserError
from ropeway.models import pytorch
from ropeway.models.pytorch import published
from ropeway.models.pytorch.graph import Graph
from ropeway.models.pytorch.layers import affine_output
from ropeway.pipelines.data.fields.array import Array
from ropeway.pipelines.data.fields.image import Image
from ropeway.pipelines.data.fields.schema import Schema
from ropeway.pipelines.data.fields.values import fields_of
from ropeway.pipelines.data.seeding import seeded
from ropeway.pipelines.data.splits import Dataset, Split
from ropeway.pipelines.reports import terminal
from ropeway.pipelines.tasks.auto import BUILT_IN
from ropeway.pipelines.trained import publishers
from ropeway.pipelines.trained.blueprint import OUTPUT_SIZES, Blueprint
from ropeway.pipelines.trained.pretrained import Pretrained
from ropeway.pipelines.training.state import Arrays

if TYPE_CHECKING:
    from ropeway.models.pytorch.adapter import Adapter, Inputs

GRAPH_FILE = "pytorch_graph.json"  # the artifact from which a run resumes
GRAPH_TAG = "model.graph_sha256"
_PROVEN_ROWS, _PROBED_ROWS = 16, 2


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
    is_bare = given.note == publishers.GUESSED and model.target not in TIMM
    if not (is_bare and (graph or is_pytorch(model.architecture, given.schema))):
        return given
    note = "dataset.mean, std and image_size must be set as they were for these weights"
    return replace(given, schema=Schema(), note=note)


def as_prepared(
    dataset: DatasetConfig, data: Dataset, like: Schema | None
) -> tuple[DatasetConfig, Dataset]:
    """Returns the settings and the data with which a module gets a dataset's tensors as they are.

    Pretrained weights, whose schema is `like`, still standardise images, unless negative values
    show that it has been done.
    """
    source, changes = data.source, dict[str, Any]()
    if like and any(x.kind != "tokens" for x in fields_of(like.preprocessing).values()):
        rows = np.linspace(0, len(source.train) - 1, _PROVEN_ROWS, dtype=int)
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
    """Builds the PyTorch module of a blueprint, with any published weights in it."""

    blueprint: Blueprint
    settings: ModelConfig
    pretrained: Pretrained | None
    split: Split

    def graph(self) -> Graph:
        """Returns the module's proven graph, from the cache if the module does the same as then."""
        self._require_packages()
        from ropeway.models.pytorch import exporting, watching
        from ropeway.models.pytorch.adapter import Adapter
        from ropeway.pipelines.assembly.proof import prove

        name, inputs = self._name, self._inputs()
        with seeded(0):
            module, few = self._module(), inputs.first(_PROBED_ROWS)
            adapter = Adapter.fitted_to(module, few, name)
            state, shorter = exporting.arrays_of(module), _without_padding(adapter, inputs)
            version = watching.fingerprint(adapter, few), bool(shorter), _importers_version()

            def proven() -> object:
                terminal.say(f"Importing {name} from PyTorch, once.")
                graph = exporting.export(adapter, inputs, name, any_length=bool(shorter))
                prove(
                    graph, adapter, shorter if shorter and graph.ignores_padding else inputs, name
                )
                return graph.model_dump(mode="json")

            key = repr(self.blueprint.model), self._published, adapter.described(inputs)
            found = Entry("pytorch", (key, self.blueprint.output_size), version).fetch_json(proven)
            graph, loaded = Graph.model_validate(found), getattr(module, "loaded", None)
            head = self._head(graph, state, few, loaded if self._loads else None)
        loaded = tuple(x for x in loaded or () if x in graph.arrays) if self._loads else None
        return graph.changed(
            head=head,
            loaded=loaded,
            published=self._published,
            has_training_step=hasattr(module, "training_step"),
        )

    def initial_state(self, seed: int) -> Arrays:
        """Returns the state dict that PyTorch starts the module with for this seed."""
        self._require_packages()
        inputs = self._inputs().first(_PROBED_ROWS)
        with seeded(seed):
            return self._state(self._module(), inputs)

    def _state(self, module: Any, inputs: "Inputs") -> Arrays:
        import torch

        from ropeway.models.pytorch.adapter import Adapter
        from ropeway.models.pytorch.exporting import arrays_of

        if any(map(torch.nn.parameter.is_lazy, module.state_dict(keep_vars=True).values())):
            Adapter.fitted_to(module, inputs, self._name)  # its first call makes its arrays
        return arrays_of(module)

    @property
    def _takes_classes_unnamed(self) -> bool:
        """Whether the `_target_` is a library's, with `num_classes` among its `**kwargs`."""
        model = self.blueprint.model
        is_new = not model.options.get("weights")
        return model.target in TIMM or (model.target.startswith("torchvision.models.") and is_new)

    @property
    def _name(self) -> str:
        model = self.blueprint.model
        own = self.settings.source if model.target == TORCH else model.target
        return str(model.options.get("model_name", own) if model.target in TIMM else own)

    @property
    def _published(self) -> str | None:
        """The settings from which timm or transformers build the module, if they do."""
        start, target = self.pretrained, self.blueprint.model.target
        if start and start.blueprint and target in OF_LIBRARIES:
            if start.blueprint.graph and start.blueprint.graph.published:
                return start.blueprint.graph.published
        elif start and (
            (target in OF_LIBRARIES and "architecture" in start.config)
            or (target == TORCH and "model_type" in start.config)
        ):
            return published.settings_of(start.config)
        if target == TORCH:
            raise UserError(
                "model=torch needs model.pretrained: a model of timm or transformers with its "
                "config.json, such as facebook/dinov2-small, or a run of model=torch."
            )
        return None

    @property
    def _loads(self) -> bool:
        """Whether the module's own library loads the pretrained weights."""
        return bool(self._published and self.pretrained and not self.pretrained.is_ours)

    def _module(self, more_outputs: int = 0, *, is_bare: bool = False) -> Any:
        from ropeway.models.pytorch.exporting import quietly

        blueprint = replace(self.blueprint, output_size=self.blueprint.output_size + more_outputs)
        model, given = blueprint.model, blueprint.model_arguments
        options = {k: x for k, x in model.options.items() if x is not None or not self._published}
        if settings := self._published:
            wanted = str(options.pop("model_name", "")).partition(".")[0]
            if model.target in TIMM and f'"architecture": "{wanted}"' not in settings:
                raise UserError(
                    f"model.pretrained is no {wanted}. Choose its weights, or model=torch."
                )
            arrays = self.pretrained.arrays if self.pretrained and self._loads else None
            given |= {"published": settings, "published_arrays": None if is_bare else arrays}
            with quietly():
                return build(Component(_target_=TORCH, **options), "model", **given)
        if self._takes_classes_unnamed:
            options = {"num_classes": given["num_classes"]} | options
        if model.target in TIMM:
            options = {"in_chans": np.ravel(given["input_shape"])[-1].item()} | options
        wish = self.settings.pretrained
        if isinstance(wish, bool) and "pretrained" in parameters(model, "model"):
            options["pretrained"] = wish and not self.settings.source
        try:
            return build(Component(_target_=model.target, **options), "model", **given)
        except (RuntimeError, TypeError, ValueError) as error:
            if model.target not in TIMM:
                raise
            raise UserError(
                f"timm cannot build {self._name}: {error}. Check the settings."
            ) from error

    def _inputs(self) -> "Inputs":
        from ropeway.models.pytorch.adapter import Inputs, Tokens

        schema, given = self.blueprint.schema, self.blueprint.model_arguments
        rows = np.random.RandomState(0).permutation(max(len(self.split), _PROVEN_ROWS))
        stored = self.split.take(rows[:_PROVEN_ROWS] % len(self.split))["inputs"]
        with on_host():
            arrays = jax.device_get(jax.tree.map(lambda f, x: f(x), schema.preprocessing, stored))
        is_dict, text = isinstance(arrays, dict), None
        if schema.text:
            name = schema.text.name if is_dict else "inputs"
            text = Tokens(name, given["padding_id"], given["separator_id"])
        classifies = self.blueprint.task.target == BUILT_IN["classification"]
        return Inputs(
            fields_of(arrays), is_dict, text, classifies and self.blueprint.output_size == 2
        )

    def _head(self, graph: Graph, state: Arrays, inputs: "Inputs", loaded: Any) -> tuple[str, ...]:
        """Returns the arrays that change with the number of outputs, or that no publisher gave."""
        earlier = self.pretrained and self.pretrained.blueprint and self.pretrained.blueprint.graph
        model, wider = self.blueprint.model, state
        takes_size = self._takes_classes_unnamed or OUTPUT_SIZES & parameters(model, "model").keys()
        if takes_size and not OUTPUT_SIZES & model.options.keys():
            wider = self._state(self._module(more_outputs=1, is_bare=True), inputs)
        head = {name for name in state.keys() & wider if state[name].shape != wider[name].shape}
        head |= state.keys() - {*loaded} if loaded else {*(earlier.head if earlier else ())}
        return tuple(name for name in graph.arrays if name in head)

    def _require_packages(self) -> None:
        extras = {TORCH: ["timm", "transformers"]} | {x: ["timm"] for x in TIMM}
        needed = ["torch", *extras.get(self.blueprint.model.target, ())]
        if missing := [name for name in needed if not importlib.util.find_spec(name)]:
            raise UserError(
                f"This model needs the package {missing[0]}. Run: pip install 'ropeway[torch]'"
            )


def _without_padding(adapter: "Adapter", inputs: "Inputs") -> "Inputs | None":
    """Returns inputs with a shorter text, if padding at its end makes no difference."""
    from ropeway.models.pytorch.watching import outputs

    if not (text := inputs.text) or (ids := inputs.arrays[text.name].copy()).shape[1] < 8:
        return None
    length = ids.shape[1] // 2
    ids[:, length:] = ids[0, length // 2 :] = text.padding_id
    padded, cut = (
        replace(inputs, arrays={**inputs.arrays, text.name: x}) for x in (ids, ids[:, :length])
    )
    both = [x.first(_PROBED_ROWS) for x in (padded, cut)]
    try:
        pairs = [
            pair
            for mode in (True, False)
            for pair in zip(*(outputs(adapter, x, training=mode) for x in both), strict=True)
        ]
        is_same = all(x.shape == y.shape and (x - y).norm() <= 1e-4 * y.norm() for x, y in pairs)
    except (RuntimeError, ValueError, IndexError, AssertionError):  # it reads only one length
        return None
    return cut if is_same else None


def _importers_version() -> tuple[str, str]:
    code = b"".join(x.read_bytes() for x in sorted(Path(pytorch.__file__).parent.glob("*.py")))
    return importlib.metadata.version("torch"), hashlib.sha256(code).hexdigest()
