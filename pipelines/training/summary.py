"""A summary of a network and a task, found by tracing them, without computing anything."""

from dataclasses import dataclass

import jax
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr

from ropeway.devices.target import Tree
from ropeway.pipelines.data.splits import Batch
from ropeway.pipelines.tasks.task import Task
from ropeway.pipelines.training.losses import compute_losses
from ropeway.pipelines.training.network import Network
from ropeway.pipelines.training.randomness import Randomness


@dataclass(frozen=True)
class Layer:
    """One row of a model's table of layers."""

    path: str
    kind: str
    output_shape: tuple[int, ...]
    parameters: int


@dataclass(frozen=True)
class Summary:
    """The layers that a task calls, and the names of the logged and the sown values."""

    layers: list[Layer]
    means: list[str]  # the entries that are logged
    sown: list[str]  # the names under which the model sows values


def summarise(network: Network, task: Task, batch: Batch) -> Summary:
    """Returns the summary from tracing one evaluation, which also raises any shape error."""
    forward = jax.eval_shape(
        lambda weights, batch: compute_losses(network, task, weights, batch), network.shapes, batch
    )
    layers = []
    for name, output in forward.activations.items():
        sizes = [x.size for k, x in network.shapes.params.items() if k.rpartition(".")[0] == name]
        kind = getattr(network.kinds.get(name.partition("#")[0]), "__name__", "")
        layers.append(Layer(name, kind, output.shape[1:], sum(sizes)))
    return Summary(layers, list(forward.result.means), list(forward.sown))


def draws_own_randomness(network: Network, task: Task, batch: Batch) -> bool:
    """Returns whether a step's random numbers depend on how its batch is divided into pieces."""

    def losses(piece: Tree, weights: Tree, batch: Batch) -> Tree:
        randomness = Randomness(piece=piece)
        forward = compute_losses(
            network, task, weights, batch, training=True, randomness=randomness
        )
        return forward.result.means

    if not network.has_own_randomness:
        return False
    jaxpr = jax.make_jaxpr(losses)(np.int32(0), network.shapes, batch).jaxpr
    # Dead-code elimination tells whether the losses depend on the first argument, `piece`.
    _, is_used = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    return is_used[0]
