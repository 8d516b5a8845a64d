"""What a run works on: its data, its model and its program."""

from ropeway.devices.target import Program
from ropeway.errors import shape_text
from ropeway.pipelines.data.splits import Dataset
from ropeway.pipelines.formats import as_markdown
from ropeway.pipelines.tracking.run import Run
from ropeway.pipelines.training.setup import Setup


def describe_data(run: Run, data: Dataset) -> None:
    source = data.source
    sizes = {f"{name}_examples": len(split) for name, split in data.splits.items()}
    profile = sizes | {"shape": data.example_shape, "classes": len(source.class_names)}
    run.dataset(source.sha256, source.origin, profile)
    parts = {f"data.part.{name}": sha256 for name, sha256 in data.part_hashes.items()}
    run.tags({"data.sha256": source.sha256} | parts)


def describe_inputs(run: Run, setup: Setup) -> None:
    describe_data(run, setup.data)
    network = setup.network
    run.tags({"model.parameters": network.parameter_count})
    if given := setup.pretrained:
        run.tags({"pretrained.origin": given.origin, "pretrained.sha256": given.sha256})
    rows = [
        (x.path, x.kind, shape_text(x.output_shape), f"{x.parameters:,}") for x in network.layers
    ]
    rows.append(("total", "", "", f"{network.parameter_count:,}"))
    run.text("reports/layers.md", as_markdown(("Layer", "Kind", "Output", "Parameters"), rows))


def describe_program(run: Run, program: Program) -> None:
    run.metrics({f"perf/{name}": amount for name, amount in program.traffic.items()})
    for name, listing in program.listings().items():
        run.text(f"graph/{name}", listing)
