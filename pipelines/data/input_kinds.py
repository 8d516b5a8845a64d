"""Telling a grey image from a sequence of features, which have the same rank."""

import numpy as np

from ropeway.pipelines.data.source import Indexable
from ropeway.ranges import InputKind

_SAMPLED_EXAMPLES = 256
_SMALLEST_SIDE = 8  # of an image that is not square
# Neighbouring columns are unlike if their means are this many standard deviations apart, or if
# their standard deviations differ by this factor.
_JUMP = 5


def guess_input_kind(inputs: Indexable) -> InputKind:
    """Guesses whether examples of [rows, columns] are grey images or sequences of features.

    An example may also have a last axis of one channel. Neighbouring columns of an image have
    similar statistics, whereas features in different units do not.
    """
    count, rows, columns = inputs.shape[:3]
    if inputs.dtype == np.uint8 or columns == 1:
        return "image"
    if columns < _SMALLEST_SIDE and rows != columns:
        return "features"
    sample = inputs[np.arange(0, count, -(-count // _SAMPLED_EXAMPLES))]
    values = sample.reshape(-1, columns).astype(np.float64)
    # Blank columns are skipped, because an image's blank border would look like a jump.
    is_blank = (values == values.min()).mean(axis=0) > 0.5
    mean, std = values.mean(axis=0)[~is_blank], values.std(axis=0)[~is_blank]
    wider, narrower = np.maximum(std[1:], std[:-1]), np.minimum(std[1:], std[:-1])
    jumps = (wider > _JUMP * narrower) | (np.abs(np.diff(mean)) > _JUMP * wider)
    return "features" if jumps.any() else "image"
