"""How far two devices' results may lie apart."""

import math

import numpy as np

from ropeway.ranges import Precision

TOLERANCES: dict[Precision, float] = {"fp32": 1e-4, "fp16": 1e-2, "bf16": 5e-2}


def relative_error(found: np.ndarray, expected: np.ndarray, floor: float = 0.0) -> float:
    """The distance between two arrays, as a share of the expected one's norm or of `floor`."""
    distance = float(np.linalg.norm(np.ravel(found).astype(float) - np.ravel(expected)))
    if not math.isfinite(distance):
        return math.inf
    return distance / max(norm(expected), floor, 1e-30)


def norm(values: np.ndarray) -> float:
    return float(np.linalg.norm(np.ravel(values).astype(float)))
