"""Two observations of one step, compared quantity by quantity."""

import math
from dataclasses import dataclass

import numpy as np

from ropeway.devices.agreement import norm, relative_error
from ropeway.pipelines.stages.parity.probe import Observation
from ropeway.pipelines.training.state import Arrays, Weights

# A gradient that is zero but for rounding, like that of a bias before batch norm, has no size of
# its own. None is measured against less than this share of the whole gradient. Likewise a running
# mean that is zero, against all its layer's statistics.
_FLOOR = 0.03
_MOST_FLIPS = 1e-2


@dataclass(frozen=True)
class Difference:
    kind: str
    name: str
    error: float  # relative, but for labels, where it is the share that differs
    tolerance: float
    step: int

    @property
    def passes(self) -> bool:
        return self.error <= self.tolerance


def usual_gradient_tolerance(ours: Observation, theirs: Observation, tolerance: float) -> float:
    """Rounding by ε flips a share ε of a layer's ReLUs and maxima, which moves a gradient by √ε.

    The flips of all layers add up, so a deep network's may pass the tolerance itself.
    """
    flips = sum(relative_error(ours.activations[k], x) for k, x in theirs.activations.items())
    return math.sqrt(max(tolerance, min(flips, _MOST_FLIPS)))


def compare(
    ours: Observation, theirs: Observation, step: int, tolerance: float, gradient_tolerance: float
) -> list[Difference]:
    """In the order of computation, so that the first mismatch lies nearest to its cause."""

    def of(
        kind: str, name: str, found: np.ndarray, expected: np.ndarray, floor: float = 0
    ) -> Difference:
        allowed = gradient_tolerance if kind == "gradient" else tolerance
        return Difference(kind, name, relative_error(found, expected, floor), allowed, step)

    def layer_of(name: str) -> str:
        return name.rpartition(".")[0]

    found = [
        of("output", name, ours.activations[name], x) for name, x in theirs.activations.items()
    ]

    statistics = theirs.state.weights.statistics
    for name, x in statistics.items():
        whole = sum(norm(y) for other, y in statistics.items() if layer_of(other) == layer_of(name))
        found.append(of("statistic", name, ours.state.weights.statistics[name], x, _FLOOR * whole))

    # Rounding does not shrink with a loss near 0.
    found.append(of("loss", "", ours.loss, theirs.loss, floor=1))
    labels = differing_labels(ours.logits, theirs.logits, tolerance)
    found.append(Difference("labels", "", labels, 0.0, step))

    order = {name: index for index, name in enumerate(theirs.activations)}
    floor = _FLOOR * norm(np.array([norm(x) for x in theirs.gradients.values()]))
    for name in sorted(theirs.gradients, key=lambda name: -order.get(layer_of(name), -1)):
        found.append(of("gradient", name, ours.gradients[name], theirs.gradients[name], floor))
    return found


def update_error(before: Arrays, found: Arrays, expected: Arrays) -> float:
    """Of the optimizer's step alone, when both sides were given the same gradients."""
    ours, theirs = (
        np.concatenate([np.ravel(after[name] - x) for name, x in before.items()])
        for after in (found, expected)
    )
    rounding = 1e-4 * norm(np.array([norm(x) for x in before.values()]))  # a tiny step drowns in it
    return relative_error(ours, theirs, rounding)


def differing_labels(ours: np.ndarray, theirs: np.ndarray, tolerance: float) -> float:
    """The share of examples with another label, where the reference's choice was not a near tie."""
    behind = theirs.max(axis=1) - theirs[np.arange(len(ours)), ours.argmax(axis=1)]
    return float(np.mean(behind > 2 * tolerance * np.abs(theirs).max()))


def drift(ours: Weights, theirs: Weights) -> float:
    """The largest difference between two weights."""
    return max(float(np.abs(ours.params[name] - x).max()) for name, x in theirs.params.items())
