"""All that a model's network and task are built from, without the data or the weights."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, get_origin

import numpy as np
from flax import nnx
from pydantic import PlainSerializer, PlainValidator

from ropeway.conf.build import build, parameters
from ropeway.conf.nested import is_users_target
from ropeway.conf.schema import Component, LoraConfig
from ropeway.errors import UserError
from ropeway.models.pytorch.graph import Graph
from ropeway.models.pytorch.module import Imported, last_layer, names_of
from ropeway.pipelines.data.fields.field import from_json, to_json
from ropeway.pipelines.data.fields.row import CODES, FEATURES
from ropeway.pipelines.data.fields.schema import Schema, require_same
from ropeway.pipelines.data.refusing import refusing
from ropeway.pipelines.tasks.task import Facts, Task
from ropeway.pipelines.trained import adapters
from ropeway.pipelines.training.network import Network
from ropeway.pipelines.training.vectors import Embedding
from ropeway.ranges import Precision

OUTPUT_SIZES = frozenset({"num_outputs", "num_classes"})  # a constructor's names for that number


@dataclass(frozen=True)
class Blueprint:
    """The settings of a model and its task, with the schema of their data."""

    model: Component
    task: Component
    schema: Annotated[Schema, PlainValidator(from_json), PlainSerializer(to_json)]
    output_size: int
    facts: Facts = field(default_factory=dict)  # what the task measured and calibrated
    lora: LoraConfig | None = None
    total_steps: int = 1  # what a task gets as `step` and as `total_steps` in evaluation
    graph: Graph | None = None  # what the model computes, if it came from PyTorch

    @property
    def model_arguments(self) -> dict[str, Any]:
        """What the model's constructor may ask for by name."""
        sizes = dict.fromkeys(OUTPUT_SIZES, self.output_size)
        return self.schema.model_arguments | sizes

    @property
    def has_foreign_model(self) -> bool:
        """Whether the model is none of Ropeway's own, of which it is known how they behave."""
        return bool(self.graph) or is_users_target(self.model.target)

    def make_network(self, precision: Precision, *, sync_batch_norm: bool = True) -> Network:
        """Makes the network, with its preprocessing and any adapters."""
        preprocessing, given, graph = self.schema.preprocessing, self.model_arguments, self.graph
        if not graph:
            _check_model_reads(self.model, given)

        def model(rngs: nnx.Rngs) -> nnx.Module:
            module = (
                Imported(graph, rngs) if graph else build(self.model, "model", rngs=rngs, **given)
            )
            if not isinstance(module, nnx.Module):
                raise UserError(
                    f"model._target_={self.model.target} does not give an nnx.Module or a "
                    "torch.nn.Module."
                )
            if (lora := self.lora) and lora.rank:
                adapters.adapt(module, lora, rngs.params())
            return module

        options = {"sync_batch_norm": sync_batch_norm, "widens_late": self.base_dtype != "float32"}
        return Network(model, preprocessing, precision, **options)

    @property
    def base_dtype(self) -> str:
        """The type of the frozen matrices under any adapters."""
        return (self.lora and self.lora.base_dtype) or "float32"

    def make_task(self, **for_the_loss: Any) -> Task:
        """Makes the task. The arguments change only its loss, so predicting needs none."""
        return build_task(self.task, self.schema, self.facts | for_the_loss)

    def head_of(self, network: Network) -> set[str]:
        """Returns the names of the parameters whose shape changes with the number of outputs."""
        if self.graph:
            return {names_of(self.graph)[name] for name in self.graph.head}
        wider = replace(self, output_size=self.output_size + 1).make_network("fp32").shapes.params
        return {name for name, x in network.shapes.params.items() if x.shape != wider[name].shape}

    def make_embedding(self, network: Network) -> Task:
        """Makes the task that predicts what the layer `head` is given, or else the last layer."""
        if self.schema.language:
            raise UserError("A language model has no vector for a whole text. Use model=bert's.")
        if self.graph:
            return Embedding([last_layer(self.graph)])
        if "head" in network.kinds:
            return Embedding(["head"])
        return Embedding(sorted({name.rpartition(".")[0] for name in self.head_of(network)}))

    def with_threshold(self, threshold: float | None) -> "Blueprint":
        """Returns a copy with this threshold, which replaces any chosen on validation data."""
        if threshold is None:
            return self
        if "threshold" not in parameters(self.task, "task"):
            raise UserError(f"pipeline.threshold does not apply to {self.task.target}. Unset it.")
        return replace(self, task=self.task.model_copy(update={"threshold": threshold}))

    def with_facts_of(self, earlier: "Blueprint") -> "Blueprint":
        """Returns a copy with what an earlier model measured, if it has the same task and outputs.

        That model's head is then kept, and predicts right only with those facts.
        """
        kinds = {(x.task.target, x.output_size, x.schema.output_names) for x in (self, earlier)}
        kept = {name: earlier.facts.get(name, x) for name, x in self.facts.items()}
        return replace(self, facts=kept) if len(kinds) == 1 else self

    @refusing()
    def for_data(self, measured: Facts, fixed: Collection[str], output_size: int) -> "Blueprint":
        """Returns a copy for data on which the task has measured these facts.

        The stored facts override the measured ones. Data is refused if it differs in its number of
        outputs or in a fact that `fixed` names.
        """
        require_same("number of outputs", output_size, self.output_size)
        for name in fixed:
            require_same(f"list of {name}", measured[name], self.facts[name])
        return replace(self, facts=measured | self.facts)


def build_task(task: Component, schema: Schema, facts: Facts) -> Task:
    """Builds a task, and gives it what it asks for of the facts and of the schema."""
    return build(task, "task", **facts | schema.task_arguments)


def as_stored(facts: Facts) -> Facts:
    """Returns a task's facts as plain JSON values, as a weights file gives them back."""
    return json.loads(json.dumps(facts, default=lambda x: np.asarray(x).tolist()))


def _check_model_reads(model: Component, given: Mapping[str, Any]) -> None:
    """Refuses inputs that the model cannot read. `given` are its schema's `model_arguments`.

    A model whose `input_shape` is annotated as a tuple reads only one array.
    """
    input_shape, category_counts = given["input_shape"], given["category_counts"]
    taken, is_shipped = parameters(model, "model"), model.target.startswith("ropeway.")
    if is_shipped and "vocabulary_size" in given.keys() - taken.keys():
        raise UserError(f"{model.target} cannot read text. Use model=bert, mixed or mlp.")
    if not isinstance(input_shape, dict):
        return
    if category_counts and "category_counts" not in taken:
        raise UserError(
            f"{model.target} takes no `category_counts`, and the table has columns with so many "
            "categories that they are embedded. Use model=tabular, or raise dataset.one_hot_limit."
        )
    is_for_arrays = "input_shape" in taken and get_origin(taken["input_shape"].annotation) is tuple
    if is_for_arrays and not (category_counts and input_shape.keys() <= {FEATURES, CODES}):
        raise UserError(
            f"{model.target} reads one array, and the inputs are a dict of "
            f"{', '.join(input_shape)}. Use model=mixed or a model of your own, or give one array; "
            "for a table, dataset.ignore_columns leaves columns out."
        )
