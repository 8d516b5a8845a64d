"""A summary of a network and a task, found by tracing them, without computing anything."""

from dataclasses import dataclass, replace

import jax

from ropeway.devices.target import Tree
from ropeway.pipelines.data.splits import Batch
from ropeway.pipelines.tasks.task import Task
from ropeway.pipelines.training.losses import compute_losses
from ropeway.pipelines.training.network import Network
from ropeway.pipelines.training.teachers import Lesson, held_shapes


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


def summarise(network: Network, task: Task, batch: Batch, lesson: Lesson) -> Summary:
    """Returns the summary from tracing one evaluation, which also raises any shape error."""

    def evaluate(weights: Tree, held: Tree, batch: Batch) -> Tree:
        return compute_losses(network, task, weights, batch, lesson=replace(lesson, held=held))

    forward = jax.eval_shape(evaluate, network.shapes, held_shapes(lesson.teachers or {}), batch)
    layers = []
    for name, output in forward.activations.items():
        sizes = [x.size for k, x in network.shapes.params.items() if k.rpartition(".")[0] == name]
        kind = getattr(network.kinds.get(name.partition("#")[0]), "__name__", "")
        layers.append(Layer(name, kind, output.shape[1:], sum(sizes)))
    return Summary(layers, list(forward.result.means), list(forward.sown))
