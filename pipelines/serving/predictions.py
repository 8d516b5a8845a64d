"""What is served for a model that predicts: its forward pass, and its inputs and outputs."""

import jax

from ropeway.pipelines.data.fields.classes import DECISION
from ropeway.pipelines.data.fields.schema import Schema
from ropeway.pipelines.data.fields.values import map_fields
from ropeway.pipelines.serving.runtime import Flavor, Spec
from ropeway.pipelines.tasks.task import Task
from ropeway.pipelines.training.evaluation import predict
from ropeway.pipelines.training.network import Network
from ropeway.pipelines.training.state import Arrays


def exported(network: Network, task: Task) -> jax.export.Exported:
    """Exports the task's prediction for any batch size.

    The model is traced for one example and vectorised, so its code never meets a symbolic size.
    """

    def for_one(arrays: Arrays, example: object) -> Arrays:
        inputs = jax.tree.map(lambda x: x[None], example)
        outputs = predict(network, task, network.shapes.with_values(arrays), inputs)
        return jax.tree.map(lambda x: x[0], outputs)

    (batch,) = jax.export.symbolic_shape("batch")
    forward = jax.export.export(jax.jit(jax.vmap(for_one, (None, 0))), platforms=["cpu"])
    return forward(network.shapes.arrays, network.stored_inputs(batch))


def flavor(program: jax.export.Exported, schema: Schema, task: Task) -> Flavor:
    """Returns what the folder of a model that predicts holds beside its program and weights."""
    columns = {name: list(names) for name, names in task.served_columns().items()}
    facts = {"class_names": list(schema.class_names), "answer_columns": columns}
    shown = map_fields(
        lambda x: {"stored_shape": x.stored_shape, "dtype": x.dtype, "max_value": x.max_value},
        schema.preprocessing,
    )
    metadata = facts | ({"fields": shown} if isinstance(schema.preprocessing, dict) else shown)
    shapes = jax.tree.unflatten(program.out_tree, program.out_avals)
    specs = {"inputs": _input_specs(schema), "outputs": _output_specs(shapes, columns, schema)}
    packages = tuple(name for field in schema.inputs for name in field.packages)
    return Flavor("loader", facts, metadata, specs, packages)


def _input_specs(schema: Schema) -> list[Spec]:
    """Returns a schema that admits all that the loader can read. The loader does the checking."""
    if layout := schema.sent_as:
        takes_positions = schema.takes_positions
        # MLflow drops unlisted columns, so one extra position lets the loader detect a row that is
        # too wide. Positions come first, as MLflow treats the name 0 as absent and uses the index.
        positions = range(max(layout.width, len(layout.names)) + 1) if takes_positions else ()
        named = layout.header or [*map(str, positions)]
        # pandas reads a workbook's heading 2021 as a number.
        numbered = {int(name) for name in named if takes_positions and name.isdecimal()}
        names = [*positions, *named, *sorted(numbered - {*positions})]
        # A stricter type would refuse a missing integer, or a category that is sent as a number.
        return [{"type": "any", "name": name, "required": not takes_positions} for name in names]
    # The only type that MLflow lets through for arrays and for files alike.
    anything: Spec = {"type": "tensor", "tensor-spec": {"dtype": "object", "shape": [-1]}}
    if isinstance(schema.preprocessing, dict):
        return [anything | {"name": name} for name in schema.preprocessing]
    return [anything]


def _output_specs(shapes: Arrays, columns: dict[str, list[str]], schema: Schema) -> list[Spec]:
    """Returns the schema of a table with these columns, or else of a dict of arrays."""
    if columns:
        types = {name: "double" if x.dtype.kind == "f" else "long" for name, x in shapes.items()}
        types |= {DECISION: "string"} if schema.class_names else {}
        return [
            {"type": types[name], "name": column, "required": True}
            for name, names in columns.items()
            for column in names
        ]
    specs = {k: {"dtype": x.dtype.name, "shape": [-1, *x.shape[1:]]} for k, x in shapes.items()}
    return [{"name": name, "type": "tensor", "tensor-spec": spec} for name, spec in specs.items()]
