"""The tolerances and the error measure with which two devices' results are compared."""

import math

import numpy as np

from ropeway.ranges import Precision

TOLERANCES: dict[Precision, float] = {"fp32": 1e-4, "tf32": 1e-2, "fp16": 1e-2, "bf16": 5e-2}


def relative_error(found: np.ndarray, expected: np.ndarray, floor: float = 0.0) -> float:
    """Returns the distance between two arrays, relative to the norm of `expected`.

    A norm below `floor` counts as `floor`. A distance that is not finite gives infinity.
    """
    distance = float(np.linalg.norm(np.ravel(found).astype(float) - np.ravel(expected)))
    if not math.isfinite(distance):
        return math.inf
    return distance / max(norm(expected), floor, 1e-30)


def norm(values: np.ndarray) -> float:
    """Returns the Euclidean norm of all of an array's entries, computed in float64."""
    return float(np.linalg.norm(np.ravel(values).astype(float)))
