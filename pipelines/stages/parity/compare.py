"""Compares what two devices computed in one step, quantity by quantity.

Throughout, `ours` is the device under test and `theirs` is the reference.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ropeway.devices.agreement import TOLERANCES, norm, relative_error
from ropeway.pipelines.stages.parity.probe import Observation
from ropeway.pipelines.tasks.task import Task
from ropeway.pipelines.training.state import Arrays, Weights

# Some gradients are zero but for rounding, like that of a bias before batch norm, so their relative
# error means nothing. A gradient's norm therefore counts as at least this many tolerances times the
# norm of all gradients.
_GRADIENT_FLOOR = 10
# The cap on that fraction. It is also the floor for a statistic, such as a running mean of zero,
# as a fraction of all the statistics of its layer.
_LARGEST_FLOOR = 0.03
# As a model fits its batch, the gradients shrink with the loss, but their rounding errors do not:
# a probability that is off by 1e-4, which passes as an output, moves them by 1% at a loss of 0.01.
# Below that loss, they are measured against the size that they would have at it.
_SMALL_LOSS = 1e-2
_NO_LOSS = 1e-7  # what float32 cannot tell from zero beside a probability of 1
SHALLOW_LAYERS, _MOST_WIDENING = 40, 3


@dataclass(frozen=True)
class Difference:
    """How far one quantity lies from the reference's."""

    kind: str
    name: str
    error: float  # a relative error, or for labels the fraction that differs
    tolerance: float
    step: int

    @property
    def passes(self) -> bool:
        return self.error <= self.tolerance


def usual_gradient_tolerance(tolerance: float, layers: int) -> float:
    """Returns the default tolerance for gradients, given the tolerance ε for outputs.

    Rounding by ε flips a fraction ε of a layer's ReLUs and maxima, which moves a gradient by √ε.
    The flips of all layers add up, so in fp32 a deep model gets up to three times that. The
    tolerance depends on nothing that a device computes, or else a fault could widen its own
    tolerance.
    """
    widening = min(math.sqrt(max(1, layers / SHALLOW_LAYERS)), _MOST_WIDENING)
    return max(math.sqrt(tolerance), widening * math.sqrt(min(tolerance, TOLERANCES["fp32"])))


def compare(
    task: Task,
    ours: Observation,
    theirs: Observation,
    step: int,
    tolerance: float,
    gradient_tolerance: float,
) -> list[Difference]:
    """Returns the difference in each layer's output, each statistic, the loss and each gradient.

    They are in the order of computation, so that the first mismatch lies nearest to its cause.
    """

    def difference(
        kind: str, name: str, found: np.ndarray, expected: np.ndarray, floor: float = 0
    ) -> Difference:
        allowed = gradient_tolerance if kind == "gradient" else tolerance
        return Difference(kind, name, relative_error(found, expected, floor), allowed, step)

    def layer_of(name: str) -> str:
        return name.rpartition(".")[0]

    found = [
        difference("output", name, *pair) for name, pair in _paired_outputs(ours, theirs).items()
    ]

    statistics = theirs.state.weights.statistics
    for name, x in statistics.items():
        whole = sum(norm(y) for other, y in statistics.items() if layer_of(other) == layer_of(name))
        our_value = ours.state.weights.statistics[name]
        found.append(difference("statistic", name, our_value, x, _LARGEST_FLOOR * whole))

    # The rounding error does not shrink as the loss nears 0, so a loss below 1 counts as 1.
    found.append(difference("loss", "", ours.loss, theirs.loss, floor=1))
    if ours.output is not None and theirs.output is not None:
        labels = task.disagreement(ours.output, theirs.output, tolerance)
        found += [] if labels is None else [Difference("labels", "", labels, 0.0, step)]

    order = {name: index for index, name in enumerate(theirs.activations)}
    fraction = min(_GRADIENT_FLOOR * tolerance, _LARGEST_FLOOR)
    floor = fraction * norm(np.array([norm(x) for x in theirs.gradients.values()]))
    shrunk_by = _SMALL_LOSS / float(np.clip(norm(theirs.loss), _NO_LOSS, _SMALL_LOSS))
    for name in sorted(theirs.gradients, key=lambda name: -order.get(layer_of(name), -1)):
        our_value, x = ours.gradients[name], theirs.gradients[name]
        found.append(difference("gradient", name, our_value, x, shrunk_by * max(norm(x), floor)))
    return found


def _paired_outputs(ours: Observation, theirs: Observation) -> dict[str, tuple[Any, Any]]:
    """Returns each layer's output on both sides, if their replicas' rows can be matched up."""
    pairs = {}
    for name, expected in theirs.activations.items():
        found = ours.activations[name]
        has_rows = (found.shape[1:2], expected.shape[1:2]) == ((ours.rows,), (theirs.rows,))
        if found.shape == expected.shape or (has_rows and found.size == expected.size):
            pairs[name] = found, expected
        elif found.shape[1:] == expected.shape[1:]:  # such as an embedding of the positions
            pairs[name] = found[0], expected[0]
    return pairs


def update_error(before: Arrays, found: Arrays, expected: Arrays) -> float:
    """Returns the relative error of the optimizer's update, given the same gradients."""
    ours, theirs = (
        np.concatenate([np.ravel(after[name] - x) for name, x in before.items()])
        for after in (found, expected)
    )
    # A tiny update is lost in the rounding of the parameters, so it is measured against this floor.
    rounding = 1e-4 * norm(np.array([norm(x) for x in before.values()]))
    return relative_error(ours, theirs, rounding)


def drift(ours: Weights, theirs: Weights) -> float:
    """Returns the largest absolute difference in any parameter."""
    return max(float(np.abs(ours.params[name] - x).max()) for name, x in theirs.params.items())
