"""Makes the graph of an experiment's PyTorch module: exported, proven, and kept on disk."""

import hashlib
import importlib.metadata
import random
from pathlib import Path

import numpy as np

from ropeway.disk_cache import Entry
from ropeway.errors import UserError
from ropeway.models import pytorch
from ropeway.models.pytorch import watching
from ropeway.models.pytorch.adapter import Adapter, Inputs
from ropeway.models.pytorch.exporting import export
from ropeway.models.pytorch.graph import Graph
from ropeway.pipelines.assembly.proof import prove
from ropeway.pipelines.assembly.torch_builder import Builder
from ropeway.pipelines.data.seeding import seeded, skew, states
from ropeway.pipelines.reports import terminal

_GENERATORS = random.Random, np.random.Generator, np.random.RandomState
_CALLS = 50  # of a module that draws. They show a choice of one in ten, 99 times in 100


def graph_of(builder: Builder) -> Graph:
    """Returns the module's proven graph, with what is known of its head and its weights."""
    few = builder.inputs.first(watching.FEW_ROWS)
    with seeded(0):  # a graph may hold random constants, and serves the runs of every seed
        module, loaded = builder.built()
        graph = _proven(builder, Adapter.fitted_to(module, few, builder.name))
        head = _head(builder, graph, loaded)
    return graph.changed(
        head=head,
        loaded=[name for name in loaded if name in graph.arrays] if builder.loads else None,
        published=builder.published,
        has_training_step=hasattr(module, "training_step"),
    )


def _proven(builder: Builder, adapter: Adapter) -> Graph:
    """Exports and proves the module, unless the cache has the graph of one that does the same."""
    blueprint, inputs, name = builder.blueprint, builder.inputs, builder.name
    shorter = watching.without_padding(adapter, inputs)

    def exported() -> object:
        terminal.say(f"Importing {name} from PyTorch, once.")
        graph = export(adapter, inputs, name, any_length=bool(shorter))
        prove(graph, adapter, shorter if shorter and graph.ignores_padding else inputs, name)
        return graph.model_dump(mode="json")

    key = repr(blueprint.model), builder.published, adapter.described(inputs), blueprint.output_size
    behaviour = _steady_fingerprint(adapter, inputs.first(watching.FEW_ROWS), name)
    entry = Entry("pytorch", key, version=(behaviour, bool(shorter), _importers_version()))
    return Graph.model_validate(entry.fetch_json(exported))


def _steady_fingerprint(adapter: Adapter, inputs: Inputs, name: str) -> str:
    """Returns the module's fingerprint, and refuses one that a draw outside PyTorch changes.

    A draw alone is no fault, as libraries also make one for a probability of 0.
    """
    before = states()[:-1]
    fingerprint = watching.fingerprint(adapter, inputs)
    attributes = (x for part in adapter.modules() for x in vars(part).values())
    if states()[:-1] == before and not any(isinstance(x, _GENERATORS) for x in attributes):
        return fingerprint
    others = {watching.fingerprint(adapter, inputs) for _ in range(_CALLS)}
    for is_high in False, True:  # which show even a rare choice by a uniform draw
        with seeded(0):
            skew(is_high=is_high)
            others.add(watching.fingerprint(adapter, inputs))
    if len(others) > 1:
        raise UserError(
            f"{name} computes by a random number of Python's or NumPy's, and a step is compiled "
            "once for all batches. Draw with torch.rand and choose with torch.where, or set that "
            "probability, such as layerdrop, to 0."
        )
    return fingerprint


def _head(builder: Builder, graph: Graph, loaded: tuple[str, ...]) -> list[str]:
    """Returns the arrays that change with the number of outputs, or that no publisher gave."""
    wider = builder.shapes_with_another_output()
    head = {name for name, x in graph.arrays.items() if x.shape != wider.get(name, x.shape)}
    earlier = builder.pretrained.blueprint if builder.pretrained else None
    if loaded:
        head |= graph.arrays.keys() - loaded
    elif earlier and earlier.graph:
        head.update(earlier.graph.head)
    return [name for name in graph.arrays if name in head]


def _importers_version() -> tuple[str, str]:
    code = b"".join(x.read_bytes() for x in sorted(Path(pytorch.__file__).parent.rglob("*.py")))
    return importlib.metadata.version("torch"), hashlib.sha256(code).hexdigest()
