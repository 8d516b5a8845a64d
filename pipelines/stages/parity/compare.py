"""Two observations of one step, compared quantity by quantity."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ropeway.devices.agreement import TOLERANCES, norm, relative_error
from ropeway.pipelines.stages.parity.probe import Observation
from ropeway.pipelines.tasks.task import Task
from ropeway.pipelines.training.state import Arrays, Weights

# A gradient that is zero but for rounding, like that of a bias before batch norm, has no size of
# its own. So none is measured against less than this many tolerances of the whole gradient.
_GRADIENT_FLOOR = 10
_LARGEST_FLOOR = 0.03  # also for a running mean that is zero, against all its layer's statistics
SHALLOW_LAYERS, _MOST_WIDENING = 40, 3


@dataclass(frozen=True)
class Difference:
    """How far one quantity lies from the reference's."""

    kind: str
    name: str
    error: float  # relative, but for labels, where it is the share that differs
    tolerance: float
    step: int

    @property
    def passes(self) -> bool:
        return self.error <= self.tolerance


def usual_gradient_tolerance(tolerance: float, layers: int) -> float:
    """Rounding by ε flips a share ε of a layer's ReLUs and maxima, which moves a gradient by √ε.

    The flips of all layers add up, so in fp32 a deep model gets up to three times that. Nothing
    that a device computes has a say in it, or a fault could widen its own tolerance.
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
    """In the order of computation, so that the first mismatch lies nearest to its cause."""

    def of(
        kind: str, name: str, found: np.ndarray, expected: np.ndarray, floor: float = 0
    ) -> Difference:
        allowed = gradient_tolerance if kind == "gradient" else tolerance
        return Difference(kind, name, relative_error(found, expected, floor), allowed, step)

    def layer_of(name: str) -> str:
        return name.rpartition(".")[0]

    found = [of("output", name, *pair) for name, pair in _paired_outputs(ours, theirs).items()]

    statistics = theirs.state.weights.statistics
    for name, x in statistics.items():
        whole = sum(norm(y) for other, y in statistics.items() if layer_of(other) == layer_of(name))
        found.append(
            of("statistic", name, ours.state.weights.statistics[name], x, _LARGEST_FLOOR * whole)
        )

    # Rounding does not shrink with a loss near 0.
    found.append(of("loss", "", ours.loss, theirs.loss, floor=1))
    if ours.output is not None and theirs.output is not None:
        labels = task.disagreement(ours.output, theirs.output, tolerance)
        found += [] if labels is None else [Difference("labels", "", labels, 0.0, step)]

    order = {name: index for index, name in enumerate(theirs.activations)}
    share = min(_GRADIENT_FLOOR * tolerance, _LARGEST_FLOOR)
    floor = share * norm(np.array([norm(x) for x in theirs.gradients.values()]))
    for name in sorted(theirs.gradients, key=lambda name: -order.get(layer_of(name), -1)):
        found.append(of("gradient", name, ours.gradients[name], theirs.gradients[name], floor))
    return found


def _paired_outputs(ours: Observation, theirs: Observation) -> dict[str, tuple[Any, Any]]:
    """Each layer's output on both sides, unless their replicas' rows cannot be matched up."""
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
    """Of the optimizer's step alone, when both sides were given the same gradients."""
    ours, theirs = (
        np.concatenate([np.ravel(after[name] - x) for name, x in before.items()])
        for after in (found, expected)
    )
    rounding = 1e-4 * norm(np.array([norm(x) for x in before.values()]))  # a tiny step drowns in it
    return relative_error(ours, theirs, rounding)


def drift(ours: Weights, theirs: Weights) -> float:
    """The largest difference between two weights."""
    return max(float(np.abs(ours.params[name] - x).max()) for name, x in theirs.params.items())
