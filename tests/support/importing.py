"""Imports PyTorch modules for the tests, with PyTorch's own results as the oracle."""

import numpy as np
import torch
from torch import nn

from ropeway.models.pytorch import watching
from ropeway.models.pytorch.adapter import Adapter, Inputs
from ropeway.models.pytorch.exporting import arrays_of, export
from ropeway.pipelines.assembly import proof


class Calling(nn.Module):
    """A module whose forward is `function(self, x)`."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def noise(*shape):
    return Inputs({"inputs": np.random.RandomState(0).randn(3, *shape).astype(np.float32)})


def imported(module, inputs, any_length=False):
    adapter = Adapter.fitted_to(module, inputs, "Net")
    return adapter, export(adapter, inputs, "Net", any_length=any_length)


def worst_errors(adapter, graph, inputs):
    """The largest relative error of each kind of result."""
    torch.manual_seed(0)
    state = proof.lively(arrays_of(adapter.module))
    found = proof.errors(
        proof.replayed(graph, inputs, state), watching.results(adapter, inputs, state)
    )
    return {kind: max(x for (k, _), x in found.items() if k == kind) for kind, _ in found}
